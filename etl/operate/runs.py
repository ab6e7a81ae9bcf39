"""Reads the run history."""

import fcntl
import heapq
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from etl.core.masking import hide_secrets
from etl.core.receipt import require_format
from etl.core.settings import data_dir
from etl.engine import journal
from etl.storage import disk

# "stopped" is a run that ended unfinished with no error: by Ctrl-C, or its tasks held elsewhere.
RunStatus = Literal["running", "succeeded", "failed", "stopped", "killed"]
# How far back to look for what is known of a pipeline's single tasks.
_RECENT_RUNS = 100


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
    offline: bool = False
    # Whether its task had other options than the settings give it.
    other_options: bool = False
    # The `.warn()` checks that its outputs fail, each with its `task`.
    warnings: list[dict[str, Any]] = field(default_factory=list)

    @property
    def family(self) -> str:
        """The class of the task that was asked for."""
        return self.task.partition("(")[0]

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
    return sorted(journal.folder(pipeline).glob("*.jsonl"), key=_recency(), reverse=True)


def _recency() -> Callable[[Path], tuple[bool, str]]:
    """A sort key. A journal dated in the future ranks oldest, or it would hide all later runs."""
    limit = journal.journal_name(journal.latest_credible_time(), 0)
    return lambda path: (path.name < limit, path.name)


def recorded_pipelines() -> list[str]:
    firsts = (_first(folder.glob("*.jsonl")) for folder in (data_dir() / "history").glob("*"))
    return sorted(run.pipeline for run in firsts if run)


def _first(paths: Iterator[Path]) -> PastRun | None:
    return next(filter(None, map(read, paths)), None)


def past_runs(*pipelines: str) -> Iterator[PastRun]:
    """Runs of these pipelines, or of all, newest first. Each is read only when asked for."""
    each = [journals(pipeline) for pipeline in pipelines or recorded_pipelines()]
    return filter(None, map(read, heapq.merge(*each, key=_recency(), reverse=True)))


def is_running(pipelines: Sequence[str]) -> bool:
    recent = itertools.islice(past_runs(*pipelines), _RECENT_RUNS)
    return any(run.status == "running" for run in recent)


def standing_errors(pipelines: Sequence[str], roots: Collection[str]) -> dict[str, str]:
    """The error of each task whose last try failed, since these roots last succeeded."""
    latest: dict[str, str | None] = {}
    for pipeline in pipelines:
        for run in itertools.islice(past_runs(pipeline), _RECENT_RUNS):
            if run.offline:
                continue
            if run.status == "succeeded" and run.task in roots:
                break
            latest = {task.task: task.error for task in run.tasks} | latest
    return {task: error for task, error in latest.items() if error}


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
    return PastRun(
        path.stem,
        head["pipeline"],
        head["root"],
        head["host"],
        status,
        datetime.fromisoformat(head["started"]),
        ended,
        tasks,
        offline=head.get("offline", False),
        other_options=head.get("other_options", False),
        warnings=_warnings(lines, tasks),
    )


def _warnings(lines: list[dict[str, Any]], tasks: list[TaskRun]) -> list[dict[str, Any]]:
    """A run that reached its end lists those of its whole graph. Any other knows only its own."""
    own = [{"task": t.task, **check} for t in tasks for check in journal.failed_warnings(t.checks)]
    return next((line["warnings"] for line in lines if "warnings" in line), own)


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
    runs = filter(None, map(read, _newest_first(pipeline)))
    begun = itertools.takewhile(lambda run: since <= run.started, runs)
    limit = journal.latest_credible_time()
    if last := next((run for run in begun if run.started < limit and not run.offline), None):
        if last.error:
            return
        path = journal.folder(pipeline) / f"{last.id}.jsonl"
    else:
        path = journal.folder(pipeline) / journal.journal_name(since, os.getpid())
        disk.make_folder(path.parent)
        journal.append(path, **journal.header(pipeline, pipeline, since))
        journal.append(path, ended=datetime.now(UTC).isoformat())
    journal.append(path, task=pipeline, status="failed", error=hide_secrets(message))
