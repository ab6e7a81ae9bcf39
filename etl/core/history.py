"""Keeps a journal of each run, however it was started: a file of JSON lines per run.

The scheduling process holds a lock on the file, so one with no last line and no lock was killed.
"""

import contextlib
import fcntl
import json
import os
import socket
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import luigi

from etl.core import disk, run
from etl.core.build import FINISHED, Outcome
from etl.core.errors import hide_passwords
from etl.core.fetch import Fetch
from etl.core.settings import data_dir, section_values
from etl.core.task import REFUSED, SCHEDULED, Task, pipeline_of
from etl.core.walk import label

FORMAT = 1
# Beside a pipeline's journals: when a fetch last brought something new.
NEW_DATA = "new-data"

_closers: list[threading.Thread] = []
_last_journal: list[Path] = []


def folder(pipeline: str) -> Path:
    return data_dir() / "history" / disk.safe_name(pipeline)


def name_of(package: str, family: str) -> str:
    """The `[pipelines.NAME]` that runs this task with no options; else the task's own package."""
    for name, entry in section_values("pipelines").items():
        module, _, task = str(entry.get("task") if isinstance(entry, dict) else "").partition(":")
        if (pipeline_of(module), task) == (package, family) and not entry.get("options"):
            return name
    return package


def journal_name(started: datetime, pid: int) -> str:
    return f"{started:%Y%m%dT%H%M%S.%fZ}-{pid}.jsonl"


def header(pipeline: str, task: str, started: datetime) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "pipeline": pipeline,
        "root": task,
        "started": started.isoformat(),
        "host": socket.gethostname(),
    }


def append(path: Path, **entry: Any) -> None:
    # One write in append mode, so that the lines of several workers never mix.
    with path.open("ab", buffering=0) as file:
        file.write(_line(**entry))


def _line(**entry: Any) -> bytes:
    return json.dumps(entry, default=str).encode() + b"\n"


def settle(seconds: float | None = None) -> None:
    """Wait until the journals of this process's finished runs have their last line."""
    while _closers:
        _closers.pop().join(seconds)


def finished_its_root() -> bool:
    """Whether this process's last run got its last task done, with no failure on the way."""
    settle()
    with contextlib.suppress(OSError, ValueError, IndexError):
        head, *lines = map(json.loads, _last_journal[0].read_bytes().splitlines())
        return {"done": head["root"]} in lines and not any("error" in line for line in lines)
    return False


def _open(task: luigi.Task, *details: object) -> None:
    """Start the journal at the first sight of one of our tasks."""
    this_run = run.current()
    if this_run.heartbeat is None:
        return
    root = this_run.once("root", lambda: task)
    ours = next((seen for seen in (task, *details) if isinstance(seen, Task)), None)
    if this_run.journal:
        return
    named = os.environ.get("_ETL_PIPELINE")
    if pipeline := named or (ours and name_of(ours.pipeline, root.task_family)):
        path = folder(pipeline) / journal_name(this_run.started, os.getpid())
        this_run.journal = str(path)
        _last_journal[:] = [path]
        this_run.hand_over()
        # A read-only data folder can still answer that there is nothing to do.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            holder = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            fcntl.flock(holder, fcntl.LOCK_EX)
            closer = threading.Thread(target=_close, args=[this_run.heartbeat, holder])
            _closers[:] = [*filter(threading.Thread.is_alive, _closers), closer]
            closer.start()
            append(path, **header(pipeline, label(root), this_run.started))


def _close(heartbeat: threading.Thread, holder: int) -> None:
    heartbeat.join()
    # Not by its path: `luigi.build()` has returned, and its caller may be removing the folder.
    with contextlib.suppress(OSError):
        os.write(holder, _line(ended=datetime.now(UTC).isoformat()))
    os.close(holder)


def _note(**entry: Any) -> None:
    if journal := run.current().journal:
        with contextlib.suppress(OSError):
            append(Path(journal), **entry)


def _present(task: luigi.Task) -> None:
    _open(task)
    _succeeded(task)


def _started(task: luigi.Task) -> None:
    _note(task=label(task), status="running", started=datetime.now(UTC).isoformat())


def _succeeded(task: luigi.Task) -> None:
    _note(done=label(task))


def _finished(task: Task, outcome: Outcome) -> None:
    facts = {k: v for k, v in outcome.facts.items() if k.startswith("rows") or k == "checks"}
    _note(task=task.label, status=outcome.status, seconds=round(outcome.seconds, 3), **facts)
    journal = run.current().journal
    if outcome.error:
        _failed(task, outcome.error)
    elif journal and isinstance(task, Fetch) and outcome.status == "built":
        with contextlib.suppress(OSError):
            Path(journal).with_name(NEW_DATA).write_text(datetime.now(UTC).isoformat())


def _plain_finished(task: luigi.Task, seconds: float) -> None:
    if not isinstance(task, Task):
        _note(task=label(task), status="built", seconds=round(seconds, 3))


def _failed(task: luigi.Task, error: object) -> None:
    _open(task)
    _note(task=label(task), status="failed", error=hide_passwords(str(error)) or repr(error))


def _missing(task: luigi.Task) -> None:
    if isinstance(task, luigi.ExternalTask):
        _failed(task, f"{label(task)} is an outside input that does not exist.")


def keep() -> None:
    handlers: dict[str, Any] = {
        luigi.Event.DEPENDENCY_DISCOVERED: _open,
        luigi.Event.DEPENDENCY_PRESENT: _present,
        luigi.Event.DEPENDENCY_MISSING: _missing,
        luigi.Event.START: _started,
        luigi.Event.PROCESSING_TIME: _plain_finished,
        luigi.Event.SUCCESS: _succeeded,
        luigi.Event.FAILURE: _failed,
        luigi.Event.PROCESS_FAILURE: _failed,
        luigi.Event.TIMEOUT: _failed,
        luigi.Event.BROKEN_TASK: _failed,
        SCHEDULED: _open,
        FINISHED: _finished,
        REFUSED: _failed,
    }
    for event, handler in handlers.items():
        luigi.Task.event_handler(event)(handler)
