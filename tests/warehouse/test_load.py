"""LoadTask: what runs, what is skipped, and what a kill leaves."""

import shutil
from pathlib import Path

import pytest

import etl
from tests.support.kills import KILLS, Killer, polling
from tests.support.running import REPOSITORY, attempt, build
from tests.warehouse.loading import held
from tests.warehouse.tasks import FetchDeliveries, FillNumbers, LoadDeliveries

LUIGI = ("luigi", "--module", "tests.warehouse.tasks")


def deliver(*numbers):
    Path("inbox").mkdir(exist_ok=True)
    name = f"{len(list(Path('inbox').iterdir())):04}.csv"
    Path("inbox", name).write_text("\n".join(["n", *map(str, numbers)]))


def loaded():
    """Run, and return how many rows that wrote."""
    tasks = [task for task in build(LoadDeliveries()).tasks if isinstance(task, LoadDeliveries)]
    return sum(task.facts["rows_loaded"] for task in tasks)


def test_the_receipt_belongs_to_the_table(warehouse_url, monkeypatch):
    for rows, built in [(3, True), (3, False), (2, True), (3, True)]:
        monkeypatch.setenv("ROWS", str(rows))
        assert bool(build(FillNumbers(1)).built) == built
        assert FillNumbers(1).output().count() == rows


def test_only_new_batches_are_loaded(warehouse_url, outsider):
    deliver(1, 2)
    assert (loaded(), loaded()) == (2, 0)
    deliver(3)
    assert loaded() == 1
    outsider("DROP TABLE deliveries")
    warehouse = etl.Warehouse.at(warehouse_url)
    assert [(name, r.stored["rows"]) for name, r in warehouse.lost_receipts()] == [
        ("deliveries", 3)
    ]
    assert (loaded(), warehouse.lost_receipts()) == (3, [])
    assert held(LoadDeliveries().output()) == [(1,), (2,), (3,)]


def test_a_dropped_tables_partitions_are_missed_until_each_is_back(
    warehouse_url, outsider, monkeypatch
):
    def missing():
        return [r.stored["partition"] for _, r in etl.Warehouse.at(warehouse_url).lost_receipts()]

    monkeypatch.setenv("ROWS", "2")
    build(FillNumbers(1), FillNumbers(2))
    outsider("DROP TABLE numbers")
    build(FillNumbers(1))
    assert missing() == [{"part": 2}]
    build(FillNumbers(2))
    assert missing() == []
    outsider("DROP TABLE numbers")
    build(FillNumbers(1))
    etl.Warehouse.at(warehouse_url).remove_lost_receipt("numbers", {"part": 2})
    assert (missing(), FillNumbers(1).output().exists()) == ([], True)
    outsider("DROP TABLE numbers")
    build(FillNumbers())
    assert missing() == []


class FetchPrice(etl.Download):
    def address(self):
        return "price.txt"

    def output(self):
        return self.raw("price.txt")


class LoadPriced(etl.LoadTask):
    modes = ("replace", "append")

    def requires(self):
        return FetchDeliveries(), FetchPrice()

    def output(self):
        return self.table("priced")

    def build(self):
        deliveries, price = self.input()
        [batches], follows = self.new_batches(deliveries)
        values = {"files": [str(batch.path) for batch in batches], "price": int(price.read_text())}
        rows = etl.Rows.of("SELECT n * $price AS n FROM read_csv($files)", values)
        (self.append if follows else self.replace)(rows)


def test_an_incremental_table_follows_its_other_inputs():
    Path("price.txt").write_text("2")
    for number in (1, 2):
        deliver(number)
        assert build(LoadPriced()).tasks[-1].facts["rows_loaded"] == 1
    Path("price.txt").write_text("10")
    build(LoadPriced())
    assert held(LoadPriced().output()) == [(10,), (20,)]


