"""Only a real run of the configured pipeline changes its health."""

from datetime import timedelta
from pathlib import Path

import pytest
import time_machine

from etl.cli.run import run_job
from etl.core import run
from etl.operate import prune, schedule
from etl.operate.pipelines import Job, configured
from etl.operate.status import status_of
from tests.support.projects import shop  # noqa: F401
from tests.support.running import attempt, build, command

SHOP = """
class Prices(etl.Fetch):
    isolated = True
    branch = luigi.Parameter()

    def request(self):
        return self.branch

    def max_age(self):
        return None if Path("final").exists() else timedelta(0)

    def output(self):
        return self.raw("prices.csv")

    def fetch(self):
        if not Path(f"{self.branch}.csv").exists():
            raise etl.EtlError("The source is down.")
        self.output().write_text(Path(f"{self.branch}.csv").read_text())

class Load(etl.LoadTask):
    isolated = True
    branch = luigi.Parameter()
    columns = {"price": "BIGINT"}
    checks = [etl.between("price", 0, 10).warn()]

    def requires(self):
        return Prices(self.branch)

    def output(self):
        return self.table("prices")

class Everything(etl.Task):
    collects_failures = True
    branch = luigi.Parameter(default="south")

    def requires(self):
        return Load(self.branch)
"""
SETTINGS = """
[pipelines.shop]
task = "shop:Everything"
cron = "0 * * * *"
options = { branch = "north" }
max_data_age_hours = 5
"""
SOURCE = Path("north.csv")


@pytest.fixture
def tasks(shop):  # noqa: F811
    Path("config").mkdir()
    Path("config/etl.toml").write_text(SETTINGS)
    SOURCE.write_text("price\n1\n")
    return shop(SHOP)


def status():
    return status_of("shop", configured()["shop"])


def etl_run(target="shop", options=None, **run_options):
    return run_job(Job(target), options, None, run.RunOptions(**run_options))["status"]


@pytest.fixture(autouse=True)
def _local_scheduler(monkeypatch):
    monkeypatch.setattr("luigi.interface.core.local_scheduler._default", True)


def test_no_lesser_run_recovers_a_pipeline_even_after_pruning(tasks, monkeypatch):
    etl_run()
    SOURCE.unlink()
    assert etl_run() == "failed"
    Path("south.csv").write_text("price\n1\n")
    assert etl_run(offline=True) == "succeeded"
    assert etl_run("shop:Prices", {"branch": "south"}) == "succeeded"
    assert etl_run("shop", {"branch": "south"}) == "succeeded"
    build(tasks.Everything())
    assert etl_run("shop:Prices", {"branch": "east"}) == "failed"
    assert etl_run("shop", {"branch": "east"}) == "failed"
    monkeypatch.setenv("ETL_PRUNE__HISTORY_DAYS", "0")
    for candidate in prune.candidates():
        candidate.remove()
    assert (status().health, status().reason) == ("failing", "The source is down.")

    SOURCE.write_text("price\n1\n")
    build(tasks.Everything("north"))
    assert status().health == "ok"


def test_no_lesser_run_fails_a_pipeline(tasks):
    etl_run("shop", {"branch": "north"})
    assert etl_run("shop:Evrything") == etl_run("shpo:Everything") == "failed"
    assert etl_run("shop", {"branch": "nroth"}) == "failed"
    assert not attempt(tasks.Everything("nroth")).ok
    assert status().health == "ok"
    assert "Everything(branch=nroth) failed" in status().warnings[0]
    assert [folder.name for folder in Path("data/history").iterdir()] == ["shop"]


def test_a_lesser_run_does_not_stand_in_for_a_scheduled_one(tasks):
    etl_run("shop:Prices", {"branch": "north"})
    launched = []
    schedule.tick("shop", configured()["shop"], lambda *run: launched.append(run))
    assert len(launched) == 1


def test_a_run_under_a_clock_in_the_future_freezes_nothing(tasks):
    def tick():
        return schedule.tick("shop", configured()["shop"], lambda *_: etl_run() and None)

    with time_machine.travel(timedelta(hours=20)):
        tick()
    assert status().health == "overdue"
    SOURCE.unlink()
    tick()
    assert status().health == "failing"
    SOURCE.write_text("price\n1\n")
    etl_run()
    assert status().health == "ok"
    with time_machine.travel(timedelta(hours=6)):
        etl_run()
        assert "nothing new" in status().reason


def test_a_failed_forced_fetch_is_tried_again_until_it_succeeds(tasks):
    Path("final").touch()
    etl_run()
    SOURCE.unlink()
    assert etl_run(force=["Prices"]) == "failed"
    assert etl_run(offline=True) == "succeeded"
    assert "tried again next run" in attempt(tasks.Everything("north")).error
    SOURCE.write_text("price\n2\n")
    assert build(tasks.Everything("north")).built == ["Load", "Prices"]
    assert not build(tasks.Everything("north")).built


def test_a_failed_warning_shows_for_as_long_as_the_table_fails_it(tasks):
    Path("final").touch()
    SOURCE.write_text("price\n1\n11\n")
    for workers in (2, 1):
        build(tasks.Everything("north"), workers=workers)
        [warning] = status().warnings
        assert warning.startswith("Load(branch=north): ") and warning.endswith(": 1 failed")
    assert f"shop: warning: {warning}" in command("etl", "status")
    SOURCE.write_text("price\n1\n")
    etl_run(force=["Prices"])
    assert (status().health, status().warnings) == ("ok", [])
