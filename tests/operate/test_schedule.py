"""`etl schedule` and `etl status`, with real child processes and a real mail server."""

import json
import os
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import time_machine

import etl
from etl.operate import schedule
from etl.operate.pipelines import Pipeline, configured
from etl.operate.runs import past_runs
from etl.operate.status import status_of
from tests.support.running import command, free_port, start, wait_until

SLEEPER = """
import os, time, pathlib, etl
class Sleep(etl.Task):
    def output(self): return self.staged("never.txt")
    def build(self):
        pathlib.Path("pid").write_text(str(os.getpid()))
        time.sleep(200)
"""


@pytest.fixture
def set_to(monkeypatch):
    def set_to(name, **values):
        for key, value in {"cron": "0 6 1 1 *", **values}.items():
            monkeypatch.setenv(f"ETL_PIPELINES__{name}__{key}".upper(), str(value))

    return set_to


def test_failure_retry_and_recovery_alert_once_each(shop, set_to, mailbox, monkeypatch):
    set_to("orders", retries=1, retry_minutes=0)
    shop.is_down = True
    command("etl", "schedule", "--once", code=1)
    assert not mailbox.messages

    unreachable = f"mailto://127.0.0.1:{free_port()}?from=a@example.org"
    one_broken = {"ETL_ALERTS__URLS": json.dumps([mailbox.url, unreachable])}
    for _ in range(2):
        assert "will be tried again" in command("etl", "schedule", "--once", env=one_broken, code=1)
    assert [run.status for run in past_runs()] == ["failed", "failed"]
    assert "Back soon" in command("etl", "status", code=1)

    shop.is_down = False
    command("etl", "run", "orders:FetchOrders")
    command("etl", "status", code=1)
    command("etl", "run")
    [status] = json.loads(command("etl", "status", "--json"))
    assert (status["health"], status["rows_quarantined"]) == ("ok", 1)
    command("etl", "status", "--alert")
    subjects = [message["Subject"] for message in mailbox.messages]
    assert subjects == ["etl: orders is failing", "etl: orders has recovered"]

    with time_machine.travel(timedelta(days=370)):
        assert status_of("orders", configured()["orders"]).health == "overdue"


def test_an_alert_is_not_repeated_after_an_upgrade_or_a_change_of_order(mailbox, monkeypatch):
    first, second, third = (mailbox.url.replace("team@", f"{name}@") for name in "abc")
    Path("data/state/schedule").mkdir(parents=True)
    released = {"format": 1, "alerted": {"0": "failing", "1": "failing"}}
    Path("data/state/schedule/orders.json").write_text(json.dumps(released))

    def told(health, *urls):
        monkeypatch.setenv("ETL_ALERTS__URLS", json.dumps(urls))
        status = SimpleNamespace(pipeline="orders", health=health, reason="", running=False)
        monkeypatch.setattr(schedule, "status_of", lambda *_: status)
        mailbox.messages.clear()
        assert schedule.tick("orders", Pipeline(task="orders:LoadOrders"))
        return "".join(message["To"][0] for message in mailbox.messages)

    assert told("failing", first, second) == "b"
    assert told("failing", first, second) == ""
    assert told("ok", first, second) == "ab"
    assert told("overdue", second, first) == "ba"
    assert told("overdue", first, second, third) == "c"
    assert told("overdue", third, first) == ""


def test_a_paused_pipeline_does_not_run(shop, set_to):
    set_to("orders", paused=True)
    command("etl", "schedule", "--once")
    assert not shop.requests
    assert "paused" in command("etl", "status")


def test_a_run_past_its_time_limit_is_killed(set_to):
    Path("sleeper.py").write_text(SLEEPER)
    set_to("nap", task="sleeper:Sleep", time_limit_minutes=0.01, retries=0)
    command("etl", "schedule", "--once", code=1)
    assert "time limit" in next(past_runs("nap")).error


def test_the_time_limit_outlives_the_scheduler(set_to):
    Path("sleeper.py").write_text(SLEEPER)
    set_to("nap", task="sleeper:Sleep", time_limit_minutes=0.02)
    command("etl", "run", "nap", "--unattended", code=-9)
    assert "time limit" in next(past_runs("nap")).error


PLAIN = """
import luigi
class Given(luigi.ExternalTask):
    def output(self): return luigi.LocalTarget("given")
class Plain(luigi.WrapperTask):
    def requires(self): return Given()
"""


def test_plain_luigi_tasks_have_a_health_and_a_missing_input_is_a_failure(set_to):
    Path("plain.py").write_text(PLAIN)
    Path("given").touch()
    set_to("nightly", task="plain:Plain")
    command("etl", "schedule", "--once")
    assert "nightly   ok" in command("etl", "status")
    Path("given").unlink()
    command("etl", "run", "plain:Plain", code=1)
    assert "nightly: Given() is an outside input" in command("etl", "status", code=1)


def test_runs_do_not_overlap_and_stopping_the_scheduler_stops_its_run(set_to):
    Path("sleeper.py").write_text(SLEEPER)
    set_to("nap", task="sleeper:Sleep")
    with start("etl", "schedule") as scheduler:
        pid = int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text()))
        command("etl", "schedule", "--once")
        scheduler.terminate()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert [run.status for run in past_runs()] == ["killed"]


def test_a_pipeline_that_cannot_even_be_imported_is_failing(set_to):
    Path("broken.py").write_text("def (")
    set_to("broken", task="broken:Load", retries=0)
    command("etl", "schedule", "--once", code=1)
    assert "SyntaxError" in command("etl", "status", code=1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "0 25 * * *"}, "Bad hour"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"retires": 1}, "Unknown setting pipelines.mlb.retires"),
    ],
)
def test_a_bad_schedule_is_named(values, message, set_to):
    set_to("mlb", **values)
    with pytest.raises(etl.EtlError, match=message):
        configured()


def test_damaged_state_is_made_up_from_the_history():
    launched = []
    Path("data/state/schedule").mkdir(parents=True)
    Path("data/state/schedule/mlb.json").write_text("{")
    for _ in range(2):
        schedule.tick("mlb", Pipeline(cron="0 6 1 1 *"), lambda *run: launched.append(run))
    assert len(launched) == 1
