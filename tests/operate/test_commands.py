"""The operating commands, on a user's own pipeline."""

import json
import os
import re
import time
from pathlib import Path

import duckdb
import pytest
import typer

from etl.cli.main import app
from etl.operate.runs import past_runs
from tests.support.running import command, free_port, start


def etl_json(*arguments, code=0, **options):
    """Standard output must be JSON alone; the run's own lines go to standard error."""
    output = command("etl", *arguments, "--json", code=code, **options)
    return json.loads(output[re.search(r"^[\[{]", output, re.MULTILINE).start() :])


def plan(*arguments):
    steps = etl_json("plan", "orders", *arguments)
    return {step["task"]: (step["state"], step["reason"]) for step in steps}


def count():
    return int(command("etl", "sql", "SELECT count(*) FROM orders", "--format", "csv").split()[1])


def snapshot():
    return {path: path.stat().st_mtime_ns for path in Path("data").rglob("*") if path.is_file()}


def test_a_new_pipeline_is_short_and_passes_its_own_test():
    command("etl", "new", "web_orders")
    assert len(Path("web_orders/__init__.py").read_text().splitlines()) < 50
    assert "1 passed" in command("python", "-m", "pytest", "web_orders")
    assert "3 rows loaded" in command("etl", "run", "web_orders")
    for taken in ("web_orders", "json", "mlb", "../up"):
        command("etl", "new", taken, code=1)


def test_run_plan_force_and_history(shop, monkeypatch):
    assert plan()["LoadOrders()"] == ("will run", "table does not exist")
    assert not Path("data").exists()

    [summary] = etl_json("run")
    assert (summary["built"], summary["rows_loaded"], summary["rows_quarantined"]) == (3, 29, 1)
    assert summary["outputs"] == ["orders in data/warehouse.duckdb"]
    assert "0 built, 1 unchanged, 2 skipped" in command("etl", "run", "orders:LoadOrders")

    before, requests = snapshot(), len(shop.requests)
    assert plan() == {
        "FetchOrders()": ("will run", "expired"),
        "StageOrders()": ("may run", "after FetchOrders()"),
        "LoadOrders()": ("may run", "after StageOrders()"),
    }
    assert plan("--force", "LoadOrders")["LoadOrders()"] == ("will run", "forced")
    assert (snapshot(), len(shop.requests)) == (before, requests)

    assert "unchanged StageOrders" in command("etl", "run", "--force", "StageOrders")
    query = Path("orders/stage_orders.sql")
    query.write_text(query.read_text().replace("lower(", "no_such_function("))
    assert plan()["StageOrders()"] == ("will run", "file orders/stage_orders.sql changed")
    command("etl", "run", "--force", "LoadOrders", code=1)
    assert count() == 29

    command("luigi", "--module", "orders", "FetchOrders", env={"PYTHONPATH": "."})
    history = etl_json("history")
    assert [run["status"] for run in history] == ["succeeded", "failed", *["succeeded"] * 3]
    assert history[-1]["tasks"][-1]["rows"] == {"read": 30, "quarantined": 1, "loaded": 29}
    text = command("etl", "history", "orders")
    assert "no_such_function" in text and "checks passed" in text


def test_a_sharp_shrink_needs_the_operators_word(shop):
    command("etl", "run")
    shop.rows = 5
    command("etl", "run", code=1)
    assert count() == 29
    command("etl", "run", "--allow-shrink", "StageOrders")
    assert count() == 4


