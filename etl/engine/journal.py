"""Keeps a journal of each run, however it was started: a file of JSON lines per run.

The scheduling process holds a lock on the file, so one with no last line and no lock was killed.
"""

import contextlib
import fcntl
import json
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import luigi

from etl.core import events, run
from etl.core.environment import own_dir
from etl.core.settings import section_values
from etl.engine import deferred_failures, error_text
from etl.engine.definition import TaskDefinition, label, pipeline_of
from etl.engine.fetch import Fetch
from etl.engine.request import Request
from etl.engine.walk import Walk
from etl.storage import disk

FORMAT = 1
# The name of a file beside a pipeline's journals. It holds the time of the last new data.
NEW_DATA = "new-data"
# Hosts disagree a little on the time. A time further ahead than this came from a wrong clock.
_CLOCK_SLACK = timedelta(minutes=1)

# The threads that write each journal's last line once its run is over.
_closers: list[threading.Thread] = []


def folder(pipeline: str) -> Path:
    """Return the folder of a pipeline's journals."""
    return own_dir() / "history" / disk.safe_name(pipeline)


def name_of(package: str, family: str) -> str:
    """Return the name under which the history keeps a run of this task.

    That is the NAME of a `[pipelines.NAME]` that runs the task with no options, or else its
    package.
    """
    for name, entry in section_values("pipelines").items():
        module, _, task = str(entry.get("task") if isinstance(entry, dict) else "").partition(":")
        if (pipeline_of(module), task) == (package, family) and not entry.get("options"):
            return name
    return package


def latest_credible_time() -> datetime:
    return datetime.now(UTC) + _CLOCK_SLACK


def new_data_time(pipeline_folder: Path) -> datetime | None:
    """Return the time at which one of the pipeline's fetches last stored new data."""
    try:
        return datetime.fromisoformat((pipeline_folder / NEW_DATA).read_text())
    except (FileNotFoundError, ValueError):
        return None


def option_texts(options: Mapping[str, object]) -> dict[str, str]:
    """Return the options of a `[pipelines.NAME]` table as they would be typed."""
    return {
        name: json.dumps(value) if isinstance(value, list | dict) else str(value)
        for name, value in options.items()
    }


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


def append(path: Path | str, **entry: Any) -> None:
    # One write in append mode, so that the lines of several workers never mix.
    with open(path, "ab", buffering=0) as file:  # noqa: PTH123
        file.write(_line(**entry))


def _line(**entry: Any) -> bytes:
    return json.dumps(entry, default=str).encode() + b"\n"


def wait_until_closed(seconds: float | None = None) -> None:
    """Wait until each journal of this process has its last line. Call it only after a run.

    Luigi has no event for the end of a run, so a thread writes that line. It may do so just after
    `luigi.build()` has returned.
    """
    for closer in list(_closers):
        closer.join(seconds)


def lines(path: Path) -> list[dict[str, Any]]:
    """Return the entries of a run of this process that has ended."""
    wait_until_closed()
    try:
        return list(entries(path.read_bytes()))
    except OSError:
        return []


def entries(content: bytes) -> Iterator[dict[str, Any]]:
    for line in content.splitlines():
        # A full disk or a power cut can leave half a line.
        with contextlib.suppress(ValueError, TypeError):
            yield dict(json.loads(line))


def record(event: events.Event) -> None:
    """Write an event to the journal of the run under way."""
    this_run = run.current()
    if this_run.is_scheduling and not this_run.journal:
        _open(this_run, event.task)
    if not (this_run.journal and (entry := _entry(event))):
        return
    # A read-only data folder can still answer that there is nothing to do.
    with contextlib.suppress(OSError):
        append(this_run.journal, **entry)
        if isinstance(event, events.TaskFinished) and isinstance(event.task, Fetch):
            _note_fetch(Path(this_run.journal).parent, is_new=event.status == "built")
        is_end = "done" in entry and entry["done"] == _root_label(this_run, this_run.journal)
        if is_end and (warnings := _failed_warnings_under(event.task)):
            append(this_run.journal, warnings=warnings)


def _note_fetch(pipeline_folder: Path, *, is_new: bool) -> None:
    noted = new_data_time(pipeline_folder)
    if is_new or (noted and noted > latest_credible_time()):
        (pipeline_folder / NEW_DATA).write_text(datetime.now(UTC).isoformat())


