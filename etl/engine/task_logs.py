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

# The one in use, after the journal of the run that it serves.
_channels: list[tuple[str, Channel]] = []


def folder(journal: Path) -> Path:
    """Holds the logs of a run's tasks. A task that said nothing has none."""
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
    """What this block prints and logs goes to the task's log, as well as where it would go."""
    if not (journal := run.current().journal):
        yield
        return
    capture = streams.Capture(LogFile(path(Path(journal), label(task))), _channel(journal))
    secrets = masking.current_masker().secrets
    try:
        with streams.capturing(capture), records.watching(capture.keep):
            yield
    finally:
        if masking.current_masker().secrets != secrets:
            with observation.untracked():
                capture.log.mask_again()


def capture_next_run(task: luigi.Task) -> None:
    """For a plain Luigi task. Luigi has no event for a `run()` that yields or is interrupted."""
    own = vars(task).get("run")

    def captured_run() -> Generator[Any, Any, None]:
        del vars(task)["run"]
        vars(task).update({"run": own} if own else {})
        with capturing(task):
            if isinstance(steps := task.run(), Generator):
                yield from steps

    if callable(task.run) and run.current().journal:
        vars(task)["run"] = captured_run


def record(event: events.Event) -> None:
    """End a failed task's log with its traceback."""
    if isinstance(event, events.TaskFailed) and (journal := run.current().journal):
        append(Path(journal), label(event.task), error_text.trace(event.error))


def _channel(journal: str) -> Channel | None:
    """None if there can be no relay. The log then has only what Python itself writes."""
    if _channels and (_channels[0][0], _channels[0][1].pid) != (journal, os.getpid()):
        _close_channel()
    # In a process that began without them, these descriptors belong to other files.
    if not _channels and sys.__stdout__ and sys.__stderr__ and sys.executable:
        with contextlib.suppress(OSError, NotImplementedError):
            _channels.append((journal, Channel()))
            # The last to be registered is called first, and the relay ends only after this.
            atexit.unregister(_close_channel)
            atexit.register(_close_channel)
    return _channels[0][1] if _channels else None


def _close_channel() -> None:
    if _channels:
        _channels.pop()[1].close()


def _before_fork() -> None:
    """Luigi forks a worker for each task, and each would otherwise start a relay of its own."""
    if (latest := run.latest()) and latest.is_scheduling and latest.journal:
        with contextlib.suppress(OSError, NotImplementedError):
            start_relay()


os.register_at_fork(before=_before_fork)
masking.on_new_secret.append(streams.share_secrets)
