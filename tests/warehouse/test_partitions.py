"""A partitioned table is one thing: it is refilled, reshaped and refreshed as a whole."""

import json
import shutil
from pathlib import Path

import pytest

import etl
from tests.support.forking import fails, succeeds
from tests.support.projects import HEADER
from tests.support.running import command

SHOP = """
class Get(etl.Download):
    day = luigi.DateParameter()

    def address(self):
        return f"in/{self.day.day}.csv"

    def output(self):
        return self.raw("sales.csv")

class Stage(etl.SqlTask):
    day = luigi.DateParameter()
    columns = {"amount": "INTEGER"}

    def requires(self):
        return Get(self.day)

class Load(etl.LoadTask):
    day = luigi.DateParameter()

    def requires(self):
        return Stage(self.day)

    def output(self):
        return self.table("sales").partition(day=self.day)

class Total(etl.Report):
    def requires(self):
        return Load(date(2026, 1, 3))

    def compose(self):
        query = "SELECT sum(amount) AS total FROM sales"
        return etl.Warehouse.of("shop").query(query).to_pylist()[0]

class Whole(etl.LoadTask):
    def output(self):
        return self.table("sales")

    def build(self):
        self.replace(etl.Rows("SELECT 7 AS amount"))

class Hour(etl.Task):
    at = luigi.DateHourParameter()

    def output(self):
        return self.staged("hour.txt")

    def build(self):
        self.output().write_text("x")

class Month(Hour):
    at = luigi.MonthParameter()
"""
BACKFILL = ("backfill", "shop:Load", "--from", "2026-01-01", "--to", "2026-01-03")
LAST_DAY = ("run", "shop:Load", "--day", "2026-01-03")


@pytest.fixture(autouse=True)
def _shop():
    Path("shop.py").write_text(HEADER + SHOP)
    query("SELECT * FROM source")
    Path("in").mkdir()
    for day in (1, 2, 3):
        Path(f"in/{day}.csv").write_text(f"amount,note\n{day},x\n")


def query(text):
    Path("stage.sql").write_text(text)


def sales():
    rows = etl.Warehouse.of("shop").query('SELECT * FROM sales ORDER BY "day"')
    return rows.drop_columns("day").to_pydict()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_backfill_goes_past_a_failed_day_and_names_it(workers):
    Path("in/2.csv").rename("late.csv")
    output = fails(*BACKFILL, "--workers", workers)
    assert "Load: 2 of 3 complete, 1 failed\n  Load(day=2026-01-02)\n    in/2.csv is nei" in output
    Path("late.csv").rename("in/2.csv")
    assert succeeds(*BACKFILL).count("built     Load") == 1
    assert succeeds(*BACKFILL, "--force").count("unchanged Load") == 3


@pytest.mark.parametrize(
    ("task", "first", "last", "count"),
    [("Hour", "2020-02-28T22", "2020-02-29T01", 4), ("Month", "2019-11", "2020-02", 4)],
)
def test_months_and_hours_are_backfilled_with_both_ends(task, first, last, count):
    succeeds("backfill", f"shop:{task}", "--from", first, "--to", last)
    assert len(list(Path("data/staged").rglob("hour.txt"))) == count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("shop:Load --from 2026-01-03 --to 2026-01-01", "is after --to"),
        ("shop:Load --from 1.1.2026 --to 2026-01-01", "should be written as 2026-01-31 is"),
        ("shop:Load --from 2026-01-01", "either --from and --to, or --stale"),
        ("shop:Total --from 2026-01-01 --to 2026-01-01", "Total has none"),
        ("shop:Hour --from 1026-01-01T00 --to 2026-01-01T00", "at most 100,000 periods"),
    ],
)
def test_mistakes_in_a_backfill_are_named(arguments, message):
    assert message in fails("backfill", *arguments.split())


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_lost_warehouse_is_missed_and_refilled_whole(is_listed):
    succeeds(*BACKFILL)
    if not is_listed:
        shutil.rmtree("data/raw/shop/_tables")
        succeeds(*LAST_DAY, "--force", "Load")
    shutil.rmtree("in")
    Path("data/warehouse.duckdb").unlink()
    for _ in range(2):
        assert "sales lacks 2 of its 3 partitions" in succeeds(*LAST_DAY, "--offline")
    assert "2 differed" in fails("verify")
    succeeds("verify", "--repair")
    assert sales()["amount"] == [1, 2, 3]
    assert "lacks" not in succeeds(*LAST_DAY, "--offline")


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("SELECT amount AS total, note FROM source", {"total": [1, 2, 3], "note": ["x"] * 3}),
        ("SELECT amount::VARCHAR AS amount FROM source", {"amount": ["1", "2", "3"]}),
    ],
)
def test_a_change_of_columns_rebuilds_the_whole_table_or_nothing(warehouse_url, text, table):
    succeeds(*BACKFILL)
    before = sales()
    for day in (1, 2):
        Path(f"in/{day}.csv").unlink()
    query(f"{text} WHERE if(amount = 1, error('not the first day'), true)")
    assert "not the first day" in fails(*LAST_DAY)
    assert sales() == before
    query(text)
    succeeds(*LAST_DAY)
    assert sales() == table
    assert " 0 differed" in succeeds("verify")


def test_workers_that_all_meet_a_change_of_columns_rebuild_the_table_once():
    succeeds(*BACKFILL)
    query("SELECT amount AS total FROM source")
    assert succeeds(*BACKFILL, "--workers", 3).count("rebuilding all") == 1
    assert sales() == {"total": [1, 2, 3]}


