"""What is known of a task once it has been judged, and the reasons why one is out of date."""

import contextlib
import enum
from dataclasses import dataclass, field, replace
from datetime import timedelta

import luigi

from etl.core import observation, run
from etl.core.receipt import Receipt
from etl.core.task_code import code_of
from etl.engine.definition import TaskDefinition, reader

# Hosts that share a data folder disagree a little on the time. Beyond this, a clock was wrong.
_CLOCK_SLACK = timedelta(minutes=10)


class State(enum.StrEnum):
    COMPLETE = "complete"
    # An isolated task that failed in this run. Those that require it go on without it.
    FAILED = "failed"
    WILL_RUN = "will run"
    # Whether it runs depends on what an input comes out as.
    MAY_RUN = "may run"


@dataclass
class Verdict:
    state: State
    reason: str = ""
    # Of its outputs, for the receipts of the tasks that require it.
    digest: str = ""
    inputs: list[luigi.Task] = field(default_factory=list)
    # The messages of isolated tasks that failed in this run, here or upstream.
    failures: list[str] = field(default_factory=list)
    # What tasks have published their outputs without, here or upstream.
    left_out: list[str] = field(default_factory=list)
    # Why it could not be judged.
    error: BaseException | None = None
    # Of its outputs and by-products, as they were found.
    receipts: list[Receipt | None] = field(default_factory=list)
    # If it is not settled: a task upstream that has to run first.
    blocker: luigi.Task | None = None
    # The tasks, here or upstream, that read a table. A load later in the run may outdate them.
    table_readers: frozenset[TaskDefinition] = frozenset()
    # The tasks, here or upstream, with a check that time alone can break.
    clock_checked: frozenset[TaskDefinition] = frozenset()
    # See `Receipt.upstream_readers`.
    upstream_readers: frozenset[str] = frozenset()

    @property
    def is_done(self) -> bool:
        return self.state in (State.COMPLETE, State.FAILED)


def own_reason(task: TaskDefinition, receipts: list[Receipt]) -> str | None:
    """A reason to rebuild that holds whatever the required tasks come out as."""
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
    change = observation.first_change(receipt.observed, reader(task)) if receipt.observed else None
    # A rebuild from the raw layer could finish nothing more.
    return change or (None if this_run.options.ignore_imports else task._unfinished(receipt))


def production_receipts(task: TaskDefinition, inputs: dict[str, str]) -> list[Receipt]:
    """Those of production's outputs, if they are what this code would make of these inputs."""
    found = [target.production_receipt() for target in task._targets()]
    receipts = [receipt for receipt in found if receipt]
    if len(receipts) < len(found) or own_reason(task, receipts):
        return []
    return [] if task._recipe(inputs).change_since(receipts[0].recipe) else receipts


def foreseen_reason(task: TaskDefinition, receipt: Receipt, settled: dict[str, str]) -> str | None:
    """What has changed already, while some required tasks have yet to run."""
    known = {name: now for name, now in settled.items() if name in receipt.recipe.inputs}
    # `depends_on()` may need the outputs that are still to be built.
    with contextlib.suppress(Exception):
        if task._is_observed:
            recipe = replace(task._recipe({}), inputs=receipt.recipe.inputs | known)
            return recipe.change_since(receipt.recipe)
    return None