def test_what_a_renamed_task_and_table_leave_can_be_cleared(shop):
    command("etl", "run")
    code = Path("orders/__init__.py")
    code.write_text(
        code.read_text()
        .replace("StageOrders", "Clean")
        .replace('table("orders")', 'table("sales")')
    )
    Path("orders/stage_orders.sql").rename("orders/clean.sql")
    command("etl", "run")
    with duckdb.connect("data/warehouse.duckdb") as db:
        db.execute("DROP TABLE orders")

    assert "orders: warning: The warehouse has lost orders." in command("etl", "status")
    assert "--forget-dropped" in command("etl", "verify", "--repair", code=1)
    assert "forgot    orders" in command("etl", "verify", "--forget-dropped")
    assert "lost" not in command("etl", "status")
    command("etl", "prune", "--yes")
    [bad] = json.loads(command("etl", "sql", "--quarantine", "--format", "json"))
    assert bad["task"] == "Clean()"
    assert "0 built" in command("etl", "run")
    command("etl", "verify")


def test_status_warns_of_a_lost_warehouse_and_a_damaged_quarantine(shop):
    command("etl", "run")
    Path("data/warehouse.duckdb").unlink()
    Path("data/quarantine/orders/stage_orders.parquet").write_text("cut short")
    [status] = etl_json("status")
    assert status["rows_quarantined"] is None
    assert status["warnings"] == [
        "a quarantine file is damaged. `etl verify` names it.",
        "The warehouse has lost orders. `etl verify` tells more.",
    ]
    assert not Path("data/warehouse.duckdb").exists()


RECORDING = """
import etl
class Files(etl.FolderFetch):
    pattern = "*.csv"
    def address(self): return "inbox"
class Load(etl.LoadTask):
    columns = {"id": "BIGINT"}
    checks = [etl.between("id", 0, 9)]
    def requires(self): return Files()
    def output(self): return self.table("ids")
class Note(etl.Task):
    def output(self): return self.report("note.txt")
    def build(self):
        self.record(checks=["by eye", {"name": "mine"}], rows_note="few")
        self.output().write_text("noted")
"""


def test_history_counts_no_passed_checks_for_a_load_that_failed_on_a_file():
    Path("recording.py").write_text(RECORDING)
    Path("inbox").mkdir()
    for number in (1, 99):
        Path(f"inbox/{number}.csv").write_text(f"id\n{number}\n")
        os.utime(f"inbox/{number}.csv", (time.time() - 3600,) * 2)
    command("etl", "run", "recording:Load", code=1)
    text = command("etl", "history")
    assert "1 row loaded" in text and "99.csv" in text and "passed" not in text


def test_history_ignores_a_tasks_own_facts_that_are_no_checks_or_counts():
    Path("recording.py").write_text(RECORDING)
    command("etl", "run", "recording:Note")
    assert re.search(r"built +Note\(\) +[\d.]+ s$", command("etl", "history"), re.MULTILINE)


def test_every_option_and_argument_has_help_and_a_name_for_its_value():
    commands = [typer.main.get_command(app)]
    for each in commands:
        commands += getattr(each, "commands", {}).values()
        for parameter in each.params:
            assert parameter.help, (each.name, parameter.name)
            if parameter.param_type_name == "option":
                assert parameter.is_flag or parameter.metavar, (each.name, parameter.name)


def test_a_closed_output_fails_no_run(shop):
    with start("etl", "run", "orders") as process:
        process.stdout.close()
    assert next(past_runs("orders")).status == "succeeded"


def test_the_summary_gives_the_cause_of_a_failure(shop):
    Path("orders/stage_orders.sql").write_text("SELECT\n    nothing\nFROM source")
    summary = command("etl", "run", code=1).rpartition("orders failed in")[2]
    assert '"nothing" not found' in summary


TWO_FAILURES = """
import etl
import luigi

class Part(etl.Task):
    name = luigi.Parameter()

    def output(self):
        return etl.File(f"parts/{self.name}.txt")

    def build(self):
        raise etl.EtlError(f"No part {self.name}.")

class Both(luigi.WrapperTask):
    def requires(self):
        return [Part("a"), Part("b")]
"""


def test_the_summary_names_each_task_that_failed():
    Path("parts.py").write_text(TWO_FAILURES)
    summary = command("etl", "run", "parts:Both", code=1).rpartition("parts failed in")[2]
    assert "Part(name=a): No part a." in summary
    assert "Part(name=b): No part b." in summary


