"""Checks that time alone can break, such as `fresh`. They are judged in every run.

The last task of a run fails for them, after all that can be built has been. Luigi would run
nothing that follows a task which failed earlier.
"""

from collections.abc import Iterable
from datetime import date
from typing import Any

import luigi

from etl.core import run
from etl.core.log import log
from etl.engine.definition import TaskDefinition, label
from etl.engine.verdict import Verdict
from etl.engine.walk import Walk
from etl.storage import run_notes


def leave_to_consumer(needed: Iterable[luigi.Task]) -> None:
    """Note that a task which requires these will have its turn."""
    walk = Walk.of_run()
    for task in needed if run.current().pid else ():
        if (walk.verdicts.get(task) or walk.evaluate(task)).clock_checked:
            run_notes.record(_key(task), ["left"])


def failures(task: TaskDefinition, verdict: Verdict | None) -> list[str]:
    """Those that the task has to fail with, here or upstream. It logs those that only warn."""
    if not (verdict and verdict.clock_checked and run.current().pid) or run_notes.recall(
        _key(task)
    ):
        return []
    found = []
    for result in broken(verdict):
        line = f"{result['task']}: {result['check']}: {result['complaint']}"
        if result["action"] == "fail":
            found.append(line)
        elif not run_notes.recall(line):
            run_notes.record(line, ["said"])
            log.warning("%s", line)
    return found


def broken(verdict: Verdict) -> list[dict[str, Any]]:
    """Their results. Tasks that differ only in their dates are judged as one."""
    if run.current().options.ignore_imports:
        return []
    latest = {_apart_from_dates(task): task for task in sorted(verdict.clock_checked, key=label)}
    tasks = sorted(latest.values(), key=label)
    return [
        {"task": label(task), **result}
        for task in tasks
        for result in task._failed_freshness_checks()
    ]


def _apart_from_dates(task: TaskDefinition) -> tuple[object, ...]:
    values = task.identity.items()
    return type(task), *(text for name, text in values if not isinstance(getattr(task, name), date))


def _key(task: luigi.Task) -> str:
    return f"clock checks of {task.task_id}"
