"""What a task prints and logs is kept with its run."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import etl
from etl.engine import task_logs
from etl.engine.capture import log_file
from etl.engine.capture.log_file import Lines, LogFile
from etl.operate import runs
from tests.support.forking import forked, succeeds
from tests.support.running import BIN, REPOSITORY, attempt, build, command, start, wait_until

TASKS = """
import ctypes, logging, multiprocessing, signal, subprocess, sys, time

if "START_METHOD" in os.environ:
    multiprocessing.set_start_method(os.environ["START_METHOD"], force=True)
libc, log = ctypes.PyDLL(None), logging.getLogger("shop")

def chatter(name):
    print(name, "prints")
    subprocess.run(["sh", "-c", f"echo {name} has a child > /dev/stderr"])
    log.debug("too fine")
    log.info("%s logs", name)
    log.warning("%s warns", name)
    etl.log.warning("%s tells", name)
    libc.printf(b"%s is native\\n", name.encode())

class Quiet(etl.Task):
    def output(self): return self.staged(f"{self.task_family}.txt")
    def build(self):
        self.work()
        self.output().write_text("done")
    def work(self): pass

class Talks(Quiet):
    name = luigi.Parameter()
    def work(self): chatter(self.name)

class Plain(luigi.Task):
    def output(self): return luigi.LocalTarget("plain")
    def run(self):
        yield Quiet()
        chatter("plain")
        Path("plain").touch()

class All(Quiet):
    def requires(self): return [Talks("a"), Talks("b"), Plain()]

def customer_of(row):
    return row["customer"]

class Buggy(Quiet):
    def work(self):
        print("reading row 7")
        customer_of({})
