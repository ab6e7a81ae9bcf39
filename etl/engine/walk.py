"""Decides which tasks of a graph are complete, and why the others are not."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Self, TypeVar

import luigi
from luigi.task import flatten

from etl.core import environment, observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.engine import environment_guard, plain_tasks, validation
from etl.engine.definition import TaskDefinition, label, reader
from etl.engine.verdict import State, Verdict, foreseen_reason, own_reason, production_receipts
from etl.storage.target import Target

T = TypeVar("T")

_Judging = Generator[luigi.Task, Verdict, Verdict]
_look: ContextVar[run.Memo | None] = ContextVar("look", default=None)


@contextlib.contextmanager
def caching_lookups() -> Iterator[None]:
    """A block in which nothing is built, so that what was looked up once still holds."""
    token = _look.set(_look.get() or run.Memo())
    try:
        with run.pinned():
            yield
    finally:
        _look.reset(token)


def cached_lookup(key: Hashable, compute: Callable[[], T]) -> T:
    """Lets many targets share one look-up, such as of a warehouse's receipts."""
    memo = _look.get()
    return memo(key, compute) if memo else compute()


class Walk:
    """The verdicts on a graph. A task is judged once, and again only after a change that it needs.

    Judging changes nothing and contacts no source.
    """

    def __init__(self, *, explain: bool = False) -> None:
        """To `explain` why an output is missing costs a look-up for each."""
        self.verdicts: dict[luigi.Task, Verdict] = {}
        self._explain = explain
        self._unsettled: set[luigi.Task] = set()
        self._consumers: dict[luigi.Task, set[luigi.Task]] = defaultdict(set)
        self._writers: dict[Hashable, luigi.Task] = {}
        self._conflicts: dict[luigi.Task, EtlError] = {}
        self._just_built: luigi.Task | None = None

    @classmethod
    def of_run(cls) -> Self:
        this_run = run.current()
        # Outside a run, anything may have changed since the last question.
        return (
            this_run.once(("walk", this_run.options.ignore_imports), cls) if this_run.pid else cls()
        )

    @classmethod
    def over(cls, *roots: luigi.Task) -> Self:
        """A new walk, with a verdict on every task below these. Raises if one cannot be judged."""
        walk = cls(explain=True)
        with caching_lookups():
            for root in roots:
                walk.evaluate(root)
        for error in filter(None, map(walk.error_of, walk.verdicts)):
            raise error
        return walk

    def evaluate(self, task: luigi.Task) -> Verdict:
        """The verdict. That of an incomplete task is renewed if what it waited for has run."""
        verdict = self.verdicts.get(task)
        if verdict and verdict.is_done:
            return verdict
        with caching_lookups():
            judged_now = set() if verdict else self._descend(task)
            verdict = self.verdicts[task]
            blocker = verdict.blocker or task
            if not verdict.is_done and blocker not in judged_now and self._has_moved(blocker):
                self.forget(*self._unsettled)
                self._descend(task)
        return self.verdicts[task]

    def graph(self, root: luigi.Task) -> list[luigi.Task]:
        """The root and all tasks below it, each after those that it requires."""
        ordered: dict[luigi.Task, None] = {}
        stack, seen = [root], set()
        while stack:
            if (task := stack[-1]) in seen:
                ordered[stack.pop()] = None
            else:
                seen.add(task)
                stack += [
                    needed for needed in self.evaluate(task).inputs[::-1] if needed not in seen
                ]
        return list(ordered)

    def error_of(self, task: luigi.Task) -> BaseException | None:
        """Why a task that has been judged cannot run."""
        return self.verdicts[task].error or self._conflicts.get(task)

    def digests(self, tasks: Iterable[luigi.Task]) -> dict[str, str]:
        return {label(task): self.evaluate(task).digest for task in tasks}

    def producers(self, tasks: Iterable[luigi.Task]) -> Iterator[luigi.Task]:
        """These tasks, with each that only groups others followed by those."""
        stack, seen = list(tasks)[::-1], set()
        while stack:
            if (task := stack.pop()) not in seen:
                seen.add(task)
                yield task
                if task in self.verdicts and not task.output():
                    stack += self.verdicts[task].inputs[::-1]

    def forget(self, *tasks: luigi.Task) -> None:
        """Drop their verdicts, and those of all tasks downstream."""
        stack = list(tasks)
        while stack:
            task = stack.pop()
            if self.verdicts.pop(task, None):
                self._unsettled.discard(task)
                stack += self._consumers.pop(task, ())

    def recheck_outputs(self, tasks: Iterable[luigi.Task]) -> None:
        """Forget those of these tasks whose outputs someone else has changed."""
        if known := [task for task in self.producers(tasks) if task in self.verdicts]:
            with caching_lookups():
                self.forget(*filter(self._has_moved, known))

    def recheck_tables(self, task: luigi.Task) -> None:
        """Forget the tasks, here or upstream, that read a table which has been loaded since."""

        def is_outdated(candidate: TaskDefinition) -> bool:
            reads = _table_reads(self.verdicts[candidate].receipts)
            return bool(observation.first_change(reads, reader(candidate)))

        if readers := self.evaluate(task).table_readers:
            with caching_lookups():
                self.forget(*filter(is_outdated, readers & self.verdicts.keys()))

    def accept(self, task: TaskDefinition) -> Verdict:
        """Take a task that has just been built for complete, whatever has changed meanwhile."""
        self.forget(task)
        self._just_built = task
        try:
            return self.evaluate(task)
        finally:
            self._just_built = None

    def needs_no_own_copy(self, task: TaskDefinition) -> bool:
        """Whether an environment has outputs of this task that production's can stand in for."""
        with caching_lookups():
            if not (environment.name() and any(target.is_own for target in task._targets())):
                return False
            verdict = self.evaluate(task)
            if verdict.error or not all(self.evaluate(needed).is_done for needed in verdict.inputs):
                return False
            receipts = production_receipts(task, self.digests(verdict.inputs))
        # A sound copy may differ for a cause that cannot be observed, as when it was forced.
        is_same = [r.digest for r in receipts] == [r and r.digest for r in verdict.receipts]
        return bool(receipts) and (is_same or not verdict.is_done)

    def _has_moved(self, task: luigi.Task) -> bool:
        """Whether the task has run, or its outputs have changed, since it was judged."""
        verdict = self.verdicts[task]
        if verdict.error or isinstance(task, luigi.WrapperTask):
            return False
        try:
            if not isinstance(task, TaskDefinition):
                return (
                    plain_tasks.outputs_digest(task) if task.complete() else ""
                ) != verdict.digest
            if task.failures():
                return verdict.state is not State.FAILED
            return [target.receipt() for target in task._targets()] != verdict.receipts
        # Judging it again meets the same error, and keeps it.
        except Exception:
            return True

    def _descend(self, root: luigi.Task) -> set[luigi.Task]:
        """Judge the root and all below it that has no verdict, and return those tasks."""
        # An explicit stack, because a chain of tasks may be deeper than Python's recursion limit.
        stack, judged = {root: self._evaluate(root)}, set()
        answer: Verdict | None = None
        while stack:
            task, judging = next(reversed(stack.items()))
            try:
                needed = judging.send(answer) if answer else next(judging)
                if needed in stack:
                    raise EtlError(f"{label(needed)} requires itself, through {label(task)}.")
            except StopIteration as finished:
                answer = finished.value
            # The error is this task's alone. Other branches of the graph can still run.
            except Exception as error:
                answer = Verdict(State.WILL_RUN, error=validation.explain(task, error))
            else:
                self._consumers[needed].add(task)
                if not (answer := self.verdicts.get(needed)):
                    stack[needed] = self._evaluate(needed)
                continue
            assert answer
            self.verdicts[task] = answer
            if not answer.is_done:
                self._unsettled.add(task)
            judged.add(task)
            del stack[task]
        return judged

    def _evaluate(self, task: luigi.Task) -> _Judging:
        if isinstance(task, TaskDefinition):
            return (yield from self._evaluate_ours(task))
        if isinstance(task, luigi.WrapperTask):
            verdict = yield from self._evaluate_inputs(task)
            verdict.digest = digest(self.digests(verdict.inputs)) if verdict.is_done else ""
            return verdict
        if task.complete():
            return Verdict(State.COMPLETE, digest=plain_tasks.outputs_digest(task))
        inputs = (yield from self._evaluate_inputs(task)).inputs
        barred = (
            ", and an environment runs no plain Luigi task"
            if environment_guard.is_barred(task)
            else ""
        )
        return Verdict(State.WILL_RUN, f"missing{barred}", inputs=inputs)

    def _evaluate_ours(self, task: TaskDefinition) -> _Judging:
        targets = task._targets()
        validation.require_sound(task, targets)
        self._claim(task, targets)
        if failures := task.failures():
            return Verdict(State.FAILED, failures[0], "failed", failures=failures)
        found = [target.receipt() for target in targets]
        receipts = [receipt for receipt in found if receipt]
        is_trusted, reason = task is self._just_built, None
        if len(receipts) < len(targets):
            reason = targets[found.index(None)].absence() if self._explain else "missing"
        elif receipts and not is_trusted:
            reason = own_reason(task, receipts)

        verdict = yield from self._evaluate_inputs(task)
        verdict.receipts = found
        verdict.clock_checked |= frozenset([task] if task._has_freshness_checks else ())
        verdict.left_out += task._rejected_inputs(receipts[0]) if receipts and not reason else []
        inputs = {label(t): v.digest for t in verdict.inputs if (v := self.verdicts[t]).is_done}
        if receipts and not (reason or is_trusted):
            if verdict.is_done:
                reason = task._recipe(inputs).change_since(receipts[0].recipe)
            elif self._explain:
                reason = foreseen_reason(task, receipts[0], inputs)
        if reason:
            verdict.state, verdict.reason = State.WILL_RUN, reason
        elif verdict.failures and (task.isolated or task.collects_failures):
            verdict.state, verdict.reason = State.MAY_RUN, "an input failed"
        elif verdict.is_done:
            outputs = receipts[: len(flatten(task.output()))]
            verdict.digest = digest([receipt.digest for receipt in outputs] or inputs)
            verdict.upstream_readers |= frozenset(receipts[0].upstream_readers if receipts else ())
            verdict.table_readers |= frozenset([task] if _table_reads(found) else ())
        return verdict

    def _evaluate_inputs(self, task: luigi.Task) -> _Judging:
        """Complete if all that the task requires is settled, and then all that it expands to."""
        verdict, answers = Verdict(State.COMPLETE), []
        implied: Callable[[], object] = list
        expand: Callable[[], object] = list
        if isinstance(task, TaskDefinition):
            implied, expand = task._implied, task.expand
        for find_inputs in (lambda: [task.requires(), implied()], expand):
            for needed in flatten(find_inputs()):
                if not isinstance(needed, luigi.Task):
                    raise EtlError(f"{label(task)} requires {needed!r}, which is not a task.")
                answers.append(answer := (yield needed))
                verdict.inputs.append(needed)
                if verdict.is_done and not answer.is_done:
                    verdict.state, verdict.reason = State.MAY_RUN, f"after {label(needed)}"
                    verdict.blocker = answer.blocker or needed
            if not verdict.is_done:
                break
        verdict.failures = list(dict.fromkeys(f for answer in answers for f in answer.failures))
        verdict.left_out = list(dict.fromkeys(t for answer in answers for t in answer.left_out))
        verdict.table_readers = frozenset().union(*(a.table_readers for a in answers))
        verdict.clock_checked = frozenset().union(*(a.clock_checked for a in answers))
        verdict.upstream_readers = frozenset().union(*(a.upstream_readers for a in answers))
        return verdict

    def _claim(self, task: TaskDefinition, targets: list[Target]) -> None:
        for target in targets:
            other = self._writers.setdefault(target.place, task)
            if label(other) != label(task):
                self._conflicts[task] = self._conflicts[other] = EtlError(
                    f"{label(other)} and {label(task)} both have the output {target}, and each "
                    "would overwrite the other's. Give them different outputs."
                )


def _table_reads(receipts: list[Receipt | None]) -> list[dict[str, object]]:
    observed = receipts[0].observed if receipts and receipts[0] else []
    return [read for read in observed if read["kind"] == "table"]