def _root_label(this_run: run.Run, path: str) -> str | None:
    """Return the label of the task that was asked for. A spawned worker knows only the journal."""

    def read() -> str | None:
        with Path(path).open("rb") as file:
            return next(entries(file.readline()), {}).get("root")

    return this_run.once("root label", read)


def _failed_warnings_under(root: luigi.Task) -> list[dict[str, Any]]:
    """Return the failed `.warn()` checks of all outputs under `root`, whichever run built them."""
    if not isinstance(root, TaskDefinition | luigi.WrapperTask):
        return []
    walk = Walk.of_run()
    return failed_warnings(deferred_failures.failed_freshness_checks(walk.evaluate(root))) + [
        {"task": label(task), **check}
        for task in walk.graph(root)
        if (receipt := walk.evaluate(task).receipt)
        for check in failed_warnings(receipt.facts.get("checks"))
    ]


def failed_warnings(checks: object) -> list[dict[str, Any]]:
    """Return the failed `.warn()` checks in a task's fact `checks`.

    A user's task may record anything under that name, so other values are ignored.
    """
    results = [c for c in checks if isinstance(c, dict)] if isinstance(checks, list) else []
    return [c for c in results if c.get("action") == "warn" and not c.get("passed")]


def _entry(event: events.Event) -> dict[str, Any] | None:
    task = label(event.task)
    match event:
        case events.TaskStarted(_, reason):
            now = datetime.now(UTC).isoformat()
            return {"task": task, "status": "running", "started": now, "reason": reason}
        case events.TaskReasonChanged(_, reason):
            return {"task": task, "reason": reason}
        case events.TaskFinished(_, status, seconds, facts):
            shown = {k: v for k, v in facts.items() if k.startswith("rows") or k == "checks"}
            return {"task": task, "status": status, "seconds": round(seconds, 3), **shown}
        case events.TaskFailed(_, error, seconds):
            took = {} if seconds is None else {"seconds": round(seconds, 3)}
            return {"task": task, "status": "failed", "error": error_text.summary(error), **took}
        case events.TaskCompleted():
            return {"done": task}
    return None


def _open(this_run: run.Run, task: luigi.Task) -> None:
    """Start the run's journal, once a task says which pipeline the run belongs to."""
    root = this_run.once("root", lambda: task)
    pipeline = this_run.options.pipeline
    if not pipeline and isinstance(task, TaskDefinition):
        pipeline = name_of(task.pipeline, root.task_family)
    if not pipeline:
        return
    path = folder(pipeline) / journal_name(this_run.started, os.getpid())
    this_run.journal = str(path)
    this_run.hand_over()
    with contextlib.suppress(OSError):
        disk.make_folder(path.parent)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        closer = threading.Thread(target=_close, args=[this_run.heartbeat, descriptor])
        closer.start()
        _closers[:] = [*filter(threading.Thread.is_alive, _closers), closer]
        is_as_set = _has_configured_parameters(root, pipeline)
        append(
            path,
            **header(pipeline, label(root), this_run.started),
            offline=this_run.options.offline,
            other_options=is_as_set is False,
            request=asdict(Request.of(this_run, root, is_as_set=bool(is_as_set))),
        )


def _has_configured_parameters(root: luigi.Task, pipeline: str) -> bool | None:
    """Whether the task's parameters are those in the pipeline's settings. None if any is unset."""
    try:
        options = section_values("pipelines").get(pipeline, {}).get("options", {})
        texts = option_texts(json.loads(options) if isinstance(options, str) else options)
        return bool(type(root).from_str_params(texts).param_kwargs == root.param_kwargs)
    # The task cannot be made from the settings alone, so each run has to give its options.
    except Exception:
        return None


def _close(heartbeat: threading.Thread, descriptor: int) -> None:
    """Wait for the run to end, write the last line, and release the lock."""
    heartbeat.join()
    # Through the descriptor, because the caller of `luigi.build()` may be removing the folder by
    # now.
    with contextlib.suppress(OSError):
        os.write(descriptor, _line(ended=datetime.now(UTC).isoformat()))
    os.close(descriptor)
