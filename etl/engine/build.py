"""Builds one task: lock its outputs, evaluate it again, compute, check and publish."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import luigi
from luigi.task import flatten

from etl.core import connections, environment, events, memory, observation, run
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.observation import BuildScope, Observation, Recording
from etl.core.receipt import Receipt
from etl.core.settings import Section
from etl.core.source_code import importable_name
from etl.core.task_code import code_of
from etl.engine import (
    deferred_failures,
    environment_guard,
    lineage,
    project_files,
    task_logs,
    validation,
)
from etl.engine.definition import Build, BuildInstead, TaskDefinition, label, reader
from etl.engine.error_text import summary
from etl.engine.luigi_events import report_failure
from etl.engine.verdict import State, Verdict
from etl.engine.walk import Walk, caching_lookups
from etl.storage import disk, retries, run_notes
from etl.storage.files import File
from etl.storage.raw import Raw
from etl.storage.target import OnDisk, Target, building

T = TypeVar("T")

_PROCESS_STARTERS = ("ProcessPoolExecutor", "Pool", "Process", "Parallel")


def execute(task: TaskDefinition) -> None:
    """Build a task whose turn has come, unless it turns out to be up to date."""

    def bring_up_to_date() -> tuple[events.Status, list[str]]:
        return with_last_good_editions(task, lambda: _build_if_needed(task, Walk.of_run()))

    began = time.perf_counter()
    events.emit(events.TaskStarted(task, _cached_reason(task, Walk.of_run())))
    try:
        with task_logs.capturing(task), connections.keeping():
            status, failures = memory.retrying(bring_up_to_date, label(task))
    except Exception as error:
        cause = validation.explain(task, error)
        report_failure(task, cause, time.perf_counter() - began)
        if not (task.isolated and run.current().collecting):
            raise cause from cause.__cause__
        run_notes.record(task.task_id, [f"{label(task)}: {summary(cause)}"])
        if task.is_forced and not run.is_offline():
            retries.add(task.task_id, label(task))
        return
    if status != "skipped":
        retries.discard(task.task_id)
    events.emit(events.TaskFinished(task, status, time.perf_counter() - began, task.facts))
    deferred_failures.raise_due(task, failures)
    if failures and task.isolated:
        run_notes.record(task.task_id, failures)


def catch_up(root: luigi.Task) -> bool:
    """Rebuild the tasks under `root` that went stale after their turn. Return whether it is done.

    Luigi runs each task at most once in a run. But a report may read a whole table, and a partition
    that it does not require may be loaded after it.
    """
    walk = Walk.of_run()
    walk.recheck_tables(root)
    stack, tried = [root], set()
    while stack:
        task = stack[-1]
        verdict = walk.evaluate(task)
        is_ours = isinstance(task, TaskDefinition | luigi.WrapperTask)
        if verdict.is_done or task in tried or not is_ours or walk.error_of(task):
            tried.add(stack.pop())
            continue
        waiting = [needed for needed in verdict.inputs if not walk.evaluate(needed).is_done]
        if waiting and tried.isdisjoint(waiting):
            stack += waiting
            continue
        tried.add(stack.pop())
        if not waiting and isinstance(task, TaskDefinition):
            execute(task)
    return walk.evaluate(root).is_done


@contextlib.contextmanager
def computed(task: TaskDefinition) -> Iterator[Receipt]:
    """Run a task's build as if it were forced, and yield its receipt. The caller publishes it."""
    walk, this_run = Walk.of_run(), run.current()
    # Twice, because `expand()` can be called only once the required tasks are complete.
    for _ in range(2):
        for needed in walk.evaluate(task).inputs:
            catch_up(needed)
    task._facts = {}
    options, targets = this_run.options, task._targets()
    with _locked(targets):
        _require_runnable(walk, task)
        this_run.options = replace(options, force=[task.task_family])
        try:
            with _built(task, targets, walk) as receipt:
                yield receipt
        finally:
            this_run.options = options


def with_last_good_editions(task: TaskDefinition, attempt: Callable[[], T]) -> T:
    """Call `attempt`. If it fails in an offline run, retry with the last editions that loaded."""
    walk = Walk.of_run()
    try:
        return attempt()
    except EtlError as failure:
        # An environment has to show the failure that production would have.
        is_final = isinstance(failure, memory.OutOfMemory) or not run.current().options.offline
        if is_final or not _use_last_good_editions(task, walk, failure):
            raise
    for needed in walk.evaluate(task).inputs:
        catch_up(needed)
    return attempt()


