"""Decides which tasks of a graph are complete, and why the others are not."""

import enum
from collections.abc import Callable, Generator, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeGuard, TypeVar

import luigi
from luigi.task import flatten

from etl.core import run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, digest, file_digest
from etl.core.targets import Target

if TYPE_CHECKING:
    from etl.core.task import Task

T = TypeVar("T")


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
    digest: str = ""
    inputs: list[luigi.Task] = field(default_factory=list)
    # The messages of isolated tasks that failed in this run, here or upstream.
    failures: list[str] = field(default_factory=list)

    @property
    def settled(self) -> bool:
        return self.state in (State.COMPLETE, State.FAILED)


_Judging = Generator[luigi.Task, Verdict, Verdict]
_walk: ContextVar["Walk | None"] = ContextVar("walk", default=None)


def once_per_walk(key: Hashable, compute: Callable[[], T]) -> T:
    """Lets many targets share one look-up, such as a warehouse's receipts."""
    walk = _walk.get()
    return walk.once(key, compute) if walk else compute()


def has_receipts(task: luigi.Task) -> TypeGuard["Task"]:
    return hasattr(task, "recipe")


def label(task: luigi.Task) -> str:
    return task.label if has_receipts(task) else str(task)


class Walk:
    """One look at a graph. It changes nothing, and remembers nothing for the next look.

    A quick walk stops at the first reason why a task is not complete. A thorough one visits all.
    """

    def __init__(self, *, thorough: bool = False) -> None:
        self.verdicts: dict[luigi.Task, Verdict] = {}
        self.once = run.Memo()
        self._thorough = thorough

    @classmethod
    def over(cls, *roots: luigi.Task) -> Self:
        """A thorough walk, with a verdict on every task below these."""
        walk = cls(thorough=True)
        for root in roots:
            walk.judge(root)
        return walk

    def judge(self, root: luigi.Task) -> Verdict:
        if root not in self.verdicts:
            token = _walk.set(self)
            try:
                with run.pinned():
                    self._descend(root)
            finally:
                _walk.reset(token)
        return self.verdicts[root]

    def digests(self, tasks: list[luigi.Task]) -> dict[str, str]:
        return {label(task): self.judge(task).digest for task in tasks}

    def _descend(self, root: luigi.Task) -> None:
        # An explicit stack, because a chain of tasks may be deeper than Python's recursion limit.
        stack = {root: self._judge(root)}
        answer: Verdict | None = None
        while stack:
            task, judging = next(reversed(stack.items()))
            try:
                needed = judging.send(answer) if answer else next(judging)
            except StopIteration as finished:
                answer = self.verdicts[task] = finished.value
                del stack[task]
                continue
            if needed in stack:
                raise EtlError(f"{label(needed)} requires itself, through {label(task)}.")
            answer = self.verdicts.get(needed)
            if answer is None:
                stack[needed] = self._judge(needed)

    def _judge(self, task: luigi.Task) -> _Judging:
        if has_receipts(task):
            return (yield from self._judge_ours(task))
        if isinstance(task, luigi.WrapperTask):
            verdict = yield from self._judge_inputs(task)
            verdict.digest = digest(self.digests(verdict.inputs)) if verdict.settled else ""
            return verdict
        if task.complete():
            return Verdict(State.COMPLETE, digest=digest([*map(_content, flatten(task.output()))]))
        inputs = (yield from self._judge_inputs(task)).inputs if self._thorough else []
        return Verdict(State.WILL_RUN, "missing", inputs=inputs)

    def _judge_ours(self, task: "Task") -> _Judging:
        if failures := task.failures():
            return Verdict(State.FAILED, failures[0], "failed", failures=failures)
        receipts: list[Receipt] = []
        reason = None
        for target in task.targets():
            if receipt := target.receipt():
                receipts.append(receipt)
                reason = reason or task.outdated(receipt)
            else:
                reason = reason or (target.absence() if self._thorough else "missing")
        if reason and not self._thorough:
            return Verdict(State.WILL_RUN, reason)

        verdict = yield from self._judge_inputs(task)
        if verdict.settled and not reason:
            inputs = self.digests(verdict.inputs)
            recipe = task.recipe(inputs)
            reason = next(filter(None, (recipe.change_since(r.recipe) for r in receipts)), None)
            outputs = receipts[: len(flatten(task.output()))]
            verdict.digest = digest([receipt.digest for receipt in outputs] or inputs)
        elif not reason and self._thorough:
            reason = self._changed_input(verdict.inputs, receipts)
        if reason:
            verdict.state, verdict.reason = State.WILL_RUN, reason
        elif verdict.failures and (task.isolated or task.collects_failures):
            verdict.state, verdict.reason = State.MAY_RUN, "an input failed"
        return verdict

    def _changed_input(self, inputs: list[luigi.Task], receipts: list[Receipt]) -> str | None:
        """A complete input that differs from the one used, while others are still to be built."""
        for name, now in self.digests([t for t in inputs if self.verdicts[t].settled]).items():
            if any(receipt.recipe.inputs.get(name, now) != now for receipt in receipts):
                return f"input {name} changed"
        return None

    def _judge_inputs(self, task: luigi.Task) -> _Judging:
        """Complete if all that the task requires is settled, and then all that it expands to."""
        verdict = Verdict(State.COMPLETE)
        for find_inputs in (task.requires, task.expand if has_receipts(task) else list):
            for needed in flatten(find_inputs()):
                answer = yield needed
                verdict.inputs.append(needed)
                verdict.failures += [f for f in answer.failures if f not in verdict.failures]
                if verdict.settled and not answer.settled:
                    verdict.state, verdict.reason = State.MAY_RUN, f"after {label(needed)}"
                    if not self._thorough:
                        break
            if not verdict.settled:
                break
        return verdict


def _content(target: luigi.Target) -> str:
    """The digest of a plain Luigi task's output. Of a remote one, only existence is known."""
    if isinstance(target, Target):
        return target.digest
    if not isinstance(target, luigi.LocalTarget) or not target.exists():
        return ""
    path = Path(target.path)
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        return digest({str(file.relative_to(path)): file_digest(file) for file in files})
    return file_digest(path)