def test_a_column_that_one_file_lacks_stays_null():
    succeeds(*BACKFILL)
    Path("in/3.csv").write_text("amount\n4\n")
    assert "rebuilding" not in succeeds(*LAST_DAY)
    assert sales() == {"amount": [1, 2, 4], "note": ["x", "x", None]}


def test_partitions_that_another_folder_loaded_are_not_removed(warehouse_url):
    laptop = {"ETL_DATA_DIR": "laptop"}
    succeeds(*BACKFILL)
    succeeds(*LAST_DAY, env=laptop)
    assert "cannot be rebuilt" in fails("run", "shop:Whole", env=laptop)
    query("SELECT amount AS total FROM source")
    assert f"from the data folder {Path.cwd()}/data on" in fails(*LAST_DAY, env=laptop)
    assert sales()["amount"] == [1, 2, 3]
    assert "kept      the rows of sales" in succeeds(*LAST_DAY, "--start-over", "Load", env=laptop)
    assert sales() == {"total": [3]}


def test_a_first_load_from_another_folder_does_not_mix_columns(warehouse_url):
    laptop = {"ETL_DATA_DIR": "laptop"}
    succeeds(*BACKFILL[:-1], "2026-01-01")
    Path("in/2.csv").write_text("amount\n2\n")
    succeeds(*LAST_DAY[:-1], "2026-01-02", env=laptop)
    assert sales() == {"amount": [1, 2], "note": ["x", None]}
    query("SELECT amount AS total FROM source")
    assert "cannot be" in fails(*LAST_DAY, env={"ETL_DATA_DIR": "third"})
    assert sales() == {"amount": [1, 2], "note": ["x", None]}


def test_partitions_that_older_code_built_are_reported_and_rebuilt():
    succeeds(*BACKFILL)
    query("SELECT amount * 10 AS amount, note FROM source")
    succeeds(*LAST_DAY)
    notice = "Older code built 2 partitions of sales. `etl backfill shop:Load --stale`"
    assert notice in succeeds("plan", *LAST_DAY[1:]) and notice in succeeds("status")
    assert fails("verify").count("Older code built it") == 2
    shutil.rmtree("in")
    assert "Load: 2 of 2 complete" in succeeds("backfill", "shop:Load", "--stale")
    assert sales()["amount"] == [10, 20, 30]
    assert "No partition of Load is stale" in succeeds("backfill", "shop:Load", "--stale")


def test_a_reader_of_the_whole_table_has_stale_partitions_rebuilt_first(warehouse_url):
    succeeds(*BACKFILL)
    succeeds("run", "shop:Total")
    # The day that the report requires comes out the same.
    query("SELECT if(amount < 3, amount * 10, amount) AS amount, note FROM source")
    succeeds("run", "shop:Total")
    assert json.loads(Path("data/reports/shop/Total.json").read_text())["total"] == 33
    assert "Nothing to do" in succeeds("run", "shop:Total")


def test_a_lost_staged_folder_makes_no_partition_stale():
    succeeds(*BACKFILL)
    shutil.rmtree("data/staged")
    assert "rebuilding" not in succeeds("run", "shop:Total")


def test_a_renamed_class_takes_over_its_partitions():
    succeeds(*BACKFILL)
    code = Path("shop.py").read_text().replace("Load(", "LoadSales(")
    Path("shop.py").write_text(code)
    query("SELECT amount * 10 AS amount, note FROM source")
    succeeds("run", "shop:Total")
    assert sales()["amount"] == [10, 20, 30]


def test_partitions_that_no_task_builds_any_more_are_reported():
    succeeds(*BACKFILL)
    old = Path("shop.py").read_text()
    new = old[old.index("class Load") : old.index("class Total")].replace("Load(", "Sales(")
    new = new.replace("day = luigi", "on = luigi").replace("self.day", "self.on")
    Path("shop.py").write_text(old[: old.index("class Load")] + new)
    succeeds("verify")
    succeeds("run", "shop:Sales", "--on", "2026-01-03")
    assert fails("verify").count("The task that built it is gone") == 2


def test_a_table_that_a_script_loaded_is_repaired():
    run = "luigi.build([Load(date(2026, 1, 1))], local_scheduler=True)"
    Path("shop.py").write_text(f"{HEADER}{SHOP}\nif __name__ == '__main__':\n    {run}\n")
    command("python", "shop.py")
    Path("data/warehouse.duckdb").unlink()
    succeeds("verify", "--repair")
    assert sales()["amount"] == [1]


def test_a_repair_leaves_a_reader_of_the_whole_table_up_to_date():
    reader = """
class Aggregate(etl.LoadTask):
    def requires(self):
        return Load(date(2026, 1, 1))

    def output(self):
        return self.table("aggregate")

    def build(self):
        self.replace(self.input().warehouse.query("SELECT count(*) AS n FROM sales"))
"""
    Path("shop.py").write_text(HEADER + SHOP + reader)
    succeeds(*BACKFILL)
    succeeds("run", "shop:Aggregate")
    Path("data/warehouse.duckdb").unlink()
    succeeds("verify", "--repair")
    assert etl.Warehouse.of("shop").query("SELECT n FROM aggregate").to_pylist() == [{"n": 3}]


def test_an_unreadable_edition_blocks_no_repair_and_no_change_of_columns():
    succeeds(*BACKFILL)
    Path("in/1.csv").write_text("")
    fails(*LAST_DAY[:-1], "2026-01-01")
    Path("data/warehouse.duckdb").unlink()
    assert "uses the last good one" in succeeds("verify", "--repair")
    query("SELECT amount AS total FROM source")
    succeeds(*LAST_DAY)
    assert sales() == {"total": [1, 2, 3]}