def test_an_incremental_table_follows_another_output_of_its_fetch():
    class FetchBoth(etl.Fetch):
        def output(self):
            return self.batches("deliveries.csv"), self.raw("price.txt")

        def request(self):
            return Path("price.txt").read_text()

        def source_id(self):
            return "the shop"

        def fetch(self):
            batches, price = self.output()
            batches.draft.write_text(f"n\n{batches.count() + 1}\n")
            batches.add({})
            price.write_text(self.request())

    class LoadBoth(LoadPriced):
        def requires(self):
            return FetchBoth()

    for price in ("2", "10"):
        Path("price.txt").write_text(price)
        build(LoadBoth())
    assert held(LoadBoth().output()) == [(10,), (20,)]


@pytest.mark.parametrize("cause", ["forced", "discarded", "setting", "raw layer", "by-product"])
def test_an_incremental_table_is_rebuilt_when_it_cannot_be_trusted(cause, monkeypatch):
    deliver(1, 2)
    loaded()
    task = LoadDeliveries()
    if cause == "forced":
        monkeypatch.setenv("ETL_FORCE", "LoadDeliveries")
    elif cause == "discarded":
        task.output().discard()
    elif cause == "setting":
        monkeypatch.setenv("FACTOR", "10")
    elif cause == "raw layer":
        shutil.rmtree("data/raw")
        Path("inbox/0000.csv").write_text("n\n2\n1")
    else:
        task.byproducts()[0].path.unlink()
    deliver(3)
    assert loaded() == task.output().count() == 3


def test_an_append_to_a_table_that_was_just_dropped_is_refused(
    warehouse_url, outsider, monkeypatch
):
    deliver(1, 2)
    loaded()
    deliver(3)
    append = etl.LoadTask.append
    with monkeypatch.context() as patch:
        patch.setattr(
            etl.LoadTask, "append", lambda *a: (outsider("DROP TABLE deliveries"), append(*a))
        )
        assert "dropped or loaded by another run" in attempt(LoadDeliveries()).error
    assert loaded() == 3


def test_an_append_that_a_rebuild_would_repeat_is_refused():
    class AddOne(etl.LoadTask):
        def output(self):
            return self.table("ones")

        def build(self):
            self.append(etl.Rows("SELECT 1 AS n"))

    assert "Append only when new_batches()" in attempt(AddOne()).error


def test_a_task_loads_each_of_its_tables_once():
    class FillPair(etl.LoadTask):
        names = "ab"

        def output(self):
            return {name: self.table(name) for name in "ab"}

        def build(self):
            for name in self.names:
                self.replace(etl.Rows("SELECT 1 AS n"), into=self.output()[name])

    task = FillPair()
    task.names = "a"
    assert "did not load b" in attempt(task).error
    task.names = "aa"
    assert "loads a twice" in attempt(task).error
    task.names = "ab"
    assert build(task).tasks[0].facts == {"rows_loaded": 2}


@pytest.mark.parametrize("kills", KILLS)
def test_kills_leave_the_old_table_or_the_new(warehouse_url, monkeypatch, kills):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    killer, table = Killer(), FillNumbers().output()
    killer.undisturbed(*LUIGI, "FillNumbers", env={"ROWS": 100_000})
    with polling(table.count) as seen:
        for turn in killer.turns(kills):
            rows = 100_000 + turn
            killer.kill(*LUIGI, "FillNumbers", env={"ROWS": rows})
            monkeypatch.setenv("ROWS", str(rows))
            table.wait_for_writes()
            assert table.count() == table.receipt().stored["rows"]
    assert seen <= set(range(100_000, rows + 1))
    build(FillNumbers())
    assert (table.count(), table.warehouse.tables()) == (rows, ["numbers"])


@pytest.mark.parametrize("kills", KILLS)
def test_kills_never_append_twice(warehouse_url, monkeypatch, kills):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    killer = Killer()
    deliver(*range(20_000))
    killer.undisturbed(*LUIGI, "LoadDeliveries")
    for number in killer.turns(kills):
        deliver(*range(number * 20_000, (number + 1) * 20_000))
        killer.kill(*LUIGI, "LoadDeliveries")
    loaded()
    counts = held(LoadDeliveries().output(), "count(*), count(DISTINCT n)")
    assert counts == [((number + 1) * 20_000,) * 2]
