"""Finds old files to delete. Deleting them causes no rebuild, and loses no table."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import ClassVar

from luigi.task_register import Register
from pydantic import Field

from etl.core.errors import EtlError
from etl.core.settings import Section, data_dir
from etl.engine import task_logs
from etl.operate import runs, stored
from etl.operate.pipelines import import_module
from etl.storage import disk
from etl.storage.files import File
from etl.storage.raw import Raw


class PruneSettings(Section):
    section: ClassVar[str] = "prune"

    history_days: float = Field(90, ge=0, le=100_000)
    logs_days: float = Field(30, ge=0, le=100_000)
    staged_days: float = Field(30, ge=0, le=100_000)
    superseded_days: float = Field(365, ge=0, le=100_000)


@dataclass(frozen=True)
class Candidate:
    """A file that may be deleted."""

    kind: str
    path: Path
    size: int
    remove: Callable[[], object]


def candidates() -> list[Candidate]:
    settings, now = PruneSettings.load(), datetime.now(UTC)
    found = {
        "history": _history(now - timedelta(settings.history_days), now - timedelta(7)),
        "task logs": _logs(now - timedelta(min(settings.logs_days, settings.history_days))),
        "staged files": _staged(now - timedelta(settings.staged_days)),
        "quarantines of tasks that are gone": _orphans(),
        "superseded raw editions": _superseded(now - timedelta(settings.superseded_days)),
    }
    return [
        Candidate(kind, path, path.stat().st_size, remove)
        for kind, paths in found.items()
        for path, remove in paths
    ]


_Found = Iterator[tuple[Path, Callable[[], object]]]


def _old_runs(before: datetime) -> Iterator[runs.RunSummary]:
    """Yield the runs that began before this time, except those that health depends on."""
    for pipeline in runs.recorded_pipelines():
        # `etl status` needs each task's last success and last failure.
        seen: set[tuple[object, ...]] = set()
        for run in runs.summaries(pipeline):
            is_undecided = run.status in ("stopped", "cancelled") and not run.error
            outcome = run.status == "succeeded", is_undecided
            kind = (run.family, run.offline, run.other_options, outcome)
            needed = kind not in seen or run.status == "running"
            seen.add(kind)
            if run.started < before and not needed:
                yield run


def _logs(before: datetime) -> _Found:
    for run in _old_runs(before):
        for path in task_logs.folder(runs.journal_of(run.pipeline, run.id)).glob("*"):
            yield path, partial(_remove_log, path)


def _remove_log(path: Path) -> None:
    path.unlink(missing_ok=True)
    # That fails until the run's last log is gone.
    with contextlib.suppress(OSError):
        path.parent.rmdir()


def _history(before: datetime, faults_before: datetime) -> _Found:
    for run in _old_runs(before):
        path = runs.journal_of(run.pipeline, run.id)
        yield path, partial(path.unlink, missing_ok=True)
    for path in (data_dir() / "state/faults").glob("*"):
        if path.stat().st_mtime < faults_before.timestamp():
            yield path, partial(path.unlink, missing_ok=True)


def _staged(before: datetime) -> _Found:
    for file in stored.files("staged"):
        receipt = file.receipt() if file.is_prunable else None
        if receipt and receipt.built_at < before:
            yield file.path, partial(_prune_file, file)


def _prune_file(file: File) -> None:
    with disk.lock(file.key):
        file.prune()


def _orphans() -> _Found:
    """Yield the quarantine files of tasks that were renamed or removed."""
    for file in stored.files("quarantine"):
        if (receipt := file.receipt()) and receipt.builder[0] != "__main__":
            module, family, _ = receipt.builder
            with contextlib.suppress(EtlError):
                import_module(module)
                if family not in Register.task_names():
                    yield file.path, partial(_remove_file, file)


def _remove_file(file: File) -> None:
    with disk.lock(file.key):
        file.path.unlink(missing_ok=True)
        file.discard()


def _superseded(before: datetime) -> _Found:
    """Yield the editions that were replaced before this time, except those that are in use."""
    for raw in stored.raw_folders():
        if isinstance(raw, Raw) and raw.exists():
            for path, successor in itertools.pairwise(raw.editions()):
                is_in_use = path == raw.path or path in raw.last_loaded()
                if not is_in_use and Raw.added_at(successor) < before:
                    yield path, partial(_remove_edition, raw, path)


def _remove_edition(raw: Raw, path: Path) -> None:
    with disk.lock(raw.key), contextlib.suppress(FileNotFoundError):
        if path != raw.path:
            path.unlink()
