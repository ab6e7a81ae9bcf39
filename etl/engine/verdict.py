"""The result of evaluating a task: whether it is complete, and if not, why."""

import contextlib
import enum
from dataclasses import dataclass, field, replace
from datetime import timedelta

import luigi

from etl.core import observation, run
from etl.core.receipt import Receipt
from etl.core.task_code import code_of
from etl.engine.definition import TaskDefinition, reader

# Hosts that share a data folder disagree a little on the time. A receipt from further in the future
# than this was written by a wrong clock.
_CLOCK_SLACK = timedelta(minutes=10)


class State(enum.StrEnum):
    COMPLETE = "complete"
    # An isolated task that failed in this run. The tasks that require it go on without it.
    FAILED = "failed"
    WILL_RUN = "will run"
    # It has to run only if a required task's output comes out different.
    MAY_RUN = "may run"


@dataclass
class Verdict:
    """What a `Walk` has found out about one task."""

    state: State
    reason: str = ""
    # The digest of its outputs, for the receipts of the tasks that require it.
    digest: str = ""
    inputs: list[luigi.Task] = field(default_factory=list)
    # The messages of isolated tasks that failed in this run, here or upstream.
    failures: list[str] = field(default_factory=list)
    # The messages about inputs that were rejected, here or upstream.
    rejections: list[str] = field(default_factory=list)
    # The error that evaluating it raised.
    error: BaseException | None = None
    # The receipts of its outputs and by-products. None for each that is missing.
    receipts: list[Receipt | None] = field(default_factory=list)
    # If it is not done: a task upstream that has to run first.
    blocker: luigi.Task | None = None
    # The tasks, here or upstream, that read a table. A load later in the run may outdate them.
    table_readers: frozenset[TaskDefinition] = frozenset()
    # The tasks, here or upstream, that have a freshness check.
    freshness_tasks: frozenset[TaskDefinition] = frozenset()
    # See `Receipt.upstream_readers`.
    upstream_readers: frozenset[str] = frozenset()

    @property
    def receipt(self) -> Receipt | None:
        """The receipt of the task's first output."""
        return self.receipts[0] if self.receipts else None

    @property
    def is_done(self) -> bool:
        """Whether tasks that require it can run: it is complete, or is isolated and has failed."""
        return self.state in (State.COMPLETE, State.FAILED)


def stale_reason(task: TaskDefinition, receipts: list[Receipt]) -> str | None:
    """Return why the task is stale, leaving aside the tasks that it requires, or None."""
    receipt, this_run = receipts[0], run.current()
    age = this_run.started - receipt.built_at
    from_the_future = receipt.built_at > this_run.now() + _CLOCK_SLACK
    if task.is_forced and (age > timedelta(0) or from_the_future):
        return "forced"
    max_age = None if receipt.facts.get("final") or run.is_offline() else task.max_age()
    if max_age is not None and (age > max_age or from_the_future):
        return "expired"
    if task._is_observed and receipt.recipe.code != code_of(type(task)).digest:
        return "code changed"
    must_be_of_one_build = task._is_observed or not run.is_offline()
    if must_be_of_one_build and any(other.built_at != receipt.built_at for other in receipts):
        return "its outputs are from different builds"
    if receipt.observed and (change := observation.first_change(receipt.observed, reader(task))):
        return change
    # A rebuild from the raw layer gets no new data, so it could not finish anything.
    return None if this_run.options.ignore_imports else task._unfinished(receipt)


def production_receipts(task: TaskDefinition, inputs: dict[str, str]) -> list[Receipt]:
    """Return production's receipts if its outputs are up to date for this code and these inputs."""
    found = [target.production_receipt() for target in task._targets()]
    receipts = [receipt for receipt in found if receipt]
    if len(receipts) < len(found) or stale_reason(task, receipts):
        return []
    return [] if task._recipe(inputs).change_since(receipts[0].recipe) else receipts


def known_change(task: TaskDefinition, receipt: Receipt, done: dict[str, str]) -> str | None:
    """Return a change that is already certain while some required tasks have yet to run.

    `done` has the digests of the required tasks that are done.
    """
    known = {name: now for name, now in done.items() if name in receipt.recipe.inputs}
    # `depends_on()` may need the outputs that are still to be built.
    with contextlib.suppress(Exception):
        if task._is_observed:
            recipe = replace(task._recipe({}), inputs=receipt.recipe.inputs | known)
            return recipe.change_since(receipt.recipe)
    return None
