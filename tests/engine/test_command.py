"""The real `luigi` command, on a user's own module."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest

from etl.operate.runs import past_runs
from tests.support.running import BIN, command, start, wait_until

MODULE = """
import multiprocessing, os, time
from datetime import timedelta
from pathlib import Path
import luigi, etl

if "START_METHOD" in os.environ:
    multiprocessing.set_start_method(os.environ["START_METHOD"], force=True)

class Part(etl.Fetch):
    number = luigi.IntParameter()
    def output(self): return self.raw("part.txt")
    def max_age(self): return timedelta(0)
    def request(self): return self.number
    def fetch(self): self.output().write_text(str(self.number))

class Total(etl.Task):
    def expand(self): return [Part(number) for number in range(4)]
    def output(self): return self.report("total.txt")
    def build(self):
        self.output().write_text(str(sum(int(p.output().read_text()) for p in self.expand())))

class Slow(etl.Task):
    name = luigi.Parameter("a")
    def output(self): return self.staged("slow.txt")
    def build(self):
        self.output().write_text("half")
        (self.scratch / "spill").touch()
        with open("builds", "a") as builds: builds.write("x")
        while Path("hold").exists():
            self.progress(1, 4, "holding")
            time.sleep(0.02)
        self.output().write_text("whole")

class Refuses(Slow):
    def build(self): raise etl.EtlError("The source said no.")

class Buggy(Slow):
    def build(self): return 1 / 0

class FullDisk(Slow):
    def build(self): Path("/dev/full").write_text("x")

class BadWiring(Slow):
    def requires(self): raise etl.EtlError("Set a source first.")

class Absent(luigi.ExternalTask):
    def output(self): return luigi.LocalTarget("absent")

class NeedsAbsent(Slow):
    def requires(self): return Absent()

class WritesNothing(luigi.Task):
    def output(self): return luigi.LocalTarget("nothing")
    def run(self): pass
"""
LUIGI = ("luigi", "--module", "mine")


@pytest.fixture(autouse=True)
def _module(monkeypatch):
    Path("mine.py").write_text(MODULE)
    monkeypatch.setenv("PYTHONPATH", ".")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Refuses", "The source said no."),
        ("Refuses --workers 2", "The source said no."),
        ("FullDisk", "No space left on device"),
        ("BadWiring", "Set a source first."),
        ("NeedsAbsent", "does not exist"),
        ("WritesNothing", "complete() is still returning false"),
        ("Part --number x", "An option has a bad value"),
        ("Part", "requires the 'number' parameter"),
        ("Totl", "No task Totl"),
    ],
)
def test_any_failure_exits_non_zero_with_a_message_and_no_traceback(arguments, message):
    output = command(*LUIGI, *arguments.split(), code=None)
    assert output.count(message) == 1
    assert "Traceback" not in output


def test_a_bug_keeps_its_traceback():
    assert "return 1 / 0" in command(*LUIGI, "Buggy", code=30)


def test_the_users_own_luigi_settings_win():
    Path("luigi.cfg").write_text("[retcode]\ntask_failed = 7\n[core]\nlog_level = INFO\n")
    assert "Luigi Execution Summary" in command(*LUIGI, "Refuses", code=7)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_four_workers(method):
    output = command(*LUIGI, "Total", "--workers", 4, env={"START_METHOD": method})
    assert Path("data/reports/mine/total.txt").read_text() == "6"
    assert [line.split()[0] for line in output.splitlines()[:5]] == ["built"] * 5
    assert len(output.splitlines()) == 6
    [run] = past_runs()
    assert (run.status, run.count("built")) == ("succeeded", 5)


def holding(*arguments, **options):
    Path("hold").touch()
    process = start(*LUIGI, "Slow", *arguments, **options)
    wait_until(Path("builds").exists)
    return process


def test_a_second_run_waits_and_then_finds_the_task_complete():
    with holding() as first, start(*LUIGI, "Slow") as second:
        assert "waiting" in second.stdout.readline()
        assert [run.status for run in past_runs()] == ["running", "running"]
        Path("hold").unlink()
        assert (first.wait(), second.wait()) == (0, 0)
    assert Path("builds").read_text() == "x"


def test_what_a_killed_run_left_is_cleared_by_any_next_run():
    with holding() as process:
        process.kill()
    assert list(Path("data").rglob("*.tmp*")) and list(Path("data").rglob("spill"))
    [run] = past_runs()
    assert (run.status, run.tasks[0].status) == ("killed", "killed")

    command(*LUIGI, "Total")
    assert not list(Path("data").rglob("*.tmp*")) + list(Path("data").rglob("spill"))
    assert not Path("data/staged/mine/a/slow.txt").exists()


def test_ctrl_c():
    with holding(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert process.returncode != 0
    assert output == "Interrupted. Finished tasks are kept: run again to go on.\n"
    assert not list(Path("data").rglob("*.tmp*"))
    assert next(past_runs()).status == "stopped"


def test_ctrl_c_during_a_destructor():
    Path("untimely.py").write_text(
        """
import signal, time
import etl

signal.signal(signal.SIGINT, signal.default_int_handler)

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Slow(etl.Task):
    def output(self):
        return self.staged("slow.txt")

    def build(self):
        Garbage()
        time.sleep(20)
        self.output().write_text("finished")
"""
    )
    with start("etl", "run", "untimely:Slow") as process:
        output = process.communicate()[0]
    assert process.returncode != 0
    assert output == "Interrupted. Finished tasks are kept: run again to go on.\n"


def test_a_terminal_gets_a_progress_bar():
    Path("hold").touch()
    screen, terminal = pty.openpty()
    seen = b""
    with subprocess.Popen([BIN / LUIGI[0], *LUIGI[1:], "Slow"], stderr=terminal):
        # A terminal may hand over one write in several pieces.
        while b"holding" not in seen and select.select([screen], [], [], 60)[0]:
            seen += os.read(screen, 4096)
        Path("hold").unlink()
    os.close(screen), os.close(terminal)
    assert b"[#####               ]  25% Slow(name=a) holding" in seen
