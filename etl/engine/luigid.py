"""Tells luigid what it cannot learn from Luigi's worker."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import luigi

from etl.core import luigi_internals, run
from etl.core.masking import hide_secrets
from etl.engine.definition import TaskDefinition


def set_status(
    scheduler: Any, worker: str, task: luigi.Task, status: str, error: str = "", **more: Any
) -> None:
    """Show a task with this status in luigid, without offering to run it."""
    scheduler.add_task(
        worker=worker,
        task_id=task.task_id,
        family=task.task_family,
        module=task.task_module,
        params=task.to_str_params(only_significant=True, only_public=True),
        status=status,
        expl=json.dumps(hide_secrets(error)) if error else None,
        runnable=False,
        **more,
    )


def show_isolated_failures(ended_run: run.Run, tasks: Iterable[TaskDefinition]) -> None:
    """Mark the isolated tasks that failed as failed in luigid, once the run is over.

    During the run they had to count as done, or luigid would have held back every task after them.
    """
    if not (ended_run.heartbeat and (found := luigi_internals.luigid_of(ended_run.heartbeat))):
        return
    scheduler, worker = found
    # The run has failed already, and a luigid that has gone shows nothing.
    with run.resumed(ended_run), contextlib.suppress(luigi.RPCError):
        for task in tasks:
            if failures := task.failures():
                set_status(scheduler, worker, task, "FAILED", "\n".join(failures))
