"""The run under way: one reading of the clock, shared by all of its processes."""

import contextlib
import functools
import json
import multiprocessing
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

from luigi.worker import KeepAliveThread

T = TypeVar("T")

_HANDOVER = "_ETL_RUN"


class Memo:
    """Values computed once for as long as their owner lives."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = compute()
        return cast(T, self._values[key])


@dataclass
class Run:
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    # The process that schedules the run. None outside Luigi, as in `etl plan`.
    pid: int | None = None
    # True once a task is scheduled that will report the failures of isolated tasks.
    collecting: bool = False
    # The path of its file in the run history.
    journal: str | None = None
    # Luigi's thread that ends with the run. Only the scheduling process has it.
    heartbeat: threading.Thread | None = None
    once: Memo = field(default_factory=Memo)

    def now(self) -> datetime:
        """The time, but never before the start, should the clock be set back."""
        return max(datetime.now(UTC), self.started)

    def hand_over(self) -> None:
        """Pass the run to worker processes; only the environment survives `spawn`."""
        shared = [self.started.isoformat(), self.pid, self.collecting, self.journal]
        os.environ[_HANDOVER] = json.dumps(shared)


_pinned: ContextVar[Run | None] = ContextVar("run", default=None)


def current() -> Run:
    # Luigi has no event for the start of a run, but its heartbeat thread lives exactly as long.
    # So each `luigi.build()` of a long-lived process gets a clock and settings of its own.
    for thread in threading.enumerate():
        if isinstance(thread, KeepAliveThread):
            return _begin(thread)
    if multiprocessing.parent_process() and _HANDOVER in os.environ:
        return _inherit(os.environ[_HANDOVER])
    return _pinned.get() or Run()


def started() -> datetime:
    """When this run began, in UTC. Pipelines read this, never the clock, so their tasks agree."""
    return current().started


def is_offline() -> bool:
    """Whether to make do with the raw layer as it is."""
    return os.environ.get("ETL_OFFLINE", "0").lower() not in ("", "0", "false")


@contextlib.contextmanager
def pinned() -> Iterator[Run]:
    """Hold the clock and the settings still for a block of code that runs outside Luigi."""
    run = current()
    token = _pinned.set(run)
    try:
        yield run
    finally:
        _pinned.reset(token)


@functools.lru_cache(maxsize=1)
def _begin(heartbeat: threading.Thread) -> Run:
    run = Run(pid=os.getpid(), heartbeat=heartbeat)
    run.hand_over()
    return run


@functools.lru_cache(maxsize=1)
def _inherit(handover: str) -> Run:
    started, *rest = json.loads(handover)
    return Run(datetime.fromisoformat(started), *rest)
