"""The Overview, Runs and Actions pages, without a browser."""

import os
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest
import time_machine

from etl.cli.dashboard import dashboard
from etl.core.errors import EtlError
from etl.engine import journal
from etl.operate import runs, schedule
from etl.operate.pipelines import configured
from tests.dashboard.history import a_year
from tests.dashboard.viewing import checked, markup, notices, opened, tiles
from tests.support import bakery
from tests.support.forking import succeeds
from tests.support.running import wait_until


@pytest.fixture
def configure(monkeypatch):
    monkeypatch.setenv("ETL_CONFIG", "etl.toml")
    monkeypatch.syspath_prepend(Path.cwd())
    return Path("etl.toml").write_text


def test_the_next_run_has_its_date_and_a_pending_retry_shows(configure):
    configure('[pipelines.yearly]\ntask = "absent:Load"\ncron = "0 6 15 1 *"\nretry_minutes = 30')
    with time_machine.travel(datetime(2026, 12, 30, 9, tzinfo=UTC)) as clock:
        schedule.tick("yearly", configured()["yearly"], lambda *_: "It failed.")
        app = opened("overview", faults=True)
        assert "retry Wed 30 Dec, 09:30\nnext run Fri 15 Jan 2027, 06:00" in markup(app)
        assert (tiles(app), notices(app)) == ({"yearly": "failing"}, ["yearly: It failed."])
        # No scheduler is running, so that retry will not come.
        clock.shift(timedelta(hours=1))
        assert "retry" not in markup(checked(app, faults=True))


def test_a_success_by_hand_ends_the_pending_retry(configure):
    configure(bakery.write("rye") + '\ncron = "0 6 1 1 *"\nretry_minutes = 0')
    schedule.tick("rye", configured()["rye"], lambda *_: "It failed.")
    assert schedule.pending_retry("rye", configured()["rye"])
    succeeds("run", "rye")
    assert "retry" not in markup(opened("overview"))
    assert schedule.tick("rye", configured()["rye"], lambda *_: "It was started again.")


def test_a_run_of_one_task_and_a_pipeline_that_was_removed_are_marked(configure):
    configure('[pipelines.nightly]\ntask = "absent:Last"')
    a_year("nightly", "Part(day=1)", runs=1)
    a_year("gone", "Whole()", runs=1)
    page = markup(opened("overview"))
    assert "Part(day=1): " in page and "Whole()" not in page
    assert page.count("not in the settings") == 1


def test_a_killed_run_says_what_that_means():
    a_year("nightly", runs=1)
    path = next(runs.journals("nightly"))
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    assert notices(opened("runs"))[0].startswith("Its process died")


def test_the_actions_page_says_when_its_tasks_are_those_of_earlier_code(configure, monkeypatch):
    configure(bakery.write("spelt"))
    monkeypatch.setattr("etl.dashboard.actions._STARTED", time.time() + 5)
    app = opened("actions")
    assert "was edited" not in markup(app)
    os.utime("spelt.py", (time.time() + 9,) * 2)
    assert "was edited" in markup(checked(app))


def test_the_overview_warns_of_failed_checks_and_stale_partitions(configure):
    configure(bakery.write("oat"))
    succeeds("backfill", "oat:OatBake", "--from", "2026-01-01", "--to", "2026-01-02")
    Path("oat.py").write_text(Path("oat.py").read_text().replace("day.day", "day.day + 1"))
    succeeds("run", "oat")
    app = opened("overview")
    assert "oat: OatBake(day=2026-01-03): " in notices(app)[0]
    wait_until(lambda: time.sleep(0.3) or "Older code built 2 part" in notices(checked(app))[0])


def test_the_overview_warns_of_a_lost_warehouse(configure, monkeypatch):
    configure(bakery.write("corn"))
    succeeds("run", "corn")
    monkeypatch.setattr("etl.dashboard.stale.refresh", lambda: None)
    Path("data/warehouse.duckdb").unlink()
    app = opened("overview")
    wait_until(lambda: "corn: The warehouse has lost corn_loaves." in notices(checked(app))[0])


