"""These fail when Luigi changes one of the private names or habits that etl relies on."""

import logging
import re

import luigi
import pytest
from luigi.cmdline_parser import CmdlineParser

from etl.core import luigi_internals
from tests.support.running import REPOSITORY, attempt, build


def test_the_calls_that_luigi_makes_in_a_run_are_told_apart():
    seen, done = [], []

    class Watched(luigi.Task):
        def complete(self):
            seen.append(("complete", luigi_internals.is_checking_around_a_task()))
            return bool(done)

        def run(self):
            done.append(luigi_internals.heartbeat().is_alive())
            self.complete()

        def process_resources(self):
            seen.append(("resources", luigi_internals.is_collecting_a_result()))
            return {}

    class Wrapped(luigi.WrapperTask):
        def requires(self):
            return Watched()

    class Outermost(luigi.WrapperTask):
        def requires(self):
            return Wrapped()

    build(Outermost())
    assert (done, luigi_internals.heartbeat()) == ([True], None)
    scheduling = [("complete", False)] * 3 + [("resources", False)]
    running = [("complete", False), ("resources", True)]
    assert seen == [*scheduling, *running, ("complete", True), ("complete", True)]


def test_luigis_own_errors_are_told_from_a_tasks(caplog, monkeypatch):
    class Idle(luigi.Task):
        def complete(self):
            return False

    class AfterIdle(Idle):
        def requires(self):
            return Idle()

    class Raising(Idle):
        def run(self):
            raise RuntimeError

    monkeypatch.setattr(logging.getLogger("luigi-interface"), "propagate", True)
    attempt(Idle())
    with caplog.at_level(logging.ERROR, "luigi-interface"):
        errors = [attempt(task).errors[0] for task in (AfterIdle(), Raising())]
    assert list(map(luigi_internals.is_failed_check, errors)) == [True, False]
    assert caplog.records and all(map(luigi_internals.repeats_an_event, caplog.records))


def test_a_runs_luigid_is_found_from_its_heartbeat():
    remote = luigi.RemoteScheduler("http://127.0.0.1:1")
    for scheduler, expected in [(remote, (remote, "me")), (luigi.scheduler.Scheduler(), None)]:
        heartbeat = luigi.worker.KeepAliveThread(scheduler, "me", 1, None)
        assert luigi_internals.luigid_of(heartbeat) == expected


def test_a_bad_option_is_told_from_other_errors():
    class TakesANumber(luigi.Task):
        number = luigi.IntParameter()

    with (
        pytest.raises(ValueError) as raised,
        CmdlineParser.global_instance(["TakesANumber", "--number", "x"]) as parser,
    ):
        parser.get_task_obj()
    assert luigi_internals.is_bad_option(raised.value)
    assert not luigi_internals.is_bad_option(ValueError())


def test_no_other_module_reaches_into_luigi():
    private = re.compile(r"from luigi\.(worker|cmdline_parser)|import luigi\.worker|luigi[\w.]*\._")
    users = [
        path.name for path in REPOSITORY.glob("etl/**/*.py") if private.search(path.read_text())
    ]
    assert users == ["luigi_internals.py"]


def test_luigi_sets_no_other_attribute_on_a_class():
    class Bare(luigi.Task):
        pass

    Bare()
    assert {name for name in vars(Bare) if not name.startswith(("__", "_abc_"))} <= set(
        luigi_internals.CLASS_BOOKKEEPING
    )
