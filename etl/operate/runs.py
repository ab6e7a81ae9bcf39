"""Reads the run history."""

import contextlib
import fcntl
import heapq
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from etl.core.environment import own_dir
from etl.core.masking import hide_secrets
from etl.core.receipt import require_format
from etl.engine import journal, task_logs
from etl.engine.capture import log_file
from etl.engine.request import Request
from etl.operate.checks import CheckResult, results
from etl.storage import disk

# "stopped" is a run that ended unfinished with no error: by Ctrl-C, or its tasks held elsewhere.
RunStatus = Literal["running", "succeeded", "failed", "stopped", "cancelled", "killed"]
# How many runs are searched for one that is under way, or for a task's last error.
_RECENT_RUNS = 100
_SUFFIX = ".jsonl"
_MOST_SUMMARIES = 100_000

# The cache of finished runs, by their journal's path, size and modification time.
_summaries: dict[tuple[str, int, int], "RunSummary"] = {}


@dataclass
class TaskRun:
    """What one task did in a run."""

    task: str
    # built, unchanged, skipped or failed. An unfinished task has the status of its run.
    status: str = "running"
    started: str | None = None
    seconds: float | None = None
    rows: dict[str, Any] = field(default_factory=dict)
    checks: Any = None
    error: str | None = None
    # Why it had to run.
    reason: str = ""

    def check_results(self) -> list[CheckResult]:
        return results(self.task, self.checks)


@dataclass
class PastRun:
    """A run, as its journal records it. It may still be under way."""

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
    # Its command line. None if the run could not begin, or if release 0.1.0 recorded it.
    request: Request | None = None

    @property
    def journal(self) -> Path:
        return journal_of(self.pipeline, self.id)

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
        """Sum a kind of row count over the loads, which repeat their staged inputs' counts."""
        return sum(task.rows.get(kind, 0) for task in self.tasks if "loaded" in task.rows)


@dataclass(frozen=True)
class RunSummary:
    """A run without its tasks, small enough to cache a year of them."""

    id: str
    pipeline: str
    task: str
    family: str
    status: RunStatus
    started: datetime
    ended: datetime | None
    seconds: float | None
    offline: bool
    other_options: bool
    warnings: list[dict[str, Any]]
    error: str | None
    # The error of each task that failed.
    failures: dict[str, str]
    # If it did not succeed: the tasks whose checks it ran.
    checked: frozenset[str]
    built: int
    rows_loaded: int

    @classmethod
    def of(cls, run: PastRun) -> Self:
        checked = (task.task for task in run.tasks if task.checks and run.status != "succeeded")
        return cls(
            id=run.id,
            pipeline=run.pipeline,
            task=run.task,
            family=run.family,
            status=run.status,
            started=run.started,
            ended=run.ended,
            seconds=run.seconds,
            offline=run.offline,
            other_options=run.other_options,
            warnings=run.warnings,
            error=run.error,
            failures={task.task: task.error for task in run.tasks if task.error},
            checked=frozenset(checked),
            built=run.count("built"),
            rows_loaded=run.rows("loaded"),
        )


def journal_of(pipeline: str, run_id: str) -> Path:
    return journal.folder(pipeline) / f"{run_id}{_SUFFIX}"


def run_ids(pipeline: str) -> list[str]:
    """Return the ids of a pipeline's runs, newest first, without opening any journal."""
    try:
        names = os.listdir(journal.folder(pipeline))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    ids = sorted((name[: -len(_SUFFIX)] for name in names if name.endswith(_SUFFIX)), reverse=True)
    # Runs dated in the future go last, as in `_recency()`.
    limit = _future_limit()
    future = list(itertools.takewhile(lambda run_id: run_id >= limit, ids))
    return ids[len(future) :] + future


def journals(pipeline: str) -> Iterator[Path]:
    """A pipeline's journal files, newest first."""
    journal.wait_until_closed()
    return _newest_first(pipeline)


def _newest_first(pipeline: str) -> Iterator[Path]:
    folder = journal.folder(pipeline)
    return (folder / f"{run_id}{_SUFFIX}" for run_id in run_ids(pipeline))


def _recency() -> Callable[[Path], tuple[bool, str]]:
    """Return a sort key. A journal dated in the future goes last, or it would hide later runs."""
    limit = _future_limit()
    return lambda path: (path.name < limit, path.name)


def _future_limit() -> str:
    return journal.journal_name(journal.latest_credible_time(), 0)


def summaries(pipeline: str) -> Iterator[RunSummary]:
    """Yield a pipeline's runs, newest first. A finished run is read once, and then cached."""
    journal.wait_until_closed()
    folder = journal.folder(pipeline)
    for run_id in run_ids(pipeline):
        # Paths are strings here, because thousands of `Path` objects are slow to create.
        with contextlib.suppress(FileNotFoundError):
            if found := _summary(f"{folder}/{run_id}{_SUFFIX}"):
                yield found


def summary_of(pipeline: str, run_id: str) -> RunSummary | None:
    return _summary(str(journal_of(pipeline, run_id)))


