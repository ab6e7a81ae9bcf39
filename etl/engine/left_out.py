"""What a task went on without, such as one bad file of a folder. The rest is published first."""

from collections.abc import Iterable

import luigi

from etl.core import run
from etl.core.errors import EtlError
from etl.core.log import log
from etl.engine.definition import TaskDefinition
from etl.engine.luigi_events import report_failure
from etl.engine.verdict import Verdict
from etl.storage import run_notes


def expect(needed: Iterable[luigi.Task]) -> None:
    """Note that a task which requires these will have its turn, and can fail for them then."""
    for task in needed:
        if isinstance(task, TaskDefinition) and task._defers_rejections:
            run_notes.record(_key(task), ["expected"])


def to_fail_with(task: TaskDefinition, verdict: Verdict | None) -> list[str]:
    """Nothing, if a later task will fail instead: Luigi runs none after one that has failed."""
    if not (verdict and verdict.left_out) or run.current().options.ignore_imports:
        return []
    if task.collects_failures:
        return verdict.left_out
    own = [text for r in filter(None, verdict.receipts[:1]) for text in task._rejected_inputs(r)]
    if run.current().collecting:
        if own:
            report_failure(task, EtlError("\n".join(own)))
        return []
    if run_notes.recall(_key(task)):
        for text in own:
            log.warning("%s", text)
        return []
    return verdict.left_out


def _key(task: TaskDefinition) -> str:
    return f"consumer of {task.task_id}"