def _use_last_good_editions(task: TaskDefinition, walk: Walk, failure: EtlError) -> bool:
    """Switch the rest of the run to the last editions that loaded. Return whether any changed."""
    editions = [raw for raw in lineage.raw_targets(task, walk) if isinstance(raw, Raw)]
    replaced = [raw for raw in editions if raw.use_last_loaded()]
    for raw in replaced:
        log.warning(
            "%s fails on the newest edition of %s, and uses the last good one, %s. %s",
            *(label(task), raw, raw.path.name, failure),
        )
    if replaced:
        walk.forget(*filter(lineage.is_source, lineage.feeders(task, walk)))
    return bool(replaced)


def _build_if_needed(task: TaskDefinition, walk: Walk) -> tuple[events.Status, list[str]]:
    """Return what became of the task, and the messages of isolated tasks that failed upstream."""
    task._facts = {}
    targets = task._targets()
    announced = _cached_reason(task, walk)
    try:
        with _locked(targets):
            # Another process may have built it meanwhile, or its inputs came out the same.
            walk.forget(task)
            with caching_lookups():
                walk.recheck_outputs(walk.evaluate(task).inputs)
                verdict = _require_runnable(walk, task)
            if (reason := _cached_reason(task, walk)) != announced:
                events.emit(events.TaskReasonChanged(task, reason))
            if verdict.state is not State.WILL_RUN or (verdict.failures and task.isolated):
                if verdict.is_done and verdict.receipt:
                    task._confirm(verdict.receipt)
                return "skipped", verdict.failures
            if _drop_own_copy(task, walk):
                return "skipped", verdict.failures
            with _built(task, targets, walk) as receipt:
                task._publish(targets, receipt)
            after = walk.accept(task)
    except BuildInstead as instead:
        instead.build()
        after = walk.accept(task)
    status: events.Status = "unchanged" if _digests(after) == _digests(verdict) else "built"
    return status, verdict.failures


def _cached_reason(task: TaskDefinition, walk: Walk) -> str:
    verdict = walk.verdicts.get(task)
    return verdict.reason if verdict and verdict.state is State.WILL_RUN else ""


def return_to_production(task: TaskDefinition, walk: Walk) -> None:
    """Drop the environment's outputs of this task if production's are up to date."""
    if walk.needs_no_own_copy(task):
        with _locked(task._targets()):
            walk.forget(task)
            _drop_own_copy(task, walk)


def _drop_own_copy(task: TaskDefinition, walk: Walk) -> bool:
    if not walk.needs_no_own_copy(task):
        return False
    task._drop_from_environment()
    walk.forget(task)
    log.info("dropped   the environment's copy of %s: production's is up to date", label(task))
    return True


def _digests(verdict: Verdict) -> list[str | None]:
    return [receipt.digest if receipt else None for receipt in verdict.receipts]


def _locked(targets: list[Target]) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        for target in sorted(targets, key=lambda target: target.key):
            stack.enter_context(disk.lock(target.key))
            target.wait_for_writes()
        return stack.pop_all()


def _require_runnable(walk: Walk, task: TaskDefinition) -> Verdict:
    """Return the task's verdict. Raise if it has an error, or if a required task is not done."""
    verdict = walk.evaluate(task)
    if error := walk.error_of(task):
        raise error
    for needed in verdict.inputs:
        if not (found := walk.evaluate(needed)).is_done:
            raise walk.error_of(needed) or EtlError(
                f"{label(needed)} went out of date during this run ({found.reason}), "
                "by an edit or another run. Run again."
            )
    return verdict