def _summary(path: str) -> RunSummary | None:
    stat = os.stat(path)  # noqa: PTH116
    version = path, stat.st_size, stat.st_mtime_ns
    if known := _summaries.get(version):
        return known
    found = RunSummary.of(run) if (run := read(Path(path))) else None
    if found and found.status != "running":
        if len(_summaries) >= _MOST_SUMMARIES:
            _summaries.clear()
        _summaries[version] = found
    return found


def recorded_pipelines() -> list[str]:
    """Return the names of the pipelines that have a history."""
    return sorted(filter(None, map(_pipeline_in, (own_dir() / "history").glob("*/"))))


def _pipeline_in(folder: Path) -> str | None:
    """Read the pipeline's name from a journal, since the folder's name may differ from it."""
    with os.scandir(folder) as files:
        for path in (Path(file) for file in files if file.name.endswith(_SUFFIX)):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                if name := next(journal.entries(file.readline()), {}).get("pipeline"):
                    return str(name)
    return None


def past_runs(*pipelines: str) -> Iterator[PastRun]:
    """Yield the runs of these pipelines, or of all, newest first. Journals are read lazily."""
    each = [journals(pipeline) for pipeline in pipelines or recorded_pipelines()]
    return filter(None, map(read, heapq.merge(*each, key=_recency(), reverse=True)))


def is_running(pipelines: Sequence[str]) -> bool:
    recent = itertools.islice(past_runs(*pipelines), _RECENT_RUNS)
    return any(run.status == "running" for run in recent)


def activity() -> list[tuple[str, RunStatus]]:
    """Return the id and status of the newest runs. It changes whenever a run begins or ends."""
    newest = []
    for pipeline in recorded_pipelines():
        # A damaged journal is reported where that pipeline's runs are shown.
        with contextlib.suppress(Exception):
            newest += [(run.id, run.status) for run in itertools.islice(summaries(pipeline), 5)]
    return newest


def unresolved_errors(pipelines: Sequence[str], roots: Collection[str]) -> dict[str, str]:
    """Return the error of each task whose last attempt failed, since a root last succeeded."""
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
    """Parse a journal. Returns None if it has no first line yet, or has just been pruned."""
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
    cancelled = next((e["cancelled"] for e in lines if "cancelled" in e), None)
    status: RunStatus
    if ended is None and alive:
        status = "running"
    elif ended is None and cancelled:
        status, ended = "cancelled", datetime.fromisoformat(cancelled)
    elif ended is None:
        status = "killed"
    elif any(task.status == "failed" for task in tasks):
        status = "failed"
    else:
        status = "succeeded" if {"done": head["root"]} in lines else "stopped"
    for task in tasks:
        if task.status == "running":
            task.status = status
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
        request=Request(**head["request"]) if "request" in head else None,
    )


def log_of(run: PastRun, task: str) -> str:
    """Return a task's output and traceback. It is empty if there was none, or if it was pruned."""
    path = task_logs.path(run.journal, task)
    try:
        first, _, text = path.read_text(errors="replace").partition("\n")
    except FileNotFoundError:
        return ""
    if version := first.rpartition(" ")[2].strip():
        require_format(int(version) if version.isdecimal() else 0, log_file.FORMAT, path)
    return text


def tasks_with_logs(run: PastRun) -> list[TaskRun]:
    names = {path.name for path in task_logs.folder(run.journal).glob("*.log")}
    return [task for task in run.tasks if names and task_logs.file_name(task.task) in names]


def _warnings(lines: list[dict[str, Any]], tasks: list[TaskRun]) -> list[dict[str, Any]]:
    """Return the failed `.warn()` checks: the whole graph's if the run ended, else its tasks'."""
    own = [{"task": t.task, **check} for t in tasks for check in journal.failed_warnings(t.checks)]
    return next((line["warnings"] for line in lines if "warnings" in line), own)


def _tasks(lines: list[dict[str, Any]]) -> list[TaskRun]:
    tasks: dict[str, TaskRun] = {}
    for line in lines:
        if "task" in line:
            task = tasks.setdefault(line["task"], TaskRun(line["task"]))
            for key, value in line.items():
                if not key.startswith("rows"):
                    setattr(task, key, value)
                # A user's task may record a fact such as `rows_note`, which is no count.
                elif isinstance(value, int | float):
                    task.rows[key.removeprefix("rows_")] = value
    return list(tasks.values())


def record_failure(pipeline: str, since: datetime, message: str, trace: str = "") -> None:
    """Add an error to the run that began after `since`. If none did, record a failed run."""
    runs = filter(None, map(read, _newest_first(pipeline)))
    begun = itertools.takewhile(lambda run: since <= run.started, runs)
    limit = journal.latest_credible_time()
    if last := next((run for run in begun if run.started < limit and not run.offline), None):
        if last.error:
            return
        path = last.journal
    else:
        path = journal.folder(pipeline) / journal.journal_name(since, os.getpid())
        disk.make_folder(path.parent)
        journal.append(path, **journal.header(pipeline, pipeline, since))
        journal.append(path, ended=datetime.now(UTC).isoformat())
    journal.append(path, task=pipeline, status="failed", error=hide_secrets(message))
    if trace:
        task_logs.append(path, pipeline, trace)
