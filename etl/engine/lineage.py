"""Finds what a task's output is made from: the raw data, and the code and settings on the way."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import luigi
from luigi.task import flatten

from etl.core import observation, run
from etl.core.digests import digest
from etl.core.receipt import Receipt
from etl.core.task_code import code_of
from etl.engine.definition import TaskDefinition, reader
from etl.engine.walk import Walk
from etl.storage.target import OnDisk, Target

# By class of task: its code's digest, its settings' digests and what it observed.
Definition = dict[str, dict[str, Any]]


def feeders(task: luigi.Task, walk: Walk) -> list[luigi.Task]:
    """Return the tasks upstream whose files go into this task. Stops at fetches and at tables."""
    found: dict[luigi.Task, None] = {}
    stack = list(walk.evaluate(task).inputs)
    while stack:
        needed = stack.pop()
        is_table = any(
            isinstance(target, Target) and not isinstance(target, OnDisk)
            for target in flatten(needed.output())
        )
        if needed not in found and not is_table:
            found[needed] = None
            if not is_source(needed):
                stack += walk.evaluate(needed).inputs
    return list(found)


def is_source(task: luigi.Task) -> bool:
    """Whether the task is a fetch or a plain Luigi task. Lineage ends at both."""
    if isinstance(task, TaskDefinition):
        return not task._is_observed
    return not isinstance(task, luigi.WrapperTask)


def raw_targets(task: TaskDefinition, walk: Walk) -> list[OnDisk]:
    """Return the editions and the batches that the task's output is made from."""
    upstream = feeders(task, walk)
    targets = flatten([needed.output() for needed in upstream])
    targets += flatten(
        [each.reads() for each in [task, *upstream] if isinstance(each, TaskDefinition)]
    )
    raw = (t for t in targets if isinstance(t, OnDisk) and t.key.startswith("raw/"))
    return list({target.key: target for target in raw}.values())


def definition(task: TaskDefinition, receipt: Receipt, walk: Walk) -> Definition:
    """Return the code, settings and project files behind an output, by class of task."""
    found = {}
    for each in _one_of_each_class(task, lambda each: walk.evaluate(each).inputs):
        own = receipt if each is task else walk.evaluate(each).receipt
        if own:
            found[each.task_family] = {
                "code": own.recipe.code,
                "settings": own.recipe.settings,
                "observed": [read for read in own.observed if read["kind"] in ("setting", "file")],
            }
    return found


def logic_digest(task_label: str, found: Definition) -> str:
    """Return a digest of a definition's code, settings and .sql files. Other files are data."""

    def is_logic(read: Mapping[str, Any]) -> bool:
        return bool(read["kind"] == "setting" or read["name"].endswith(".sql"))

    parts = {
        family: [
            own["code"],
            own["settings"],
            [r["digest"] for r in own["observed"] if is_logic(r)],
        ]
        for family, own in found.items()
    }
    return digest([task_label, parts])


def definition_of_sibling(task: TaskDefinition, found: Definition) -> Definition:
    """Adapt a definition to a task of the same class. Its settings may depend on its parameters."""
    return {
        each.task_family: found[each.task_family] | {"settings": each._recipe({}).settings}
        for each in _one_of_each_class(task, _known_inputs)
        if each.task_family in found
    }


def may_be_redefined(task: TaskDefinition, earlier: Definition) -> bool:
    """Whether any part of the definition has changed. This reads no receipts, so it is quick."""
    for each in _one_of_each_class(task, _known_inputs):
        if not (own := earlier.get(each.task_family)):
            continue
        if code_of(type(each)).digest != own["code"]:
            return True
        if observation.first_change(own["observed"], reader(each)):
            return True
        try:
            if each._recipe({}).settings != own["settings"]:
                return True
        # `depends_on()` may need files that are not there.
        except Exception:
            return True
    return task.task_family not in earlier


def is_named_by(option: str, task: TaskDefinition, walk: Walk) -> bool:
    """Whether a run option that lists tasks names this one, or a class of task upstream."""
    named = getattr(run.current().options, option)
    upstream = walk.graph(task) if named else []
    return any(each.task_family in named for each in upstream)


def _known_inputs(task: luigi.Task) -> list[luigi.Task]:
    """Return the tasks that a task requires, without evaluating them."""
    found: list[luigi.Task] = flatten(task.requires())
    if isinstance(task, TaskDefinition):
        # `expand()` may need files that are not there.
        with contextlib.suppress(Exception):
            found += flatten(task.expand())
    return found


def _one_of_each_class(
    root: TaskDefinition, inputs: Callable[[luigi.Task], list[luigi.Task]]
) -> Iterator[TaskDefinition]:
    """Yield the root and one task of each class upstream, stopping at sources."""
    queue: list[luigi.Task] = [root]
    seen = {root.task_family}
    for task in queue:
        if isinstance(task, TaskDefinition):
            yield task
        for needed in inputs(task):
            if needed.task_family not in seen and not is_source(needed):
                seen.add(needed.task_family)
                queue.append(needed)
