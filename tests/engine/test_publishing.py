"""Nothing is published until `build()` has returned and the checks have passed."""

from pathlib import Path

import luigi
import pytest

import etl
from etl.core import run
from etl.engine.walk import Walk
from tests.support.running import attempt, build, command
from tests.warehouse.loading import held

PAIR = """
class Pair(etl.LoadTask):
    def output(self):
        return {name: self.table(name) for name in "ab"}

    def build(self):
        import tempfile
        for name in "ab":
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "v.csv").write_text("v\\n" + os.environ[f"VALUE_{name.upper()}"])
                self.replace(etl.Rows(f"FROM '{folder}/v.csv'"), into=self.output()[name])
        if os.environ["VALUE_A"] == "13":
            raise etl.EtlError("Unlucky.")
"""


def test_a_tasks_tables_change_together_or_not_at_all(shop, outsider, warehouse_url, monkeypatch):
    def load(a, b):
        monkeypatch.setenv("VALUE_A", str(a))
        monkeypatch.setenv("VALUE_B", str(b))
        return attempt(task).ok, [held(table) for table in task.output().values()]

    task, before = shop(PAIR).Pair(), [[(1,)], [(2,)]]
    assert load(1, 2) == (True, before)
    assert load(13, 4) == load(13, 4) == (False, before)
    if warehouse_url.startswith("duckdb"):
        outsider("CREATE INDEX under_seven ON b (CAST(v * 20 AS TINYINT))")
    else:
        outsider("ALTER TABLE b ADD CHECK (v < 5)")
    assert load(3, 7) == (False, before)


def test_a_library_that_writes_to_the_outputs_path_cannot_harm_the_last_good_file(
    shop, monkeypatch
):
    code = """
    class Frame(etl.Task):
        def output(self):
            return self.staged("frame.csv.gz")

        def build(self):
            import pandas
            pandas.DataFrame({"v": [os.environ["VALUE"]]}).to_csv(self.output(), index=False)
            assert os.environ["VALUE"] == "good"
    """
    task = shop(code).Frame()
    for value in ("good", "bad"):
        monkeypatch.setenv("VALUE", value)
        assert attempt(task).ok == (value == "good")
        assert task.output().path.read_bytes().startswith(b"\x1f\x8b")
        assert task.output().to_arrow().to_pydict() == {"v": ["good"]}


ROWS = "SELECT nullif(range, 3) AS id FROM range(40)"
CHECKED = {
    "LoadTask": f"""
        def output(self):
            return self.table("t")

        def build(self):
            self.replace(etl.Rows("{ROWS}"))
    """,
    "StageTask": f"""
        def output(self):
            return self.staged("t.parquet")

        def build(self):
            import duckdb
            duckdb.connect().sql("{ROWS}").write_parquet(str(self.output().path))
    """,
}


@pytest.mark.parametrize("kind", CHECKED)
def test_checks_run_on_whatever_rows_a_task_produces(shop, kind):
    def task(check):
        return shop(f"class Rows(etl.{kind}):\n        checks = [{check}]\n{CHECKED[kind]}").Rows()

    assert "row 4: id is NULL" in attempt(failing := task("etl.not_null('id')")).error
    assert not failing.output().exists()
    build(sifting := task("etl.not_null('id').quarantine()"))
    assert sifting.output().to_arrow().num_rows == 39
    assert sifting.quarantine.to_arrow()["original"].to_pylist() == ['{"id":null}']
    build(unchecked := task(""))
    assert unchecked.output().to_arrow().num_rows == 40
    assert not unchecked.quarantine.exists() or not unchecked.quarantine.to_arrow().num_rows


WRITER = """
class Writer(etl.{kind}):
    {member}

    def output(self):
        return {output}

    def build(self):
        {work}
"""


def writer(kind="Task", member="", output="self.staged('x')", work="self.output().write_text('')"):
    return WRITER.format(kind=kind, member=member, output=output, work=work)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (writer(member="checks = [etl.not_null('id')]"), "has `checks`, and no rows to run them"),
        (writer("StageTask"), "has no rows to check"),
        (writer(work="yield Writer()"), "return them from expand()"),
        (
            writer("LoadTask", "table = luigi.Parameter('t')", "self.table(self.table)"),
            "has a parameter named table, which hides",
        ),
        (writer(member="scratch = luigi.Parameter('t')"), "has a parameter named scratch"),
        (writer(output="self.staged('x'), self.staged('x')"), "two outputs with the same name"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named_with_no_traceback(shop, code, message):
    shop(code)
    output = command("etl", "run", "shop:Writer", code=1)
    assert message in output and "Traceback" not in output


@pytest.mark.parametrize("name", ["folder", "table", "label", "report", "recipe", "stamp"])
def test_everyday_words_can_name_a_parameter(shop, name):
    build(task := shop(writer(member=f"{name} = luigi.Parameter('t')")).Writer())
    assert str(task.output()) == "data/staged/shop/t/x"


@pytest.mark.parametrize("root", ["etl.Task", "luigi.WrapperTask"])
def test_two_tasks_with_one_output_are_refused_before_either_runs(shop, root):
    code = f"""
    class Twin(Writer):
        pass

    class Both({root}):
        def requires(self):
            return Writer(), Twin()
    """
    module = shop(
        writer("LoadTask", "", "self.table('t')", "self.replace(etl.Rows('SELECT 1'))"), code
    )
    assert "both have the output t" in attempt(module.Both()).error
    assert not module.Twin().output().exists()


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("kind", ["raw", "batches"])
def test_raw_names_that_differ_after_a_dot_are_different_outputs(shop, kind, together):
    code = f"""
    class Europe(etl.Fetch):
        region = "eu"

        def request(self):
            return "the same"

        def output(self):
            return self.{kind}(f"sales.{{self.region}}.csv")

        def fetch(self):
            self.output().draft.write_text(f"region\\n{{self.region}}\\n")
            {"self.output().add({})" if kind == "batches" else ""}

    class America(Europe):
        region = "us"
    """
    module = shop(code)
    tasks = module.Europe(), module.America()
    for some in [tasks] if together else zip(tasks):
        build(*some)
    assert build(*reversed(tasks)).built == []
    assert [task.output().to_arrow()["region"].to_pylist() for task in tasks] == [["eu"], ["us"]]


class Link(etl.Task):
    number = luigi.IntParameter()

    def requires(self):
        return [Link(self.number - 1)] if self.number else []

    def output(self):
        return self.staged("link.txt")

    def build(self):
        self.output().write_text("x")


@pytest.mark.parametrize("workers", [1, 2])
def test_the_times_that_a_task_is_evaluated_do_not_grow_with_the_graph(monkeypatch, workers):
    def counted(self, task):
        with etl.untracked(), Path("evaluated").open("a") as file:
            file.write("x")
        return evaluate(self, task)

    evaluate = Walk._evaluate
    monkeypatch.setattr(Walk, "_evaluate", counted)
    build(Link(59), workers=workers)
    assert len(Path("evaluated").read_text()) <= 5 * 60


def test_a_runs_options_reach_its_workers_and_no_later_run():
    build(Link(1))
    before = Link(0).output().receipt().built_at
    with run.pinned(run.RunOptions(force=["Link"])):
        build(Link(1), workers=2)
    assert Link(0).output().receipt().built_at > before
    assert build(Link(1)).built == []