def test_a_second_drawing_reads_no_old_journal_even_after_a_year_of_failures(monkeypatch):
    a_year("nightly", runs=365, fails=lambda number: number < 364)
    assert tiles(opened("overview", faults=True)) == {"nightly": "failing"}
    read, paths = runs.read, []
    monkeypatch.setattr(runs, "read", lambda path: paths.append(path) or read(path))
    assert "succeeded 364 days ago" in markup(opened("overview", faults=True))
    assert tiles(opened("runs", faults=True))["Status"] == "failed"
    assert paths == [next(runs.journals("nightly"))]


def test_an_old_run_is_found_by_its_day_or_its_address_and_a_new_one_moves_no_choice():
    a_year("nightly", runs=100, fails=lambda number: number != 70)
    old = runs.run_ids("nightly")[70]
    assert tiles(opened("runs", day=old[:8]))["Status"] == "succeeded"
    app = opened("runs", run=old)
    runs.record_failure("nightly", datetime.now(UTC), "Down")
    assert (tiles(checked(app))["Status"], app.selectbox(key="run").value) == ("succeeded", old)


def test_a_damaged_journal_leaves_the_other_pipelines_and_runs_in_view():
    a_year("sound", runs=1)
    a_year("newer", runs=2)
    newest, older = runs.journals("newer")
    newest.write_text(newest.read_text().replace(f'"format": {journal.FORMAT}', '"format": 99'))
    app = opened("overview", faults=True)
    assert tiles(app) == {"sound": "ok"} and "Upgrade etl" in notices(app)[0]
    assert tiles(opened("runs", pipeline="newer", run=older.stem))["Status"] == "succeeded"


def test_a_damaged_quarantine_file_is_a_notice_and_the_others_are_counted():
    for name in ("sound", "torn"):
        a_year(name, runs=1)
        Path("data/quarantine", name).mkdir(parents=True)
        pd.DataFrame({"reason": ["a", "b"]}).to_parquet(f"data/quarantine/{name}/rows.parquet")
    Path("data/quarantine/torn/rows.parquet").write_text("cut short")
    app = opened("overview")
    [notice] = wait_until(lambda: notices(checked(app)))
    assert notice.startswith("torn: a quarantine file is damaged")
    assert (
        tiles(app) == {"sound": "ok", "torn": "ok"} and markup(app).count("2 rows quarantined") == 1
    )


def test_a_run_in_the_address_is_never_taken_for_a_path():
    a_year("nightly", runs=1)
    a_year("other", runs=1, fails=lambda number: True)
    elsewhere = os.path.relpath(
        next(runs.journals("other")).with_suffix(""), "data/history/nightly"
    )
    app = opened("runs", pipeline="nightly", run=elsewhere)
    assert tiles(app)["Status"] == "succeeded" and "there is no" in notices(app)[0]


def test_a_pipeline_that_is_not_configured_gets_no_button():
    a_year("gone", "gone()", runs=1, fails=lambda number: True)
    app = opened("runs", faults=True)
    assert ([code.value for code in app.code], list(app.button)) == (["etl run gone"], [])
    assert "No pipeline is configured" in markup(opened("actions"))


def test_a_pipeline_that_cannot_be_imported_says_so_and_can_still_be_started(configure):
    configure('[pipelines.broken]\ntask = "absent:Load"')
    app = opened("actions", faults=True)
    assert "Cannot import absent" in notices(app)[0]
    assert [button.label for button in app.button] == ["Run", "See the plan"]


def test_an_extra_from_before_the_cancel_button_is_refused_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    monkeypatch.setattr("etl.dashboard.server.serve", lambda port: None)
    with pytest.raises(EtlError, match="needs its extra"):
        dashboard()
