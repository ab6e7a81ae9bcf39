"""No load destroys rows that cannot be rebuilt, or suspiciously many, unless it is told to."""

import json
import re
import shutil
import socket
from pathlib import Path

import pytest

import etl
from tests.support.forking import fails, succeeds
from tests.support.projects import HEADER

SHOP = """
class ShopSettings(etl.PipelineSettings):
    section = "shop"
    service: str = "test"
    least: int = 0

class Get(etl.Download):
    def address(self):
        return "orders.csv"

    def output(self):
        return self.raw("orders.csv")

class Stage(etl.SqlTask):
    columns = {"id": "BIGINT"}

    def requires(self):
        return Get()

    def parameters(self):
        return {"least": ShopSettings.load().least}

class Load(etl.LoadTask):
    def requires(self):
        return Stage()

    def output(self):
        return self.table("orders")

class Merge(Load):
    modes = ("replace", "merge")

    def build(self):
        gone = etl.Rows("SELECT 0::BIGINT AS id") if Path("delete").exists() else None
        self.merge(etl.Rows.parquet(self.input()), key=["id"], deletions=gone)

class GetEvents(etl.Fetch):
    def output(self):
        return self.batches("events.csv")

    def request(self):
        return ShopSettings.load().service

    def max_age(self):
        return timedelta(0)

    def fetch(self):
        if Path("orders.csv").exists():
            Path("orders.csv").rename(self.output().draft)
            self.output().add({})

class LoadEvents(Load):
    columns = {"id": "BIGINT"}
    primary_key = "id"

    def requires(self):
        return GetEvents()

class StageEvents(Stage):
    def requires(self):
        return GetEvents()

class LoadStagedEvents(Load):
    def requires(self):
        return StageEvents()
"""


@pytest.fixture(autouse=True)
def _shop():
    Path("shop.py").write_text(HEADER + SHOP)
    Path("stage.sql").write_text("SELECT * FROM source WHERE id >= $least")


def orders(*span, note="x"):
    Path("orders.csv").write_text("id,note\n" + "".join(f"{n},{note}\n" for n in range(*span)))


def count(table="orders"):
    return etl.Warehouse.of("shop").count(table, {})


def kept_copy(output):
    return re.search(r"the rows of orders in (orders_\d{8}_\d{6})", output)[1]


@pytest.mark.parametrize("task", ["LoadEvents", "LoadStagedEvents"])
def test_another_data_folder_cannot_replace_a_fuller_table(warehouse_url, task):
    run, laptop = ("run", f"shop:{task}"), {"ETL_DATA_DIR": "laptop"}
    for span in [(0, 5), (5, 8)]:
        orders(*span)
        succeeds(*run)
    orders(7, 9)
    message = fails(*run, env=laptop)
    assert "7 rows that cannot be rebuilt" in message and count() == 8
    assert f"{Path.cwd()}/data on {socket.gethostname()}" in message
    copy = kept_copy(succeeds(*run, "--start-over", task, env=laptop))
    assert (count(), count(copy)) == (2, 8)


def test_a_folder_that_has_fetched_every_row_again_may_go_on():
    orders(5)
    succeeds("run", "shop:LoadEvents")
    shutil.rmtree("data/raw")
    orders(6)
    succeeds("run", "shop:LoadEvents")
    assert count() == 6


def test_a_changed_source_needs_the_operators_word():
    for span, service, option, rows in [
        ((0, 3), "test", None, 3),
        ((3, 5), "moved", "--same-source", 5),
        ((9, 10), "real", "--start-over", 1),
    ]:
        orders(*span)
        env, options = {"ETL_SHOP__SERVICE": service}, [option, "GetEvents"] if option else []
        if option:
            assert f"{option} GetEvents" in fails("run", "shop:LoadEvents", env=env)
        output = succeeds("run", "shop:LoadEvents", *options, env=env)
        succeeds("run", "shop:LoadEvents", env=env)
        assert count() == rows
    assert count(kept_copy(output)) == 5
    assert len(list(Path("data/raw/shop").glob("events-before-*/*.batch"))) == 2


