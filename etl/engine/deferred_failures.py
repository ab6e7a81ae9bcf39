"""Failures that are raised only after the outputs have been published.

Luigi runs nothing downstream of a failed task. So these problems do not fail the task in which they
arise, if a later task can fail for them instead:

- An isolated task has failed.
- A task has rejected part of its input, such as one bad file of a folder.
- A freshness check fails. Time alone can cause that, so these checks run even if nothing is built.
"""

from collections.abc import Iterable
from datetime import date
from typing import Any

import luigi

from etl.core import run
from etl.core.errors import CheckFailed, EtlError
from etl.core.log import log
from etl.engine.definition import TaskDefinition, label
from etl.engine.luigi_events import report_failure
from etl.engine.verdict import Verdict
from etl.engine.walk import Walk
from etl.storage import run_notes


def note_consumer_of(required: Iterable[luigi.Task]) -> None:
    """Record that a task which requires these is scheduled, and can fail in their place."""
    if not run.current().pid:
        return
    walk = Walk.of_run()
    for task in required:
        verdict = walk.verdicts.get(task) or walk.evaluate(task)
        if verdict.freshness_tasks or (
            isinstance(task, TaskDefinition) and task._defers_rejections
        ):
            run_notes.record(_consumer_key(task), ["scheduled"])


def raise_due(task: TaskDefinition, isolated_failures: list[str]) -> None:
    """Raise the failures that this task, which has just had its turn, cannot pass on."""
    verdict = Walk.of_run().verdicts.get(task)
    messages = list(isolated_failures) if task.collects_failures else []
    if verdict:
        messages += _due_rejections(task, verdict)
    if messages:
        lines = "".join(f"\n  {message}" for message in messages)
        raise EtlError(
            f"The rest is up to date, but this failed and is tried again next run:{lines}"
        )
    if verdict and (too_old := due_freshness_failures(task, verdict)):
        raise CheckFailed("\n  ".join(["All is built, but some data is too old.", *too_old]))


def due_freshness_failures(task: TaskDefinition, verdict: Verdict) -> list[str]:
    """The messages of the freshness checks that fail this task. Logs the checks that only warn."""
    if not (verdict.freshness_tasks and run.current().pid) or _has_consumer(task):
        return []
    messages = []
    for result in failed_freshness_checks(verdict):
        message = f"{result['task']}: {result['check']}: {result['complaint']}"
        if result["action"] == "fail":
            messages.append(message)
        elif not run_notes.recall(message):
            run_notes.record(message, ["logged"])
            log.warning("%s", message)
    return messages


def failed_freshness_checks(verdict: Verdict) -> list[dict[str, Any]]:
    """The results of the freshness checks that fail now, in a task or upstream of it.

    Of tasks that differ only in their dates, only the latest is checked.
    """
    if run.current().options.ignore_imports:
        return []
    latest = {_without_dates(task): task for task in sorted(verdict.freshness_tasks, key=label)}
    return [
        {"task": label(task), **result}
        for task in sorted(latest.values(), key=label)
        for result in task._failed_freshness_checks()
    ]


def _due_rejections(task: TaskDefinition, verdict: Verdict) -> list[str]:
    """The messages of the rejected inputs that fail this task. Reports those that it passes on."""
    this_run = run.current()
    if not verdict.rejections or this_run.options.ignore_imports:
        return []
    if task.collects_failures:
        return verdict.rejections
    own = task._rejected_inputs(verdict.receipt) if verdict.receipt else []
    if this_run.collecting:
        if own:
            report_failure(task, EtlError("\n".join(own)))
        return []
    if task._defers_rejections and _has_consumer(task):
        for message in own:
            log.warning("%s", message)
        return []
    return verdict.rejections


def _has_consumer(task: luigi.Task) -> bool:
    return bool(run_notes.recall(_consumer_key(task)))


def _consumer_key(task: luigi.Task) -> str:
    return f"consumer of {task.task_id}"


def _without_dates(task: TaskDefinition) -> tuple[object, ...]:
    values = task.identity.items()
    return type(task), *(text for name, text in values if not isinstance(getattr(task, name), date))
