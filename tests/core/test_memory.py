import pytest

from etl.core import memory
from tests.support.running import attempt, build

PIPELINE = """
from etl import duck

limits = []

class Long(etl.Task):
    def output(self):
        return self.staged("long.txt")

    def build(self):
        with duck.connect(self.scratch, shared=True) as db:
            limits.append(db.execute("SELECT current_setting('memory_limit')").fetchone()[0])
            query = "SELECT len(list(repeat('x', 50_000) || range)) FROM range(3000)"
            self.output().write_text(str(db.execute(query).fetchone()[0]))
"""


@pytest.fixture
def module(shop, monkeypatch):
    monkeypatch.setattr(memory, "USUAL_BYTES", 64 << 20)
    monkeypatch.setattr(memory, "_of_machine", lambda: 4 << 30)
    return shop(PIPELINE)


def test_a_task_that_runs_out_of_the_usual_memory_gets_half_of_the_machines(module):
    build(module.Long())
    assert (module.Long().output().read_text(), module.limits) == ("3000", ["64.0 MiB", "2.0 GiB"])
    assert memory.limit() == 64 << 20


def test_the_setting_is_kept_to_and_is_no_input(module, monkeypatch):
    monkeypatch.setenv("ETL_MEMORY", "100MiB")
    assert 'memory = "8GB"' in attempt(module.Long()).error
    monkeypatch.setenv("ETL_MEMORY", "1GiB")
    build(module.Long())
    monkeypatch.delenv("ETL_MEMORY")
    assert build(module.Long()).built == []
    assert module.limits == ["100.0 MiB", "1.0 GiB"]


def test_a_small_machine_gets_less_than_the_usual(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("512000000\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    assert memory.limit() == 256_000_000
