"""Reads the run history."""

import fcntl
import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from etl.core.receipt import require_format
from etl.core.settings import data_dir
from etl.engine import journal

# "stopped" is a run that ended unfinished with no error: by Ctrl-C, or its tasks held elsewhere.
RunStatus = Literal["running", "succeeded", "failed", "stopped", "killed"]


@dataclass
class TaskRun:
    task: str
    # built, unchanged, skipped or failed; else what became of its run.
    status: str = "running"
    started: str | None = None
    seconds: float | None = None
    rows: dict[str, int] = field(default_factory=dict)
    checks: Any = None
    error: str | None = None


@dataclass
class PastRun:
    id: str
    pipeline: str
    task: str
    host: str
    status: RunStatus
    started: datetime
    ended: datetime | None
    tasks: list[TaskRun]

    @property
    def seconds(self) -> float | None:
        return (self.ended - self.started).total_seconds() if self.ended else None

    @property
    def error(self) -> str | None:
        return next((task.error for task in self.tasks if task.error), None)

    def count(self, status: str) -> int:
        return sum(task.status == status for task in self.tasks)

    def rows(self, kind: str) -> int:
        """Loads repeat the counts of their staged inputs, so only tasks that loaded are summed."""
        return sum(task.rows.get(kind, 0) for task in self.tasks if "loaded" in task.rows)


def journals(pipeline: str) -> list[Path]:
    """A pipeline's journal files, newest first."""
    journal.settle()
    return _newest_first(pipeline)


def _newest_first(pipeline: str) -> list[Path]:
    return sorted(journal.folder(pipeline).glob("*.jsonl"), key=lambda p: p.name, reverse=True)


def recorded_pipelines() -> list[str]:
    firsts = (_first(folder.glob("*.jsonl")) for folder in (data_dir() / "history").glob("*"))
    return sorted(run.pipeline for run in firsts if run)


def _first(paths: Iterator[Path]) -> PastRun | None:
    return next(filter(None, map(read, paths)), None)


def past_runs(*pipelines: str) -> Iterator[PastRun]:
    """Runs of these pipelines, or of all, newest first. Each is read only when asked for."""
    each = [journals(pipeline) for pipeline in pipelines or recorded_pipelines()]
    return filter(None, map(read, heapq.merge(*each, key=lambda p: p.name, reverse=True)))


def read(path: Path) -> PastRun | None:
    """None for a journal that has no first line yet, or has just been pruned."""
    try:
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                alive = False
            except BlockingIOError:
                alive = True
            entries = list(journal.entries(file.read()))
    except FileNotFoundError:
        return None
    if not entries or "format" not in entries[0]:
        return None
    head, *lines = entries
    require_format(head["format"], journal.FORMAT, path)
    tasks = _tasks(lines)
    ended = next((datetime.fromisoformat(e["ended"]) for e in lines if "ended" in e), None)
    status: RunStatus
    if ended is None:
        status = "running" if alive else "killed"
    elif any(task.status == "failed" for task in tasks):
        status = "failed"
    else:
        status = "succeeded" if {"done": head["root"]} in lines else "stopped"
    for task in tasks:
        task.status = status if task.status == "running" else task.status
    started = datetime.fromisoformat(head["started"])
    return PastRun(
        path.stem, head["pipeline"], head["root"], head["host"], status, started, ended, tasks
    )


def _tasks(lines: list[dict[str, Any]]) -> list[TaskRun]:
    tasks: dict[str, TaskRun] = {}
    for line in lines:
        if "task" in line:
            task = tasks.setdefault(line["task"], TaskRun(line["task"]))
            for key, value in line.items():
                if key.startswith("rows"):
                    task.rows[key.removeprefix("rows_")] = value
                else:
                    setattr(task, key, value)
    return list(tasks.values())


def record_failure(pipeline: str, since: datetime, message: str) -> None:
    """Give a cause to the run begun after `since`, or record one that could not even begin."""
    last = next(filter(None, map(read, _newest_first(pipeline))), None)
    if last and last.started >= since:
        if last.error:
            return
        path = journal.folder(pipeline) / f"{last.id}.jsonl"
    else:
        path = journal.folder(pipeline) / journal.journal_name(since, os.getpid())
        path.parent.mkdir(parents=True, exist_ok=True)
        journal.append(path, **journal.header(pipeline, pipeline, since))
        journal.append(path, ended=datetime.now(UTC).isoformat())
    journal.append(path, task=pipeline, status="failed", error=message)
