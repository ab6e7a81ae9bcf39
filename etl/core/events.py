"""What happens in a run. The console, the history and the exit code all come from these events.

An event reaches the listeners of the process that it happens in, which may be a worker.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import luigi

# "unchanged": built again with the same result. "skipped": its inputs came out the same.
Status = Literal["built", "unchanged", "skipped"]


@dataclass(frozen=True)
class Event:
    task: luigi.Task


@dataclass(frozen=True)
class TaskScheduled(Event):
    """Luigi has added the task to the run. The first such task is the one that was asked for."""


@dataclass(frozen=True)
class TaskStarted(Event):
    # Why it has to run, as `etl plan` would say it.
    reason: str = ""


@dataclass(frozen=True)
class TaskReasonChanged(Event):
    """Now that its inputs are built, the task has another reason to run, or none."""

    reason: str


@dataclass(frozen=True)
class TaskProgressed(Event):
    fraction: float | None
    message: str


@dataclass(frozen=True)
class TaskFinished(Event):
    status: Status
    seconds: float
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskFailed(Event):
    # Text if there is no exception, as when a worker was killed.
    error: BaseException | str
    seconds: float | None = None


@dataclass(frozen=True)
class TaskCompleted(Event):
    """The task counts as done, whether it ran or was up to date."""


@dataclass(frozen=True)
class RunEnded(Event):
    """Its `task` is the one that was asked for."""

    # "unfinished": nothing failed, but the task that was asked for did not get to run.
    status: Literal["succeeded", "failed", "unfinished"]
    had_work: bool


Listener = Callable[[Event], None]
_listeners: list[Listener] = []


def subscribe(listener: Listener) -> None:
    if listener not in _listeners:
        _listeners.append(listener)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Subscribe for the length of a block."""
    subscribe(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def emit(event: Event) -> None:
    for listener in _listeners:
        listener(event)
