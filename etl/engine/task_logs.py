"""Keeps each task's output, log records and traceback with its run."""

import atexit
import contextlib
import os
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import luigi

from etl.core import events, masking, observation, run
from etl.core.digests import digest
from etl.engine import error_text
from etl.engine.capture import records, streams
from etl.engine.capture.channel import Channel, start_relay
from etl.engine.capture.log_file import Lines, LogFile
from etl.engine.definition import label

_channel: Channel | None = None
# The journal of the run that the channel was opened for.
_channel_journal = ""


def folder(journal: Path) -> Path:
    """Return the folder of a run's task logs. A task that wrote nothing has no log."""
    return journal.parent / "logs" / journal.stem


def file_name(task: str) -> str:
    family = re.sub(r"\W", "-", task.partition("(")[0], flags=re.ASCII)
    return f"{family[:64]}-{digest(task)[:12]}.log"


def path(journal: Path, task: str) -> Path:
    return folder(journal) / file_name(task)


def append(journal: Path, task: str, text: str) -> None:
    with observation.untracked():
        Lines(LogFile(path(journal, task))).write(f"{text}\n")


@contextlib.contextmanager
def capturing(task: luigi.Task) -> Iterator[None]:
    """Copy what a block prints and logs to the task's log."""
    if not (journal := run.current().journal):
        yield
        return
    capture = streams.Capture(LogFile(path(Path(journal), label(task))), _channel_for(journal))
    secrets = masking.current_masker().secrets
    try:
        with streams.capturing(capture), records.watching(capture.keep):
            yield
    finally:
        if masking.current_masker().secrets != secrets:
            with observation.untracked():
                capture.log.mask_again()


def capture_next_run(task: luigi.Task) -> None:
    """Wrap a plain Luigi task's next `run()` in `capturing()`.

    Luigi's events would not do, since none follows a `run()` that yields or is interrupted.
    """
    own = vars(task).get("run")

    def captured_run() -> Generator[Any, Any, None]:
        del vars(task)["run"]
        if own:
            vars(task)["run"] = own
        with capturing(task):
            if isinstance(steps := task.run(), Generator):
                yield from steps

    if callable(task.run) and run.current().journal:
        vars(task)["run"] = captured_run


def record(event: events.Event) -> None:
    """End a failed task's log with its traceback."""
    if isinstance(event, events.TaskFailed) and (journal := run.current().journal):
        append(Path(journal), label(event.task), error_text.trace(event.error))


def _channel_for(journal: str) -> Channel | None:
    """Return this process's channel to the relay, which is opened anew for each run.

    None if there can be no relay. The log then has only what Python itself writes.
    """
    global _channel, _channel_journal
    if _channel and (_channel_journal, _channel.pid) != (journal, os.getpid()):
        _close_channel()
    # If the process began without stdout or stderr, their descriptors belong to other files.
    if not _channel and sys.__stdout__ and sys.__stderr__ and sys.executable:
        with contextlib.suppress(OSError, NotImplementedError):
            _channel, _channel_journal = Channel(), journal
            # Exit handlers run in reverse order, and this has to run before the relay's own.
            atexit.unregister(_close_channel)
            atexit.register(_close_channel)
    return _channel


def _close_channel() -> None:
    global _channel
    channel, _channel = _channel, None
    if channel:
        channel.close()


def _before_fork() -> None:
    """Start the relay before Luigi forks a worker, so that all workers share one."""
    if (latest := run.latest()) and latest.is_scheduling and latest.journal:
        with contextlib.suppress(OSError, NotImplementedError):
            start_relay()


os.register_at_fork(before=_before_fork)
masking.on_new_secret.append(streams.share_secrets)
