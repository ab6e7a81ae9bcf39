"""The current run: its options and its start time, which all its processes share."""

import contextlib
import json
import multiprocessing
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self, TypeVar, cast

from etl.core import luigi_internals
from etl.core.errors import EtlError

T = TypeVar("T")

# The environment variable that passes the run to spawned workers, which inherit nothing else.
_HANDOVER = "_ETL_RUN"
# It goes into the names of a folder and of a schema.
ENVIRONMENT_NAME = re.compile(r"[a-z][a-z0-9_]{0,29}")


class Memo:
    """A cache: `memo(key, compute)` calls `compute` once for each key."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = compute()
        return cast(T, self._values[key])


@dataclass(frozen=True)
class RunOptions:
    """What the operator asked of one run. Tasks are named by their class."""

    force: Sequence[str] = ()
    allow_shrink: Sequence[str] = ()
    # The two ways past the refusal of a changed source: accept it as the same, or start anew.
    same_source: Sequence[str] = ()
    start_over: Sequence[str] = ()
    offline: bool = False
    # Set for a rebuild from the raw layer. It ignores `--source`, whose file may be gone by now.
    ignore_imports: bool = False
    # The name under which the history keeps the run. By default, that of its tasks' pipeline.
    pipeline: str = ""
    # The environment that the run is in. Empty for production.
    env: str = ""

    def __post_init__(self) -> None:
        if self.env in ("prod", "production"):
            object.__setattr__(self, "env", "")
        if self.env and not ENVIRONMENT_NAME.fullmatch(self.env):
            raise EtlError(
                f"{self.env!r} cannot name an environment (--env or ETL_ENV). Use up to 30 "
                "lower-case letters, digits and _, and start with a letter."
            )
        if self.env and (self.same_source or self.start_over):
            raise EtlError(
                "--same-source and --start-over change the raw layer, which an environment only "
                "reads. Give them in a run without --env."
            )

    @classmethod
    def given(cls, **options: Any) -> Self:
        """Return these options. Each that is left out or empty comes from its `ETL_` variable."""
        found: dict[str, Any] = {"env": os.environ.get("ETL_ENV", "")}
        for name, default in vars(cls()).items():
            text = os.environ.get(f"ETL_{name.upper()}", "")
            if isinstance(default, bool):
                found[name] = text.lower() not in ("", "0", "false")
            elif isinstance(default, tuple):
                found[name] = text.replace(",", " ").split()
        return cls(**found | {name: value for name, value in options.items() if value})


@dataclass
class Run:
    """One run of a pipeline. Its `once` caches values for the length of the run."""

    options: RunOptions = field(default_factory=RunOptions.given)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    # The id of the process that schedules the run. None outside Luigi, as in `etl plan`.
    pid: int | None = None
    # True once a task is scheduled that will report the failures of isolated tasks.
    collecting: bool = False
    # The path of its file in the run history.
    journal: str | None = None
    # Luigi's thread that ends with the run. It is alive only in the scheduling process.
    heartbeat: threading.Thread | None = None
    once: Memo = field(default_factory=Memo)

    def now(self) -> datetime:
        """Return the time, but never one before the run's start, in case the clock is set back."""
        return max(datetime.now(UTC), self.started)

    @property
    def is_scheduling(self) -> bool:
        """Whether this is the process that schedules the run, and not a worker of it."""
        return self.pid == os.getpid()

    def hand_over(self) -> None:
        """Pass the run, as it is now, to the workers that start from here on."""
        shared = [self.started.isoformat(), self.pid, self.collecting, self.journal]
        os.environ[_HANDOVER] = json.dumps([asdict(self.options), *shared])


_pinned: ContextVar[Run | None] = ContextVar("run", default=None)
# The last run that Luigi began in this process, or in the one that it was forked from.
_latest: Run | None = None


def current() -> Run:
    """Return the current run. Each call of `luigi.build()` is a run of its own."""
    global _latest
    if _latest and _is_under_way(_latest):
        return _latest
    if heartbeat := luigi_internals.heartbeat():
        _latest = _begin(heartbeat)
    elif multiprocessing.parent_process() and _HANDOVER in os.environ:
        options, started, *rest = json.loads(os.environ[_HANDOVER])
        _latest = Run(RunOptions(**options), datetime.fromisoformat(started), *rest)
    else:
        return _pinned.get() or Run()
    return _latest


def latest() -> Run | None:
    """Return the last run that Luigi began in this process, even if it is over."""
    return _latest


def _is_under_way(run: Run) -> bool:
    if run.is_scheduling:
        return bool(run.heartbeat and run.heartbeat.is_alive())
    # A child process may begin a run of its own.
    return luigi_internals.heartbeat() is None


def _forget_if_over() -> None:
    """Forget a finished run, so that a process forked later does not take itself for its worker."""
    global _latest
    if _latest and not _is_under_way(_latest):
        _latest = None
        os.environ.pop(_HANDOVER, None)


os.register_at_fork(before=_forget_if_over)


def _begin(heartbeat: threading.Thread) -> Run:
    run = _pinned.get() or Run()
    if run.pid:
        run = Run(run.options)
    run.pid, run.heartbeat = os.getpid(), heartbeat
    run.hand_over()
    return run


def pinned(options: RunOptions | None = None) -> contextlib.AbstractContextManager[Run]:
    """Use one start time and one set of settings in a block, and in a `luigi.build()` within it."""
    return resumed(Run(options) if options else current())


@contextlib.contextmanager
def resumed(run: Run) -> Iterator[Run]:
    """Make a run the current one for a block, unless Luigi has a run under way."""
    token = _pinned.set(run)
    try:
        yield run
    finally:
        _pinned.reset(token)


@contextlib.contextmanager
def from_raw_layer() -> Iterator[None]:
    """Contact no source, import no file and force nothing in this block."""
    with pinned() as run:
        before = run.options
        run.options = replace(before, offline=True, ignore_imports=True, force=(), start_over=())
        try:
            yield
        finally:
            run.options = before


def started() -> datetime:
    """Return when this run began, in UTC. Use it in place of the clock, so that all tasks agree."""
    return current().started


def is_offline() -> bool:
    """Whether this run must contact no source. A run in an environment never does."""
    options = current().options
    return options.offline or bool(options.env)