def test_merged_rows_are_rebuilt_from_the_raw_layer(warehouse_url, outsider):
    for start in (0, 8, 16):
        orders(start, start + 10, note=start)
        if start == 8:
            Path("delete").touch()
        succeeds("run", "shop:Merge")
    table = etl.Warehouse.of("shop").query("SELECT * FROM orders ORDER BY id")
    assert table["id"].to_pylist() == list(range(1, 26))
    succeeds("prune", "--yes", env={"ETL_PRUNE__SUPERSEDED_DAYS": 0})
    for damage in ("DELETE FROM orders WHERE id < 5", "DROP TABLE orders"):
        outsider(damage)
        succeeds("verify", "--repair")
        assert etl.Warehouse.of("shop").query("SELECT * FROM orders ORDER BY id") == table


def test_merged_rows_that_this_folder_lacks_are_copied_into_it(warehouse_url, outsider):
    orders(0, 5)
    succeeds("run", "shop:Merge")
    shutil.rmtree("data/raw")
    orders(5, 7)
    succeeds("run", "shop:Merge")
    outsider("DROP TABLE orders")
    succeeds("run", "shop:Merge", "--offline")
    assert count() == 7


@pytest.mark.parametrize(
    ("before", "after", "note", "complaint"),
    [
        (10, 0, "x", "its 10 rows would shrink to 0"),
        (100, 49, "x", "its 100 rows would shrink to 49"),
        (100, 100, "", "its column note, filled in 100 rows, would have no value"),
        (9, 0, "x", None),
        (99, 1, "", None),
        (100, 50, "x", None),
    ],
)
def test_shrinking_is_guarded(before, after, note, complaint):
    orders(before)
    succeeds("run", "shop:Load")
    orders(after, note=note)
    if complaint:
        assert complaint in fails("run", "shop:Load", "--force", "Load")
        assert count() == before
    succeeds("run", "shop:Load", *(["--allow-shrink", "Stage"] if complaint else []))
    assert count() == after


def test_deletions_are_guarded(warehouse_url):
    orders(100)
    succeeds("run", "shop:LoadEvents")
    Path("orders.csv").write_text("id,_deleted\n" + "".join(f"{n},true\n" for n in range(51)))
    assert "would shrink to 49" in fails("run", "shop:LoadEvents")
    succeeds("run", "shop:LoadEvents", "--allow-shrink", "LoadEvents")
    assert " 0 differed" in succeeds("verify")


@pytest.mark.parametrize("change", ["setting", "query", "check"])
def test_the_operators_own_change_may_shrink_a_table(change, monkeypatch):
    if change == "check":
        checks = "    checks = [etl.shrinks_at_most(0.9)]\n"
        Path("shop.py").write_text(
            HEADER + SHOP.replace("    columns =", f"{checks}    columns =", 1)
        )
    orders(100)
    succeeds("run", "shop:Load")
    if change == "setting":
        monkeypatch.setenv("ETL_SHOP__LEAST", "80")
    elif change == "query":
        Path("stage.sql").write_text("SELECT * FROM source WHERE id >= 80 + $least")
    else:
        orders(20)
    succeeds("run", "shop:Load")
    assert count() == 20


def test_an_edit_that_changed_no_row_does_not_lift_the_guard_later():
    orders(20)
    for query in ("SELECT * FROM source", "SELECT id, note FROM source"):
        Path("stage.sql").write_text(query)
        succeeds("run", "shop:Load")
    orders(0)
    assert "would shrink" in fails("run", "shop:Load")


def test_the_last_good_edition_outlasts_pruning_and_a_lost_warehouse():
    orders(20)
    succeeds("run", "shop:Load")
    orders(0)
    fails("run", "shop:Load")
    succeeds("prune", "--yes", env={"ETL_PRUNE__SUPERSEDED_DAYS": 0})
    Path("data/warehouse.duckdb").unlink()
    shutil.rmtree("data/staged")
    assert "would shrink" in fails("run", "shop:Load")
    assert "uses the last good one" in succeeds("run", "shop:Load", "--offline")
    assert count() == 20
    assert "would shrink" in fails("run", "shop:Load")