@contextlib.contextmanager
def _built(task: TaskDefinition, targets: list[Target], walk: Walk) -> Iterator[Receipt]:
    """Compute the outputs and yield their receipt. The drafts last until the block ends."""
    verdict = walk.evaluate(task)
    if _restore_pruned(walk, verdict.inputs):
        verdict = walk.evaluate(task)
    if environment.name():
        task._prepare_in_environment()
    drafts = [draft for target in targets for draft in target.drafts()]
    key = min(target.key for target in targets)
    with disk.workspace(key, drafts) as scratch, environment_guard.guarding(task):
        with caching_lookups():
            task._build = Build(task._recipe(walk.digests(verdict.inputs)), scratch)
        reads = _compute(task, targets, walk, verdict.inputs)
        walk.recheck_outputs(verdict.inputs)
        with caching_lookups():
            recipe = task._recipe(walk.digests(verdict.inputs))
            if change := recipe.change_since(task._build.recipe):
                raise EtlError(f"Its {change} while it was building. Run again.")
            receipt = _make_receipt(task, reads, verdict)
        yield receipt


def _compute(
    task: TaskDefinition, targets: list[Target], walk: Walk, inputs: list[luigi.Task]
) -> list[Observation]:
    """Run `build()` and the checks, and return the inputs that they were seen to read."""
    if not task._is_observed:
        _call_build(task, targets, None)
        return []
    code = code_of(type(task))
    versions = project_files.versions(project_files.named_in_code(code))
    recording = Recording(functools.partial(_build_scope, task, targets, walk, inputs))
    # The reads of a child process cannot be observed, so every setting that it might read counts.
    if not code.names.isdisjoint(_PROCESS_STARTERS):
        with observation.recording(recording):
            for section in (cls for cls in code.settings if issubclass(cls, Section)):
                section.load().model_dump()
    _call_build(task, targets, recording)

    def inputs_among(reads: Iterable[Observation]) -> list[Observation]:
        return [as_input for read in reads if (as_input := read.as_input_of(recording.scope))]

    # If a file that the code names has changed during the build, the build wrote it.
    named = [
        read for read, now in project_files.versions(versions).items() if now == versions[read]
    ]
    direct = inputs_among(recording.read.values())
    # Only files are checked. Tables may be loaded throughout the run, which `catch_up()` handles.
    files = [read.stored() for read in direct if read.kind == "file"]
    if files and (change := observation.first_change(files, reader(task))):
        raise EtlError(f"Its {change} while it was building. Run again.")
    return [*inputs_among([*named, *observation.remembered_by(code.statements)]), *direct]


def _call_build(task: TaskDefinition, targets: list[Target], recording: Recording | None) -> None:
    with building(targets), observation.recording(recording):
        task._compute()
    for target in targets:
        if isinstance(target, OnDisk):
            target.require_written()


def _build_scope(
    task: TaskDefinition,
    targets: list[Target],
    walk: Walk,
    inputs: list[luigi.Task],
    written: set[str],
) -> BuildScope:
    required = flatten([needed.output() for needed in walk.producers(inputs)])
    return BuildScope(reader(task), [*targets], required, written, task._period())


def _make_receipt(task: TaskDefinition, reads: list[Observation], verdict: Verdict) -> Receipt:
    reads = [*map(Observation.of, task._build.inherited), *reads]
    latest = {str(read): read for read in reads}.values()
    readers = verdict.upstream_readers.union(*(read.upstream_readers() for read in latest))
    if any(read.kind == "table" for read in latest):
        readers |= {label(task)}
    return Receipt(
        task._build.recipe,
        run.current().now(),
        task.facts,
        builder=[
            importable_name(task.task_module),
            task.task_family,
            task.to_str_params(True, True),
        ],
        observed=[read.stored() for read in latest],
        upstream_readers=sorted(readers),
    )


def _restore_pruned(walk: Walk, inputs: list[luigi.Task]) -> bool:
    """Rebuild the inputs whose files were pruned, and return whether there were any.

    A pruned file counts as complete until a task needs to read it.
    """

    def is_pruned(task: luigi.Task) -> bool:
        return any(type(file) is File and file.is_pruned for file in flatten(task.output()))

    found = False
    for needed in list(walk.producers(inputs)):
        receipts = walk.evaluate(needed).receipts
        if isinstance(needed, TaskDefinition) and any(r and "pruned" in r.stored for r in receipts):
            with _locked(targets := needed._targets()):
                if is_pruned(needed):
                    needed._facts = {}
                    with _built(needed, targets, walk) as receipt:
                        needed._publish(targets, receipt)
                walk.accept(needed)
            found = True
    return found
