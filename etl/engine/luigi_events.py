"""Turns Luigi's events, which cover plain Luigi tasks too, into etl's."""

import functools
from typing import Any

import luigi

from etl.core import events, run
from etl.core.errors import EtlError
from etl.engine import environment_guard, plain_tasks, task_logs, validation
from etl.engine.definition import TaskDefinition, label
from etl.storage import disk

_last_reported: list[tuple[luigi.Task, object]] = []


def report_failure(task: luigi.Task, error: Any, seconds: float | None = None) -> None:
    """Emit `TaskFailed` once for an error, although the engine and Luigi may both report it."""
    if (task, error) not in _last_reported:
        _last_reported[:] = [(task, error)]
        cause = error if isinstance(error, str) else validation.explain(task, error)
        events.emit(events.TaskFailed(task, cause, seconds))


def _on_discovered(task: luigi.Task, needed: luigi.Task) -> None:
    events.emit(events.TaskScheduled(task))
    events.emit(events.TaskScheduled(needed))


def _on_present(task: luigi.Task) -> None:
    _clear_abandoned(task)
    events.emit(events.TaskScheduled(task))
    events.emit(events.TaskCompleted(task))


def _on_missing(task: luigi.Task) -> None:
    """Report that an external task is not complete, or that a task's `complete()` has raised."""
    try:
        if not task.complete():
            raise EtlError(f"{label(task)} is an outside input that does not exist.")
    # Luigi's event does not carry the error.
    except Exception as error:
        report_failure(task, error)


def _on_start(task: luigi.Task) -> None:
    _clear_abandoned(task)
    if not isinstance(task, TaskDefinition):
        if environment_guard.is_barred(task):
            environment_guard.bar(task)
        events.emit(events.TaskStarted(task, "not complete"))
        plain_tasks.note_run(task)
        task_logs.capture_next_run(task)


def _on_processing_time(task: luigi.Task, seconds: float) -> None:
    if not isinstance(task, TaskDefinition):
        plain_tasks.note_run(task)
        events.emit(events.TaskFinished(task, "built", seconds))


def _clear_abandoned(task: luigi.Task) -> None:
    if isinstance(task, TaskDefinition):
        run.current().once("cleared", disk.clear_abandoned)


@functools.cache
def listen() -> None:
    """Register the handlers of Luigi's events."""
    handlers: dict[str, Any] = {
        luigi.Event.DEPENDENCY_DISCOVERED: _on_discovered,
        luigi.Event.DEPENDENCY_PRESENT: _on_present,
        luigi.Event.DEPENDENCY_MISSING: _on_missing,
        luigi.Event.START: _on_start,
        luigi.Event.PROCESSING_TIME: _on_processing_time,
        luigi.Event.SUCCESS: lambda task: events.emit(events.TaskCompleted(task)),
        luigi.Event.FAILURE: report_failure,
        luigi.Event.PROCESS_FAILURE: report_failure,
        luigi.Event.TIMEOUT: report_failure,
        luigi.Event.BROKEN_TASK: report_failure,
    }
    for event, handler in handlers.items():
        luigi.Task.event_handler(event)(handler)