"""
SAID = """\
{0} prints
{0} has a child
INFO shop: {0} logs
WARNING shop: {0} warns
WARNING luigi-interface.etl: {0} tells
{0} is native
"""
LUIGI = ("luigi", "--module", "shop")


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def logs():
    """Those of the last run, by task."""
    run = next(runs.past_runs())
    return {task.task: runs.log_of(run, task.task) for task in runs.tasks_with_logs(run)}


@pytest.mark.parametrize(
    ("words", "method"),
    [
        ((*LUIGI, "All"), "fork"),
        (("etl", "run", "shop:All", "--workers", 3), "fork"),
        pytest.param((*LUIGI, "All", "--workers", 3), "spawn", marks=pytest.mark.soak),
    ],
)
def test_each_task_keeps_its_own_output_in_order_and_the_terminal_gets_it_too(shop, words, method):
    shop(TASKS)
    output = command(*words, env={"START_METHOD": method})
    tasks = {"Talks(name=a)": "a", "Talks(name=b)": "b", "Plain()": "plain"}
    assert logs() == {task: SAID.format(name) for task, name in tasks.items()}
    for name in tasks.values():
        for said in ("prints", "has a child", "warns", "tells", "is native"):
            assert output.count(f"{name} {said}\n") == 1
    assert " logs" not in output


def test_luigi_build_leaves_the_streams_and_the_logging_as_they_were(shop, capfd, caplog):
    def state():
        files = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
        return sys.stdout, sys.stderr, files, logging.root.level, logging.getLogRecordFactory()

    before = state()
    build(shop(TASKS).All())
    assert state() == before
    assert "a prints\na has a child\nINFO shop: a logs\n" in logs()["Talks(name=a)"]
    output = capfd.readouterr()
    assert "a prints" in output.out and "a has a child" in output.err
    assert "a warns" in caplog.text and "a logs" not in caplog.text


def test_a_task_that_sets_up_logging_gets_what_it_asked_for_and_no_line_twice(shop):
    work = """
    class Own(Quiet):
        def work(self):
            logging.basicConfig(level=logging.INFO, format="mine: %(message)s")
            log.info("one")
    class Next(Quiet):
        def requires(self): return Own()
        def work(self): log.info("two")
    """
    shop(TASKS, work)
    output = command(*LUIGI, "Next")
    assert logs() == {"Own()": "mine: one\n", "Next()": "mine: two\n"}
    assert output.count("mine: one") == output.count("mine: two") == 1


def test_a_summary_leads_with_the_type_and_the_users_line_and_the_log_has_the_traceback(shop):
    shop(TASKS)
    line = Path("shop.py").read_text().splitlines().index('    return row["customer"]') + 1
    summary = [
        "KeyError: 'customer'",
        f'shop.py, line {line}, in customer_of: return row["customer"]',
    ]
    code, output = forked("run", "shop:Buggy")
    assert code == 1 and [each.strip() for each in output.splitlines()[-2:]] == summary
    assert next(runs.past_runs()).error.splitlines() == summary
    assert "Traceback" not in succeeds("history", "shop")
    printed = succeeds("history", "shop", "--logs").partition("--- Buggy(), failed ---\n")[2]
    assert printed.startswith('reading row 7\nTraceback (most recent call last):\n  File "')
    assert "/engine/" not in printed and printed.endswith("KeyError: 'customer'\n")
    [run] = json.loads(succeeds("history", "shop", "--logs", "--json"))
    assert run["tasks"][0]["log"] == printed


@pytest.mark.parametrize(
    ("code", "summary"),
    [
        ("raise etl.EtlError('Set a source.')", ["Set a source."]),
        ("assert False", ["AssertionError", "assert False"]),
        ("open('absent')", ["FileNotFoundError: No such file or directory: absent", "('absent')"]),
        ("json.loads('{')", ["JSONDecodeError: Expecting", "in work: json.loads('{')"]),
        ("raise ValueError('a' + chr(10) + 'b')", ["ValueError: a", "in work: raise", "b"]),
    ],
)
def test_summaries(shop, code, summary):
    assert not attempt(shop(TASKS, f"class Bad(Quiet):\n def work(self):\n  {code}\n").Bad()).ok
    lines = next(runs.past_runs()).error.splitlines()
    assert len(lines) == len(summary) and all(map(str.__contains__, lines, summary))
    assert code in logs()["Bad()"]


def test_a_module_that_cannot_be_imported_has_its_traceback_kept():
    Path("shop.py").write_text("RATES = {}\nRATES['EUR']\n")
    assert forked("run", "mine", env={"ETL_PIPELINES__MINE__TASK": "shop:Any"})[0] == 1
    assert next(runs.past_runs()).error.startswith("KeyError: 'EUR'\nshop.py, line 2, in <module>")
    assert logs()["mine"].startswith("Traceback")


def test_a_syntax_error_is_shown_by_its_file_and_line_alone():
    Path("shop.py").write_text("RATES = {}\ndef (token='Abc123xyz'):\n")
    mine = {"ETL_PIPELINES__MINE__TASK": "shop:Any"}
    assert forked("run", "mine", env=mine)[0] == 1
    summary = "SyntaxError: invalid syntax\nshop.py, line 2: def (token='***'):"
    assert next(runs.past_runs()).error == summary
    code, planned = forked("plan", "mine", env=mine)
    assert code == 1
    for trace in (logs()["mine"], planned):
        assert trace.count('File "') == 1 and 'shop.py", line 2' in trace and "Abc" not in trace


def test_a_fault_that_etl_explains_is_logged_without_its_frames(shop):
    work = """
    class Absent(etl.Download):
        def address(self): return "absent.csv"
        def output(self): return self.raw("absent.csv")
    """
    assert not attempt(shop(TASKS, work).Absent()).ok
    assert "absent.csv is neither" in logs()["Absent()"] and 'File "' not in logs()["Absent()"]


def test_no_secret_reaches_the_disk(shop, monkeypatch):
    work = """
    class ShopSettings(etl.PipelineSettings):
        section = "shop"
        login: SecretStr

    class Leaks(Quiet):
        note = luigi.Parameter(significant=False)
        password = luigi.Parameter(significant=False)
        def work(self):
            print(os.environ["ETL_SHOP__LOGIN"], "was not yet known to be a secret")
            login = ShopSettings.load().login.get_secret_value()
            subprocess.run(["sh", "-c", f"printf {login[:9]}; sleep 0.1; echo {login[9:]}"])
            print(login[:9], end="", flush=True)
            print(login[9:])
            print(os.environ["SIGNING_SECRET"])
            print(os.environ["PAYMENTS_KEY"], os.environ["SORT_KEY"])
            print("\\x1b[1mtoken=\\x1b[0m" + "Hush" + "4x")
            log.info("at postgresql://me:%s@db/shop", "Hush" + "5x")
            raise ValueError(login)
    """
    monkeypatch.setenv("ETL_SHOP__LOGIN", "Hush1-and-its-tail")
    monkeypatch.setenv("PAYMENTS_KEY", "sk_Hush8_0123456789")
    monkeypatch.setenv("SORT_KEY", "updated_at")
    monkeypatch.setenv("SIGNING_SECRET", "Hush2-first-line\nHush3-second-line")
    shop(TASKS, work)
    options = "--password", "Hush6", "--note=sftp://me:Hush7@host/"
    command("etl", "run", "shop:Leaks", *options, code=1)
    assert logs()["Leaks()"].startswith(
        "*** was not yet known to be a secret\n***\n***\n***\n***\n*** updated_at\ntoken=***\n"
        "INFO shop: at postgresql://me:***@db/shop\nTraceback"
    )
    for path in filter(Path.is_file, Path("data").rglob("*")):
        assert b"Hush" not in path.read_bytes(), path


def test_the_last_words_of_a_crash_are_kept(shop):
    work = """
    class Crashes(Quiet):
        def work(self):
            print("working", end="", flush=True)
            # More than a pipe holds, while no other thread can run.
            words = b"filler\\n" * 20_000 + b"last words"
            libc.write(2, words, len(words))
            libc.kill(0, signal.SIGKILL)
    """
    shop(TASKS, work)
    output = command(*LUIGI, "Crashes", code=-signal.SIGKILL, start_new_session=True)
    assert output.endswith("filler\nlast words")
    assert logs() == {"Crashes()": "working\n" + "filler\n" * 20_000 + "last words\n"}
    assert next(runs.past_runs()).status == "killed"


def test_a_log_can_be_read_while_its_task_runs_and_shows_a_progress_bar_once(shop):
    work = """
    class Slow(Quiet):
        def work(self):
            for percent in range(51):
                print(f"\\r{percent}%", end="", flush=True)
            time.sleep(60)
    """
    shop(TASKS, work)
    with start(*LUIGI, "Slow") as process:
        try:
            wait_until(lambda: any(runs.past_runs()) and logs() == {"Slow()": "50%\n"})
        finally:
            process.kill()


def test_neither_a_reader_that_left_nor_a_handler_that_prints_stops_a_task(shop):
    work = """
    class Busy(Quiet):
        def work(self):
            signal.signal(signal.SIGALRM, lambda *_: print("tick", file=sys.stderr))
            signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
            for number in range(1000):
                print("line", number)
            signal.setitimer(signal.ITIMER_REAL, 0)
            log.warning("done")
    """
    shop(TASKS, work)
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([BIN / "luigi", *LUIGI[1:], "Busy"], stdout=writer, stderr=writer, timeout=60)
    os.close(writer)
    assert next(runs.past_runs()).status == "succeeded"
    assert logs()["Busy()"].count("line") == 1000


def test_a_task_may_change_the_encoding_of_output_that_goes_to_a_file(shop):
    work = """
    class Recodes(Quiet):
        def work(self):
            import io
            sys.stdout.reconfigure(encoding="ascii", errors="replace")
            print("caf\\xe9")
            sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
            print("th\\xe9")
    """
    shop(TASKS, work)
    with Path("cron.log").open("w") as file:
        subprocess.run([BIN / "luigi", *LUIGI[1:], "Recodes"], stdout=file, timeout=60)
    assert logs() == {"Recodes()": "café\nthé\n"}
    assert Path("cron.log").read_text() == "caf?\nthé\n"


def test_a_long_log_keeps_its_start_and_its_end(shop):
    work = """
    class Floods(Quiet):
        def work(self):
            print("first", "x" * 100_000)
            subprocess.run(["seq", "250000"])
            raise KeyError("last")
    """
    assert not attempt(shop(TASKS, work).Floods()).ok
    [path] = Path("data/history").rglob("*.log")
    assert path.stat().st_size <= log_file.MOST_BYTES
    start, end = logs()["Floods()"].split(log_file.LEFT_OUT.decode())
    assert (
        start.startswith("first xxx") and "x [The rest of this line is left out.]\n1\n2\n" in start
    )
    assert "\n249999\n250000\nTraceback" in end and end.endswith("KeyError: 'last'\n")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.text("ab\r\né", max_size=5), st.booleans()), max_size=8))
def test_a_log_is_the_same_however_its_text_was_split_and_flushed(tmp_path_factory, pieces):
    folder = tmp_path_factory.mktemp("logs")
    split, whole = Lines(LogFile(folder / "split")), Lines(LogFile(folder / "whole"))
    for text, is_flushed in [*pieces, ("\n", False)]:
        split.write(text)
        if is_flushed:
            split.flush()
    whole.write("".join(text for text, _ in pieces) + "\n")
    assert (folder / "split").read_bytes() == (folder / "whole").read_bytes()


def test_the_manuals_example():
    page = (REPOSITORY / "docs/failures.md").read_text()
    code, summary, log = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    Path("shop.py").write_text(code)
    assert forked("run", "shop:Customers")[0] == 1
    assert summary in forked("status")[1]
    assert log in succeeds("history", "shop", "--logs")


def test_a_log_of_a_later_format_is_refused(shop):
    attempt(shop(TASKS).Buggy())
    path = task_logs.path(next(runs.past_runs()).journal, "Buggy()")
    path.write_text(path.read_text().replace("format 1", "format 2"))
    with pytest.raises(etl.EtlError, match="Upgrade etl"):
        logs()


def test_old_logs_are_pruned_but_not_those_of_the_last_failure(shop, monkeypatch):
    tasks = shop(TASKS)
    for _ in range(3):
        attempt(tasks.Buggy())
    assert "Nothing is old enough" in succeeds("prune")
    assert "task logs (2 files)" in succeeds("prune", "--yes", env={"ETL_PRUNE__LOGS_DAYS": 0})
    assert len(list(Path("data/history/shop/logs").iterdir())) == 1
    assert [bool(runs.tasks_with_logs(run)) for run in runs.past_runs()] == [True, False, False]


def test_the_history_says_why_each_task_ran(shop):
    work = """
    class Rate(Quiet):
        def build(self): self.output().write_text(Path("rate").read_text().strip())
    class Total(Quiet):
        def requires(self): return Rate()
    """
    tasks, reasons = shop(TASKS, work), []
    for rate in ("1", "2", "2 "):
        Path("rate").write_text(rate)
        build(tasks.Total())
        reasons.append([task.reason for task in next(runs.past_runs()).tasks])
    assert reasons == [
        ["missing", "missing"],
        ["file rate changed", "input Rate() changed"],
        ["file rate changed", ""],
    ]