EXPIRING = """
from datetime import timedelta
import etl

class Price(etl.Fetch):
    def max_age(self):
        return timedelta(0)

    def output(self):
        return self.raw("price.txt")

    def request(self):
        return "the price"

    def fetch(self):
        self.output().path.write_text("7")
"""


def test_an_offline_plan_leaves_an_expired_fetch_alone():
    Path("prices.py").write_text(EXPIRING)
    command("etl", "run", "prices:Price")
    assert "[expired]" in command("etl", "plan", "prices:Price")
    assert "1 complete" in command("etl", "plan", "prices:Price", "--offline")


def test_one_failing_pipeline_does_not_stop_the_next(shop, monkeypatch):
    monkeypatch.setenv("ETL_MLB__URL", f"http://127.0.0.1:{free_port()}")
    summaries = etl_json("run", "mlb", "orders", "--season=2024", code=1)
    assert [summary["status"] for summary in summaries] == ["failed", "succeeded"]
    assert next(past_runs("mlb")).task.endswith("season=2024, games=10)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "Name a pipeline"),
        ("plan nothing", "There is no pipeline nothing"),
        ("run ./mine.py:Load", "is not MODULE:Task"),
        ("plan nothing:Load", "Cannot import nothing"),
        ("plan mlb --colour red", "no option --colour"),
        ("plan mlb --season soon", "--season has a bad value"),
        ("plan etl.logs:DayErrors", "DayErrors needs --day."),
        ("plan mlb --force Roster", "There are: FetchHomeGames, FetchRoster"),
    ],
)
def test_a_mistake_gets_a_sentence(arguments, message):
    output = command("etl", *arguments.split(), code=1)
    assert message in output
    assert "Traceback" not in output


def test_sql_is_read_only_and_shows_the_quarantine(shop):
    command("etl", "run")
    command("etl", "sql", "DELETE FROM orders", code=1)
    assert command("etl", "sql").split() == ["orders"]
    first = "SELECT day, amount, '=1+1' AS note, NULL AS nothing FROM orders WHERE id = 1"
    assert command("etl", "sql", first).split()[4:] == ["2026-01-05", "1.50", "=1+1", "NULL"]
    assert command("etl", "sql", first, "--format", "csv").split()[1] == "2026-01-05,1.50,'=1+1,"
    [bad] = json.loads(command("etl", "sql", "--quarantine", "--format", "json"))
    assert (bad["source_row"], json.loads(bad["original"])["amount"]) == (2, "-1.50")
    command("etl", "sql", "--quarantine", "COPY quarantine TO 'out.csv'", code=1)


def test_sql_prints_intervals_and_lists_as_sql_does(shop):
    command("etl", "run")
    query = "SELECT INTERVAL '14 months 3 days 5 seconds' a, [1.5] b, [INTERVAL 1 DAY] c, 1 d"
    interval = "1 year 2 months 3 days 00:00:05"
    assert f"{interval}  [1.5]  [1 day]  1" in command("etl", "sql", query)
    assert f"{interval},[1.5],[1 day],1" in command("etl", "sql", query, "--format", "csv")
    rows = json.loads(command("etl", "sql", query, "--format", "json"))
    assert rows == [{"a": interval, "b": ["1.5"], "c": "[1 day]", "d": 1}]


def test_sql_stops_quietly_when_its_reader_does(shop):
    command("etl", "run")
    with start("etl", "sql", "SELECT * FROM range(1000000)", "--format", "csv") as process:
        assert process.stdout.readline() == "range\n"
    assert count() == 29


