"""Checks that time alone can break, such as `fresh`. They are judged in every run.

The last task of a run fails for them, after all that can be built has been. Luigi would run
nothing that follows a task which failed earlier.
"""

from collections.abc import Iterable
from typing import Any

import luigi

from etl.core import run
from etl.core.log import log
from etl.engine.definition import TaskDefinition, label
from etl.engine.verdict import Verdict
from etl.engine.walk import Walk
from etl.storage import faults


def leave_to_consumer(needed: Iterable[luigi.Task]) -> None:
    """Note that a task which requires these will have its turn."""
    walk = Walk.of_run()
    for task in needed if run.current().pid else ():
        if (walk.verdicts.get(task) or walk.judge(task)).clock_checked:
            faults.record(_key(task), ["left"])


def failures(task: TaskDefinition, verdict: Verdict | None) -> list[str]:
    """Those that the task has to fail with, here or upstream. It logs those that only warn."""
    if not (verdict and verdict.clock_checked and run.current().pid) or faults.recall(_key(task)):
        return []
    found = []
    for result in broken(verdict):
        line = f"{result['task']}: {result['check']}: {result['complaint']}"
        if result["action"] == "fail":
            found.append(line)
        elif not faults.recall(line):
            faults.record(line, ["said"])
            log.warning("%s", line)
    return found


def broken(verdict: Verdict) -> list[dict[str, Any]]:
    """Their results. A table's is given once, however many partitions it has."""
    if run.current().options.ignore_imports:
        return []
    one_of_each = {type(task): task for task in sorted(verdict.clock_checked, key=label)}
    whole = (task for task in verdict.clock_checked if not task._period())
    tasks = sorted({*one_of_each.values(), *whole}, key=label)
    return [{"task": label(task), **result} for task in tasks for result in task._clock_checks()]


def _key(task: luigi.Task) -> str:
    return f"clock checks of {task.task_id}"