def test_a_file_can_be_imported_offline():
    orders(3)
    succeeds("run", "shop:Load")
    Path("mine.csv").write_text("id,note\n1,x\n")
    succeeds("run", "shop:Get", "--source", "mine.csv", "--offline")
    Path("mine.csv").unlink()
    succeeds("run", "shop:Load", "--offline")
    assert count() == 1


@pytest.mark.parametrize("task", ["Load", "LoadEvents", "Merge"])
def test_verify_finds_a_value_that_was_edited(warehouse_url, outsider, task):
    for span, note in [((0, 5), "x"), ((3, 8), "y")]:
        orders(*span, note=note)
        succeeds("run", f"shop:{task}")
    assert " 0 differed" in succeeds("verify")
    outsider("UPDATE orders SET note = 'z' WHERE id = 4")
    [problem] = json.loads(fails("verify", "--json"))["problems"]
    assert problem["problem"] == "Its values are not those that were loaded."
    succeeds("verify", "--repair")
    assert " 0 differed" in succeeds("verify")


def test_a_renamed_output_does_not_drop_the_rows_of_its_old_batches():
    orders(5)
    succeeds("run", "shop:LoadEvents")
    Path("shop.py").write_text(HEADER + SHOP.replace("events.csv", "changes.csv"))
    orders(4, 7, note="new")
    assert "reads those in" in fails("run", "shop:LoadEvents") and count() == 5
    shutil.rmtree("data/raw/shop/changes")
    Path("data/raw/shop/events").rename("data/raw/shop/changes")
    orders(4, 7, note="new")
    succeeds("run", "shop:LoadEvents")
    assert count() == 7


def test_the_next_days_task_is_guarded_against_shrinking():
    dated = """
class StageDay(Stage):
    day = luigi.DateParameter()

class LoadDay(Load):
    day = luigi.DateParameter()

    def requires(self):
        return StageDay(self.day)
"""
    Path("shop.py").write_text(HEADER + SHOP + dated)
    orders(20)
    succeeds("run", "shop:LoadDay", "--day", "2026-01-01")
    orders(0)
    assert "would shrink to 0" in fails("run", "shop:LoadDay", "--day", "2026-01-02")
    assert count() == 20


def test_a_repair_rebuilds_what_read_the_damage_through_a_group(outsider):
    reader = """
class Loads(etl.Task):
    def requires(self):
        return Load()

class Largest(etl.Report):
    def requires(self):
        return Loads()

    def compose(self):
        return etl.Warehouse.of("shop").query("SELECT max(id) AS id FROM orders").to_pylist()[0]
"""
    Path("shop.py").write_text(HEADER + SHOP + reader)
    orders(3)
    succeeds("run", "shop:Load")
    outsider("UPDATE orders SET id = 99 WHERE id = 2")
    succeeds("run", "shop:Largest")
    succeeds("verify", "--repair")
    succeeds("run", "shop:Largest")
    assert json.loads(Path("data/reports/shop/Largest.json").read_text())["id"] == 2


def test_a_merge_does_not_ignore_newest_by():
    declared = SHOP.replace("    modes =", '    primary_key = newest_by = "id"\n    modes =')
    Path("shop.py").write_text(HEADER + declared)
    orders(3)
    assert "has a newest_by, and merge()" in fails("run", "shop:Merge")


def test_a_batch_that_cannot_be_read_can_be_left_out():
    orders(2)
    succeeds("run", "shop:LoadEvents")
    Path("orders.csv").write_bytes(b"\x00\xff\x00")
    mark = re.search(r"create the empty file (\S+)\.\n", fails("run", "shop:LoadEvents"))[1]
    orders(2, 5)
    fails("run", "shop:LoadEvents")
    Path(mark).touch()
    for options in ([], ["--force", "LoadEvents"]):
        succeeds("run", "shop:LoadEvents", *options)
        assert count() == 5


def test_a_new_key_in_the_address_is_no_new_source():
    for key in ("first", "second"):
        orders(3)
        env = {"ETL_SHOP__SERVICE": f"https://shop.example/events?api_key={key}"}
        succeeds("run", "shop:LoadEvents", env=env)