def test_verify_finds_damage_and_repairs_it_without_the_source(shop):
    command("etl", "run")
    assert etl_json("verify") == {"checked": 4, "problems": []}
    with duckdb.connect("data/warehouse.duckdb") as db:
        db.execute("DELETE FROM orders WHERE id < 10")
    Path("data/staged/orders/stage_orders.parquet").write_text("scribbled")
    found = command("etl", "verify", code=1)
    assert "It has 20 rows, and 29 were loaded" in found and "stage_orders.parquet" in found

    shop.is_down = True
    assert [p["repaired"] for p in etl_json("verify", "--repair")["problems"]] == [True, True]
    assert count() == 29

    [edition] = Path("data/raw").rglob("*.csv")
    edition.write_text(edition.read_text().replace("Mug", "Jug"))
    assert "backup" in command("etl", "verify", "--repair", code=1)
    shop.is_down = False
    command("etl", "run", "--force", "FetchOrders")
    with duckdb.connect("data/warehouse.duckdb") as db:
        db.execute("DROP TABLE orders")
    [dropped] = etl_json("verify", "--repair")["problems"]
    assert (dropped["problem"], count()) == ("Its table was dropped or emptied.", 29)


SIZED = """
import etl, luigi
class Fill(etl.LoadTask):
    size = luigi.IntParameter()
    def output(self): return self.table("orders")
    def build(self): self.replace(etl.Rows(f"FROM range({self.size})"))
class Tell(etl.Task):
    size = luigi.IntParameter()
    def requires(self): return Fill(self.size)
    def output(self): return self.report("told.txt")
    def build(self): self.output().write_text("told")
class Bulk(etl.Task):
    def output(self): return self.staged("bulk.parquet")
    def build(self): self.output().write_text("3")
class Fan(etl.Task):
    def requires(self): return Bulk()
    def expand(self): return Tell(int(self.input().read_text()))
"""


def test_repairing_an_old_report_does_not_turn_a_table_back():
    Path("sized.py").write_text(SIZED)
    for size in (1, 3):
        command("etl", "run", "sized:Tell", "--size", size)
    Path("data/reports/sized/1/told.txt").unlink()
    assert "now holds the rows of Fill(size=3)" in command("etl", "verify", "--repair", code=1)
    assert count() == 3
    command("etl", "verify")


def test_a_file_that_a_fan_out_reads_is_not_pruned():
    Path("sized.py").write_text(SIZED)
    command("etl", "run", "sized:Fan")
    command("etl", "prune", "--yes", env={"ETL_PRUNE__STAGED_DAYS": 0})
    assert "Nothing to do" in command("etl", "run", "sized:Fan")


def test_after_pruning_a_rerun_does_no_work_and_the_table_can_be_rebuilt(shop, monkeypatch):
    for shop.rows in (30, 31):
        command("etl", "run")
    assert "Nothing is old enough" in command("etl", "prune")
    for kind in ("HISTORY", "STAGED", "SUPERSEDED"):
        monkeypatch.setenv(f"ETL_PRUNE__{kind}_DAYS", "0")
    before = snapshot()
    doomed = {Path(file["path"]) for file in etl_json("prune")["files"]}
    assert snapshot() == before and len(doomed) == 3

    command("etl", "prune", "--yes")
    assert before.keys() - snapshot().keys() == doomed
    command("etl", "verify")
    assert "0 built, 1 unchanged, 2 skipped" in command("etl", "run")
    Path("data/warehouse.duckdb").unlink()
    command("etl", "run", "--offline")
    assert count() == 30


def test_doctor_says_what_to_mend_and_changes_nothing(shop):
    assert all(each["ok"] for each in etl_json("doctor"))
    shop.is_down = True
    nowhere = {"ETL_WAREHOUSE": f"postgresql://etl:hunter2@127.0.0.1:{free_port()}/etl"}
    output = command("etl", "doctor", env=nowhere, code=1)
    assert "FAILED  orders FetchOrders" in output and "FAILED  orders warehouse" in output
    assert "hunter2" not in output
    assert len(shop.requests) == 2
    assert not Path("data").exists()
