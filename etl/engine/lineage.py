"""What a task's rows are made from: the raw data, and the code and settings on the way."""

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

# For each class of task on the way: its code's digest, its settings' digests and what it observed.
Definition = dict[str, dict[str, Any]]


def feeders(task: luigi.Task, walk: Walk) -> list[luigi.Task]:
    """The tasks whose files go into this one's output: up to a fetch, and not past a table."""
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
            stack += [] if is_source(needed) else walk.evaluate(needed).inputs
    return list(found)


def is_source(task: luigi.Task) -> bool:
    """Whether it is a fetch, or a plain Luigi task, of which no more is known."""
    if isinstance(task, TaskDefinition):
        return not task._is_observed
    return not isinstance(task, luigi.WrapperTask)


def raw_targets(task: TaskDefinition, walk: Walk) -> list[OnDisk]:
    """The editions and the batches that its output is made from."""
    tasks = [task, *feeders(task, walk)]
    targets = flatten([[needed.output() for needed in tasks[1:]]])
    targets += flatten([each.reads() for each in tasks if isinstance(each, TaskDefinition)])
    raw = (t for t in targets if isinstance(t, OnDisk) and t.key.startswith("raw/"))
    return list({target.key: target for target in raw}.values())


def definition(task: TaskDefinition, receipt: Receipt, walk: Walk) -> Definition:
    """All but the data that decided the output that has this receipt."""
    found = {}
    for each in _one_of_each_class(task, lambda each: walk.evaluate(each).inputs):
        for own in [receipt] if each is task else filter(None, walk.evaluate(each).receipts[:1]):
            observed = [read for read in own.observed if read["kind"] in ("setting", "file")]
            recipe = own.recipe
            found[each.task_family] = {
                "code": recipe.code,
                "settings": recipe.settings,
                "observed": observed,
            }
    return found


def logic_digest(task_label: str, found: Definition) -> str:
    """Changes with the code and the settings. Files other than queries count as data."""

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
    """The same definition for a task with other parameters, on which settings may depend."""
    return {
        each.task_family: found[each.task_family] | {"settings": each._recipe({}).settings}
        for each in _one_of_each_class(task, _known_inputs)
        if each.task_family in found
    }


def may_be_redefined(task: TaskDefinition, earlier: Definition) -> bool:
    """Whether a part of the definition has changed. It takes no receipt and few tasks to tell."""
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
        # So may `depends_on()`.
        except Exception:
            return True
    return task.task_family not in earlier


def is_named_by(option: str, task: TaskDefinition, walk: Walk) -> bool:
    """Whether a run option that lists tasks names this one, or a class of task upstream."""
    named = getattr(run.current().options, option)
    upstream = walk.graph(task) if named else []
    return any(each.task_family in named for each in upstream)


def _known_inputs(task: luigi.Task) -> list[luigi.Task]:
    found: list[luigi.Task] = flatten(task.requires())
    # `expand()` may need files that are not there.
    with contextlib.suppress(Exception):
        found += flatten(task.expand()) if isinstance(task, TaskDefinition) else []
    return found


def _one_of_each_class(
    root: TaskDefinition, inputs: Callable[[luigi.Task], list[luigi.Task]]
) -> Iterator[TaskDefinition]:
    queue: list[luigi.Task] = [root]
    seen = {root.task_family}
    for task in queue:
        if isinstance(task, TaskDefinition):
            yield task
        for needed in inputs(task):
            if needed.task_family not in seen and not is_source(needed):
                seen.add(needed.task_family)
                queue.append(needed)
