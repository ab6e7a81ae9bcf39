"""Starting, retrying and cancelling runs."""

import fcntl
import os
import subprocess
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
import typer

from etl.cli.main import app
from etl.core.errors import EtlError
from etl.engine import journal
from etl.engine.request import Request
from etl.operate import actions, processes, runs, schedule
from etl.operate.pipelines import configured
from etl.operate.status import status_of
from tests.support import bakery
from tests.support.bakery import last_run
from tests.support.forking import forked, succeeds
from tests.support.running import start, wait_until


@pytest.fixture(autouse=True)
def _bakery(monkeypatch):
    Path("config").mkdir()
    Path("config/etl.toml").write_text(f'{bakery.write("bun")}cron = "0 6 * * *"\n')
    monkeypatch.setenv("PYTHONPATH", ".")


@pytest.mark.parametrize(
    ("first", "again"),
    [
        ("run bun --allow-shrink BunBake", "run bun"),
        ("run bun --title Buns --force BunBake", "run bun --title=Buns --force=BunBake"),
        (
            "run bun:BunBake --day 2026-02-01 --offline",
            "run bun:BunBake --day=2026-02-01 --offline",
        ),
        ("run bun --workers 2", "run bun --workers=2"),
        ("run bun --unattended", "run bun --unattended"),
        (
            "backfill bun:BunBake --from 2026-01-01 --to 2026-01-02 --force",
            "backfill bun:BunBake --from=2026-01-01 --to=2026-01-02 --force",
        ),
        ("run bun --title token=Abc123xyz", None),
    ],
)
def test_a_retry_asks_for_the_same_but_for_answers_that_were_for_one_run(first, again):
    Path("bun.fault").write_text("no flour")
    assert forked(*first.split())[0] == 1
    command = actions.retry(last_run("bun"))
    assert (command and " ".join(command.words[1:])) == again
    assert command is None or command.is_allowed


@pytest.mark.parametrize("target", ["taxi", "os:system", "etl.taxi:LoadTrips", "--help", "bun bun"])
def test_only_configured_pipelines_can_be_started(target):
    with pytest.raises(EtlError, match="not a configured pipeline"):
        processes.start(actions.run(target))


def test_a_parameter_never_passes_for_an_option_of_the_command():
    commands = typer.main.get_command(app).commands
    own = {o for name in ("run", "plan", "backfill") for p in commands[name].params for o in p.opts}
    assert {option for option in own if option.startswith("--")} <= actions.OWN_OPTIONS
    Path("bun.py").write_text(Path("bun.py").read_text().replace("title", "workers"))
    succeeds(*actions.run("bun", {"workers": "Ada and Bo"}).words[1:])
    assert next(Path("data/reports").rglob("menu.txt")).read_text() == "Ada and Bo"
    with pytest.raises(EtlError, match="cannot be given"):
        actions.run("bun", {"a b": "c"})


def test_a_run_outlives_the_process_that_started_it_and_cancelling_ends_all_its_processes():
    Path("bun.hold").touch()
    with Path("config/etl.toml").open("a") as settings:
        settings.write("workers = 2\n")
    twice = (
        "from etl.operate import actions, processes\n"
        "assert processes.start(actions.run('bun')) is processes.start(actions.run('bun'))"
    )
    with start("python", "-c", twice) as starter:
        assert starter.wait() == 0
    oven = psutil.Process(wait_until(lambda: bakery.oven("bun")))
    family = [oven, *oven.parents()[:2]]
    processes.cancel(last_run("bun"))
    wait_until(lambda: all(map(bakery.has_ended, family)))
    [run] = runs.past_runs("bun")
    assert (run.status, run.tasks[0].status) == ("cancelled", "cancelled")
    with pytest.raises(EtlError, match="ended already"):
        processes.cancel(run)


def test_the_scheduler_neither_retries_a_cancelled_run_nor_counts_it_as_a_failure():
    def launch(name, pipeline):
        with start("etl", "run", name, "--unattended", "--force", "BunBake"):
            wait_until(lambda: bakery.oven(name))
            processes.cancel(last_run(name))
        return "It was killed by SIGKILL."

    succeeds("run", "bun")
    Path("bun.hold").touch()
    pipeline = configured()["bun"]
    schedule._State(began=0).save("bun")
    assert schedule.tick("bun", pipeline, launch)
    assert last_run("bun").status == "cancelled"
    assert (status_of("bun", pipeline).health, schedule.pending_retry("bun", pipeline)) == (
        "ok",
        None,
    )


@pytest.mark.parametrize(
    ("program", "host", "mode", "refusal"),
    [
        # Its id has gone to another process, which may even be reading the journal.
        ("etl", {}, None, "Nothing was cancelled"),
        pytest.param(
            *("etl", {}, "r", "Nothing was cancelled"),
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs a file's mode"),
        ),
        ("etl", {"host": "elsewhere"}, "a", "is on elsewhere"),
        ("notebook", {}, "a", "part of another program"),
    ],
)
def test_cancelling_signals_no_process_but_the_runs_own(program, host, mode, refusal):
    now, draft = datetime.now(UTC), Path("journal")
    request = Request([program], "bun:BunMenu", {}, True, {})
    journal.append(draft, **journal.header("bun", "BunMenu()", now) | host, request=asdict(request))
    with (
        draft.open() as holder,
        Path(draft if mode else os.devnull).open(mode or "r") as held,
        subprocess.Popen(["sleep", "60"], stdout=held) as bystander,
    ):
        try:
            fcntl.flock(holder, fcntl.LOCK_EX)
            journal.folder("bun").mkdir(parents=True)
            draft.rename(journal.folder("bun") / journal.journal_name(now, bystander.pid))
            with pytest.raises(EtlError, match=refusal):
                processes.cancel(last_run("bun"))
            assert psutil.Process(bystander.pid).status() in ("sleeping", "running", "disk-sleep")
            assert last_run("bun").status == "running"
        finally:
            bystander.kill()
