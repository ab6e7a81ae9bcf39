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
from etl.engine import environment_guard, plain_tasks, validation
from etl.engine.definition import TaskDefinition, label, reader
from etl.engine.verdict import State, Verdict, known_change, production_receipts, stale_reason
from etl.storage.target import Target

T = TypeVar("T")

_Evaluation = Generator[luigi.Task, Verdict, Verdict]
_lookups: ContextVar[run.Memo | None] = ContextVar("look", default=None)


@contextlib.contextmanager
def caching_lookups() -> Iterator[None]:
    """Cache the results of `cached_lookup()` for a block. Nothing may be built in the block."""
    token = _lookups.set(_lookups.get() or run.Memo())
    try:
        with run.pinned():
            yield
    finally:
        _lookups.reset(token)


def cached_lookup(key: Hashable, compute: Callable[[], T]) -> T:
    """Return `compute()`, which is called once for each key in a `caching_lookups()` block.

    This lets many targets share one look-up, such as that of a warehouse's receipts.
    """
    memo = _lookups.get()
    return memo(key, compute) if memo else compute()


class Walk:
    """Evaluates the tasks of a graph, and caches each verdict until something upstream changes.

    Evaluating changes nothing and contacts no source.
    """

    def __init__(self, *, explain: bool = False) -> None:
        """With `explain`, the reasons are more precise, at the cost of more look-ups."""
        self.verdicts: dict[luigi.Task, Verdict] = {}
        self._explain = explain
        self._pending: set[luigi.Task] = set()
        self._consumers: dict[luigi.Task, set[luigi.Task]] = defaultdict(set)
        self._writers: dict[Hashable, luigi.Task] = {}
        self._conflicts: dict[luigi.Task, EtlError] = {}
        self._just_built: luigi.Task | None = None

    @classmethod
    def of_run(cls) -> Self:
        """Return the walk that the current run shares."""
        this_run = run.current()
        if not this_run.pid:
            # Outside a run, anything may have changed since the last call.
            return cls()
        return this_run.once(("walk", this_run.options.ignore_imports), cls)

    @classmethod
    def over(cls, *roots: luigi.Task) -> Self:
        """Return a new walk that has evaluated all tasks under the roots, or raise an error."""
        walk = cls(explain=True)
        with caching_lookups():
            for root in roots:
                walk.evaluate(root)
        for error in filter(None, map(walk.error_of, walk.verdicts)):
            raise error
        return walk

    def evaluate(self, task: luigi.Task) -> Verdict:
        """Return the task's verdict. It is evaluated again if the task it waited for has run."""
        verdict = self.verdicts.get(task)
        if verdict and verdict.is_done:
            return verdict
        with caching_lookups():
            evaluated_now = set() if verdict else self._evaluate_graph(task)
            verdict = self.verdicts[task]
            blocker = verdict.blocker or task
            if not verdict.is_done and blocker not in evaluated_now and self._has_changed(blocker):
                self.forget(*self._pending)
                self._evaluate_graph(task)
        return self.verdicts[task]

    def graph(self, root: luigi.Task) -> list[luigi.Task]:
        """Return the root and all tasks upstream of it, each after those that it requires."""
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
        """Return the error that keeps an evaluated task from running, if there is one."""
        return self.verdicts[task].error or self._conflicts.get(task)

    def digests(self, tasks: Iterable[luigi.Task]) -> dict[str, str]:
        """Return the digest of each task's outputs, by the task's label."""
        return {label(task): self.evaluate(task).digest for task in tasks}

    def producers(self, tasks: Iterable[luigi.Task]) -> Iterator[luigi.Task]:
        """Yield these tasks. After each that only groups other tasks, yield those too."""
        stack, seen = list(tasks)[::-1], set()
        while stack:
            if (task := stack.pop()) not in seen:
                seen.add(task)
                yield task
                if task in self.verdicts and not task.output():
                    stack += self.verdicts[task].inputs[::-1]

    def forget(self, *tasks: luigi.Task) -> None:
        """Drop the verdicts of these tasks, and of all tasks downstream."""
        stack = list(tasks)
        while stack:
            task = stack.pop()
            if self.verdicts.pop(task, None):
                self._pending.discard(task)
                stack += self._consumers.pop(task, ())

    def recheck_outputs(self, tasks: Iterable[luigi.Task]) -> None:
        """Forget those of these tasks whose outputs have changed since they were evaluated."""
        if known := [task for task in self.producers(tasks) if task in self.verdicts]:
            with caching_lookups():
                self.forget(*filter(self._has_changed, known))

    def recheck_tables(self, task: luigi.Task) -> None:
        """Forget the tasks, here or upstream, that read a table which has been loaded since."""

        def is_outdated(candidate: TaskDefinition) -> bool:
            reads = _table_reads(self.verdicts[candidate])
            return bool(observation.first_change(reads, reader(candidate)))

        if readers := self.evaluate(task).table_readers:
            with caching_lookups():
                self.forget(*filter(is_outdated, readers & self.verdicts.keys()))

    def accept(self, task: TaskDefinition) -> Verdict:
        """Mark a task that has just been built as complete, without checking its inputs again."""
        self.forget(task)
        self._just_built = task
        try:
            return self.evaluate(task)
        finally:
            self._just_built = None

    def needs_no_own_copy(self, task: TaskDefinition) -> bool:
        """Whether the environment has outputs of this task that production's could replace."""
        with caching_lookups():
            if not (environment.name() and any(target.is_own for target in task._targets())):
                return False
            verdict = self.evaluate(task)
            if verdict.error or not all(self.evaluate(needed).is_done for needed in verdict.inputs):
                return False
            receipts = production_receipts(task, self.digests(verdict.inputs))
        # An up-to-date copy that differs from production's is kept. It may have been forced.
        is_same = [r.digest for r in receipts] == [r and r.digest for r in verdict.receipts]
        return bool(receipts) and (is_same or not verdict.is_done)

    def _has_changed(self, task: luigi.Task) -> bool:
        """Whether the task has run, or its outputs have changed, since it was evaluated."""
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
        # Evaluating it again raises the same error, and stores it in the verdict.
        except Exception:
            return True

    def _evaluate_graph(self, root: luigi.Task) -> set[luigi.Task]:
        """Evaluate the root and all tasks upstream that have no verdict, and return those tasks."""
        # An explicit stack, because a chain of tasks may be deeper than Python's recursion limit.
        stack, evaluated = {root: self._evaluate(root)}, set()
        result: Verdict | None = None
        while stack:
            task, steps = next(reversed(stack.items()))
            try:
                needed = steps.send(result) if result else next(steps)
                if needed in stack:
                    raise EtlError(f"{label(needed)} requires itself, through {label(task)}.")
            except StopIteration as finished:
                result = finished.value
            # The error is this task's alone. Other branches of the graph can still run.
            except Exception as error:
                result = Verdict(State.WILL_RUN, error=validation.explain(task, error))
            else:
                self._consumers[needed].add(task)
                if not (result := self.verdicts.get(needed)):
                    stack[needed] = self._evaluate(needed)
                continue
            assert result
            self.verdicts[task] = result
            if not result.is_done:
                self._pending.add(task)
            evaluated.add(task)
            del stack[task]
        return evaluated

    def _evaluate(self, task: luigi.Task) -> _Evaluation:
        """Evaluate one task. This yields each task that it requires, and is sent its verdict."""
        if isinstance(task, TaskDefinition):
            return (yield from self._evaluate_etl_task(task))
        if isinstance(task, luigi.WrapperTask):
            verdict = yield from self._evaluate_inputs(task)
            verdict.digest = digest(self.digests(verdict.inputs)) if verdict.is_done else ""
            return verdict
        if task.complete():
            return Verdict(State.COMPLETE, digest=plain_tasks.outputs_digest(task))
        inputs = (yield from self._evaluate_inputs(task)).inputs
        reason = "missing"
        if environment_guard.is_barred(task):
            reason += ", and an environment runs no plain Luigi task"
        return Verdict(State.WILL_RUN, reason, inputs=inputs)

    def _evaluate_etl_task(self, task: TaskDefinition) -> _Evaluation:
        targets = task._targets()
        validation.require_valid(task, targets)
        self._check_for_shared_outputs(task, targets)
        if failures := task.failures():
            return Verdict(State.FAILED, failures[0], "failed", failures=failures)
        found = [target.receipt() for target in targets]
        receipts = [receipt for receipt in found if receipt]
        was_just_built, reason = task is self._just_built, None
        if len(receipts) < len(targets):
            reason = targets[found.index(None)].absence() if self._explain else "missing"
        elif receipts and not was_just_built:
            reason = stale_reason(task, receipts)

        verdict = yield from self._evaluate_inputs(task)
        verdict.receipts = found
        if task._has_freshness_checks:
            verdict.freshness_tasks |= {task}
        if receipts and not reason:
            verdict.rejections += task._rejected_inputs(receipts[0])
        inputs = {label(t): v.digest for t in verdict.inputs if (v := self.verdicts[t]).is_done}
        if receipts and not (reason or was_just_built):
            if verdict.is_done:
                reason = task._recipe(inputs).change_since(receipts[0].recipe)
            elif self._explain:
                reason = known_change(task, receipts[0], inputs)
        if reason:
            verdict.state, verdict.reason = State.WILL_RUN, reason
        elif verdict.failures and (task.isolated or task.collects_failures):
            verdict.state, verdict.reason = State.MAY_RUN, "an input failed"
        elif verdict.is_done:
            outputs = receipts[: len(flatten(task.output()))]
            verdict.digest = digest([receipt.digest for receipt in outputs] or inputs)
            if receipts:
                verdict.upstream_readers |= set(receipts[0].upstream_readers)
            if _table_reads(verdict):
                verdict.table_readers |= {task}
        return verdict

    def _evaluate_inputs(self, task: luigi.Task) -> _Evaluation:
        """Combine the verdicts of the required tasks and, once those are done, of `expand()`."""
        verdict, results = Verdict(State.COMPLETE), []
        for group in _groups_of_inputs(task):
            for needed in group:
                if not isinstance(needed, luigi.Task):
                    raise EtlError(f"{label(task)} requires {needed!r}, which is not a task.")
                result = yield needed
                results.append(result)
                verdict.inputs.append(needed)
                if verdict.is_done and not result.is_done:
                    verdict.state, verdict.reason = State.MAY_RUN, f"after {label(needed)}"
                    verdict.blocker = result.blocker or needed
            if not verdict.is_done:
                break
        verdict.failures = list(dict.fromkeys(text for r in results for text in r.failures))
        verdict.rejections = list(dict.fromkeys(text for r in results for text in r.rejections))
        verdict.table_readers = frozenset().union(*(r.table_readers for r in results))
        verdict.freshness_tasks = frozenset().union(*(r.freshness_tasks for r in results))
        verdict.upstream_readers = frozenset().union(*(r.upstream_readers for r in results))
        return verdict

    def _check_for_shared_outputs(self, task: TaskDefinition, targets: list[Target]) -> None:
        for target in targets:
            other = self._writers.setdefault(target.place, task)
            if label(other) != label(task):
                self._conflicts[task] = self._conflicts[other] = EtlError(
                    f"{label(other)} and {label(task)} both have the output {target}, and each "
                    "would overwrite the other's. Give them different outputs."
                )


def _groups_of_inputs(task: luigi.Task) -> Iterator[list[luigi.Task]]:
    """Yield the required tasks, and then those of `expand()`, which may read their outputs."""
    if isinstance(task, TaskDefinition):
        yield flatten([task.requires(), task._implied()])
        yield flatten(task.expand())
    else:
        yield flatten(task.requires())


def _table_reads(verdict: Verdict) -> list[dict[str, object]]:
    observed = verdict.receipt.observed if verdict.receipt else []
    return [read for read in observed if read["kind"] == "table"]
