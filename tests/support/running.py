"""Ways to run tasks: in this process, or through the real commands."""

import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import luigi
import pytest

import etl
from etl.core import events
from etl.engine import journal
from tests.support import fork_server

BIN = Path(sys.executable).parent
REPOSITORY = Path(__file__).parents[2]


@dataclass
class Result:
    ok: bool = True
    # The tasks whose build() ran, in order.
    tasks: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    @property
    def built(self):
        return sorted(task.task_family for task in self.tasks)

    @property
    def error(self):
        return "\n".join(map(str, self.errors))


def attempt(*tasks, **options):
    """One run through `luigi.build`, in this process."""
    result = Result()

    def listen(event):
        if isinstance(event, events.TaskFinished) and isinstance(event.task, etl.Task):
            result.tasks += [event.task] if event.status != "skipped" else []

    def failed(task, error):
        result.errors.append(error)

    def refused(task):
        try:
            task.complete()
        except Exception as error:
            result.errors += [] if error in result.errors else [error]

    handlers = {
        luigi.Event.DEPENDENCY_MISSING: refused,
        luigi.Event.BROKEN_TASK: failed,
        luigi.Event.FAILURE: failed,
    }
    for event, handler in handlers.items():
        luigi.Task.event_handler(event)(handler)
    try:
        with events.listening(listen):
            summary = luigi.build(
                tasks, local_scheduler=True, detailed_summary=True, log_level="CRITICAL", **options
            )
    finally:
        for event, handler in handlers.items():
            luigi.Task.remove_event_handler(event, handler)
        # A thread ends the journal just after the run, and a test may compare the data folder.
        journal.wait_until_closed()
    result.ok = summary.status is luigi.LuigiStatusCode.SUCCESS
    return result


def build(*tasks, **options):
    """A run that must succeed."""
    result = attempt(*tasks, **options)
    if result.errors:
        raise result.errors[0]
    assert result.ok
    return result


def environment(additions=None):
    return {**os.environ, **{name: str(value) for name, value in (additions or {}).items()}}


def start(program, *arguments, env=None, **options):
    """Start `luigi`, `etl` or `python`, with both outputs in one pipe."""
    return subprocess.Popen(
        [BIN / program, *map(str, arguments)],
        env=environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def command(program, *arguments, code=0, fresh=False, env=None, **options):
    """Run a command to its end and return what it printed. `code=None` means any failure.

    `etl` and `luigi` start with their libraries imported already, unless they are to be `fresh`.
    """
    path, env = BIN / program, environment(env)
    if not fresh and options.keys() <= {"cwd"} and fork_server.can_fork(path, env):
        with fork_server.Command([path, *arguments], env, **options) as process:
            process.ends()
        output = process.output
    else:
        with start(program, *arguments, env=env, **options) as process:
            output = process.communicate()[0]
    assert process.returncode != 0 if code is None else process.returncode == code, output
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(name, package, *folders):
    """The path of a server's program. Without it a test is skipped, but in CI it fails."""
    places = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, folders)])
    if found := shutil.which(name, path=places):
        return found
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{name} is missing: install the package {package}")
