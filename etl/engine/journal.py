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
from etl.engine import clock_checks, error_text
from etl.engine.definition import TaskDefinition, label, pipeline_of
from etl.engine.fetch import Fetch
from etl.engine.request import Request
from etl.engine.walk import Walk
from etl.storage import disk

FORMAT = 1
# Beside a pipeline's journals: when a fetch last brought something new.
NEW_DATA = "new-data"
# Hosts disagree a little on the time. A time further ahead than this came from a wrong clock.
_CLOCK_SLACK = timedelta(minutes=1)

_closers: list[threading.Thread] = []


def folder(pipeline: str) -> Path:
    return own_dir() / "history" / disk.safe_name(pipeline)


def name_of(package: str, family: str) -> str:
    """The `[pipelines.NAME]` that runs this task with no options; else the task's own package."""
    for name, entry in section_values("pipelines").items():
        module, _, task = str(entry.get("task") if isinstance(entry, dict) else "").partition(":")
        if (pipeline_of(module), task) == (package, family) and not entry.get("options"):
            return name
    return package


def latest_credible_time() -> datetime:
    return datetime.now(UTC) + _CLOCK_SLACK


def new_data_time(pipeline_folder: Path) -> datetime | None:
    """When a fetch last brought something new, as the clock had it then."""
    try:
        return datetime.fromisoformat((pipeline_folder / NEW_DATA).read_text())
    except (FileNotFoundError, ValueError):
        return None


def option_texts(options: Mapping[str, object]) -> dict[str, str]:
    """The options of a `[pipelines.NAME]` table, as they would be typed."""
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
    """Wait until the journals of this process's finished runs have their last line."""
    while _closers:
        _closers.pop().join(seconds)


def lines(path: Path) -> list[dict[str, Any]]:
    """The entries of a journal of this process, once its run is over."""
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
        if is_end and (warnings := _failed_warnings(event.task)):
            append(this_run.journal, warnings=warnings)


def _note_fetch(pipeline_folder: Path, *, is_new: bool) -> None:
    noted = new_data_time(pipeline_folder)
    if is_new or (noted and noted > latest_credible_time()):
        (pipeline_folder / NEW_DATA).write_text(datetime.now(UTC).isoformat())


def _root_label(this_run: run.Run, path: str) -> str | None:
    """From the journal, which is all that a spawned worker has of it."""

    def read() -> str | None:
        with Path(path).open("rb") as file:
            return next(entries(file.readline()), {}).get("root")

    return this_run.once("root label", read)


def _failed_warnings(root: luigi.Task) -> list[dict[str, Any]]:
    """The `.warn()` checks that the outputs under `root` fail, whichever run built them."""
    if not isinstance(root, TaskDefinition | luigi.WrapperTask):
        return []
    walk = Walk.of_run()
    return failed_warnings(clock_checks.broken(walk.evaluate(root))) + [
        {"task": label(task), **check}
        for task in walk.graph(root)
        for receipt in filter(None, walk.evaluate(task).receipts[:1])
        for check in failed_warnings(receipt.facts.get("checks"))
    ]


def failed_warnings(checks: object) -> list[dict[str, Any]]:
    """Given a task's fact `checks`, which a task of a user's may fill with anything."""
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
    """Start the journal at the first sight of one of our tasks."""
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
        holder = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        fcntl.flock(holder, fcntl.LOCK_EX)
        closer = threading.Thread(target=_close, args=[this_run.heartbeat, holder])
        _closers[:] = [*filter(threading.Thread.is_alive, _closers), closer]
        closer.start()
        is_as_set = _is_as_set(root, pipeline)
        append(
            path,
            **header(pipeline, label(root), this_run.started),
            offline=this_run.options.offline,
            other_options=is_as_set is False,
            request=asdict(Request.of(this_run, root, is_as_set=bool(is_as_set))),
        )


def _is_as_set(root: luigi.Task, pipeline: str) -> bool | None:
    """Whether the task has the parameters that the pipeline's settings would give it."""
    try:
        options = section_values("pipelines").get(pipeline, {}).get("options", {})
        texts = option_texts(json.loads(options) if isinstance(options, str) else options)
        return bool(type(root).from_str_params(texts).param_kwargs == root.param_kwargs)
    # The settings alone do not make a task, so its options have to be given each time.
    except Exception:
        return None


def _close(heartbeat: threading.Thread, holder: int) -> None:
    heartbeat.join()
    # Not by its path: `luigi.build()` has returned, and its caller may be removing the folder.
    with contextlib.suppress(OSError):
        os.write(holder, _line(ended=datetime.now(UTC).isoformat()))
    os.close(holder)
