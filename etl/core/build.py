"""Builds one task: lock, look again, write, and publish only what is still right."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import luigi

from etl.core import disk, duck, faults, run
from etl.core.errors import EtlError, explained
from etl.core.receipt import Recipe
from etl.core.walk import State, Verdict, Walk, has_receipts, label

if TYPE_CHECKING:
    from etl.core.task import Task

# A Luigi event, with the task and its Outcome, for each task that Luigi hands to a worker.
FINISHED = "etl.finished"


@dataclass(frozen=True)
class Outcome:
    # "unchanged": built again with the same result. "skipped": its inputs came out the same.
    status: Literal["built", "unchanged", "skipped", "failed"]
    seconds: float = 0.0
    facts: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None


def execute(task: "Task") -> None:
    """All of `Task.run()` that follows the fan-out."""
    began = time.perf_counter()
    try:
        status, failures = _bring_up_to_date(task)
    except Exception as error:
        cause = explained(error)
        task.trigger_event(
            FINISHED, task, Outcome("failed", time.perf_counter() - began, {}, cause)
        )
        if not (task.isolated and run.current().collecting):
            raise cause from cause.__cause__
        faults.record(task.task_id, [f"{task.label}: {cause}"])
        return
    task.trigger_event(FINISHED, task, Outcome(status, time.perf_counter() - began, task.facts))
    if failures and task.collects_failures:
        lines = "".join(f"\n  {failure}" for failure in failures)
        raise EtlError(
            f"The rest is up to date, but this failed and is tried again next run:{lines}"
        )
    if failures and task.isolated:
        faults.record(task.task_id, failures)


def _bring_up_to_date(task: "Task") -> tuple[Literal["built", "unchanged", "skipped"], list[str]]:
    task.facts = {}
    with _locked(task):
        # Another process may have built it while this one waited, or its inputs came out the same.
        walk = Walk(thorough=True)
        verdict = walk.judge(task)
        _require_settled(walk, verdict)
        if verdict.state is not State.WILL_RUN or (verdict.failures and task.isolated):
            return "skipped", verdict.failures
        before = _digests(task)
        _build(task, walk, verdict.inputs)
        is_same = None not in before and _digests(task) == before
        return "unchanged" if is_same else "built", verdict.failures


def _locked(task: "Task") -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        for target in sorted(task.targets(), key=lambda target: target.key):
            stack.enter_context(disk.lock(target.key))
            target.settle()
        return stack.pop_all()


def _require_settled(walk: Walk, verdict: Verdict) -> None:
    for needed in verdict.inputs:
        if not walk.judge(needed).settled:
            raise EtlError(
                f"{label(needed)} went out of date during this run ({walk.judge(needed).reason}), "
                "by an edit or another run. Run again."
            )


def _build(task: "Task", walk: Walk, inputs: list[luigi.Task]) -> None:
    if _restore_pruned(walk, inputs):
        walk = Walk()
    targets = task.targets()
    drafts = [draft for target in targets for draft in target.drafts()]
    with disk.workspace(min(target.key for target in targets), drafts) as scratch:
        recipe = task.recipe(walk.digests(inputs))
        task.begin(recipe, scratch)
        with duck.reusing(scratch):
            task.build()
        if change := _change_since(recipe, task, inputs):
            # Drafts are dropped, but a table has committed under a receipt that is not true.
            for target in targets:
                if not target.drafts():
                    target.discard()
            raise EtlError(f"Its {change} while it was building. Run again.")
        receipt = task.stamp()
        # The output goes last: whoever sees it can rely on the by-products too.
        for target in reversed(targets):
            target.publish(receipt)


def _change_since(recipe: Recipe, task: "Task", inputs: list[luigi.Task]) -> str | None:
    return task.recipe(Walk().digests(inputs)).change_since(recipe)


def _restore_pruned(walk: Walk, inputs: list[luigi.Task]) -> bool:
    """A pruned file counts as complete until now, when a consumer needs to read it."""
    restored = False
    for needed in inputs:
        if has_receipts(needed) and needed.is_pruned():
            with _locked(needed):
                if needed.is_pruned():
                    _build(needed, walk, walk.judge(needed).inputs)
            restored = True
        elif not needed.output():
            # A task that only groups others stands for their files.
            restored |= _restore_pruned(walk, walk.judge(needed).inputs)
    return restored


def _digests(task: "Task") -> list[str | None]:
    return [receipt.digest if (receipt := t.receipt()) else None for t in task.targets()]
