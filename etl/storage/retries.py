"""Remembers forced tasks that failed, so that the next run forces them again.

Their last output is still complete, so nothing else would have them retried.
"""

import contextlib
from pathlib import Path

from etl.core import observation, run
from etl.core.digests import digest
from etl.core.environment import own_dir
from etl.storage import disk


def add(task_id: str, label: str) -> None:
    disk.write_atomically(_folder() / digest(task_id), f"{label}\n")


def discard(task_id: str) -> None:
    if is_pending(task_id):
        (_folder() / digest(task_id)).unlink(missing_ok=True)


def is_pending(task_id: str) -> bool:
    """Whether an earlier run left this task to be forced again. An offline run cannot do so."""
    this_run = run.current()
    pending = this_run.once("retries", _pending)
    return bool(pending) and not this_run.options.offline and digest(task_id) in pending


def _pending() -> set[str]:
    with observation.untracked(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return {path.name for path in _folder().iterdir()}
    return set()


def _folder() -> Path:
    return own_dir() / "state/retries"
