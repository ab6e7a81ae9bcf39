"""Which tasks and tables come before and after a table, from the receipts alone.

No pipeline's code is imported, so this tells how the data was really made.
"""

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.engine.definition import pipeline_of

_LAYERS = ("raw", "staged", "quarantine", "reports")
_MOST_CACHED = 200_000
# File times are coarse. A folder changed this recently may change again and keep its time.
_SETTLED_NS = 2 * 10**9

# A task's pipeline and its label. Two pipelines may have tasks of one name.
TaskId = tuple[str, str]


@dataclass(frozen=True)
class Output:
    """What a receipt says of a file, a table or a partition."""

    # The same as `Target.key`.
    key: str
    # Empty for a file.
    table: str
    task: TaskId
    # The labels of tasks, and the keys of outputs.
    inputs: tuple[str, ...]
    tables_read: tuple[str, ...]
    checks: Any

    @classmethod
    def of(cls, key: str, receipt: Receipt, table: str = "") -> Self:
        module, task_class, *_ = receipt.builder or ["", ""]
        # The receipt of a fetch has no label.
        label = receipt.recipe.task or f"{task_class}()"
        reads = (read for read in receipt.observed if read["kind"] in ("table", "table facts"))
        return cls(
            key,
            table,
            (pipeline_of(module), label),
            tuple(receipt.recipe.inputs),
            tuple(read.get("table", read["name"]) for read in reads),
            receipt.facts.get("checks"),
        )


@dataclass(frozen=True)
class Neighbours:
    """The tasks on one side of a table, and the next tables on that side."""

    # Class names, the nearest first.
    tasks: list[str]
    tables: list[str]


def family(label: str) -> str:
    """Return the class name in a task's label, such as `Load` for `Load(day=2026-01-01)`."""
    return label.partition("(")[0]


def file_outputs() -> list[Output]:
    """Return all file outputs in the data folder. An unchanged folder is not read again."""
    root, found, folders = str(data_dir()), [], list(_LAYERS)
    recent = time.time_ns() - _SETTLED_NS
    # Paths are strings here, because thousands of `Path` objects are slow to create.
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            # A receipt is renamed into place, which changes its folder's time.
            changed = os.stat(f"{root}/{folder}").st_mtime_ns  # noqa: PTH116
            read = _listing.__wrapped__ if changed > recent else _listing
            inner, outputs = read(root, folder, changed)
            folders += inner
            found += outputs
    return found


@functools.lru_cache(maxsize=_MOST_CACHED)
def _listing(root: str, folder: str, changed_ns: int) -> tuple[list[str], list[Output]]:
    """Return a folder's subfolders, and the outputs whose receipts are in it."""
    inner, outputs = [], []
    for entry in list(os.scandir(f"{root}/{folder}")):
        if entry.name.endswith(".receipt"):
            # The receipt of a raw folder is `.receipt`, and that of a file `.NAME.receipt`.
            key = f"{folder}/{entry.name[1 : -len('.receipt')]}".rstrip("/")
            with contextlib.suppress(OSError), open(entry, "rb") as file:  # noqa: PTH123
                if receipt := Receipt.from_json(file.read(), key):
                    outputs.append(Output.of(key, receipt))
        elif entry.is_dir(follow_symlinks=False) and entry.name != "_tables":
            inner.append(f"{folder}/{entry.name}")
    return inner, outputs


class Graph:
    """The dependencies between tasks, as their outputs' receipts record them."""

    def __init__(self, outputs: Iterable[Output]) -> None:
        self.outputs: dict[TaskId, list[Output]] = defaultdict(list)
        # A receipt names an input by a task's label or by an output's key. This has both.
        self._by_name: dict[str, TaskId] = {}
        self._tables_built: dict[TaskId, list[str]] = defaultdict(list)
        for output in outputs:
            self.outputs[output.task].append(output)
            self._by_name[output.key] = self._by_name[output.task[1]] = output.task
            if output.table:
                self._tables_built[output.task].append(output.table)
        self._inputs = {task: list(self._resolve(own[0])) for task, own in self.outputs.items()}

    def upstream(self, loads: Iterable[TaskId]) -> list[TaskId]:
        """Return these tasks, and those that make the files which they read."""

        def file_inputs(task: TaskId) -> list[TaskId]:
            return [each for each in self._inputs.get(task, ()) if each not in self._tables_built]

        return _reachable(loads, file_inputs)

    def before(self, table: str, upstream: Sequence[TaskId]) -> Neighbours:
        """Return the tasks that make a table, and the other tables that they read."""
        tables = {name for task in upstream for name in self._tables_used(task)}
        return Neighbours(_families(upstream), sorted(tables - {table}))

    def after(self, table: str) -> Neighbours:
        """Return the tasks that use a table, and the tables that they make."""
        readers = [
            task
            for task in self.outputs
            if table not in self._tables_built.get(task, ()) and table in self._tables_used(task)
        ]
        users = defaultdict(list)
        for task, inputs in self._inputs.items():
            for needed in inputs:
                users[needed].append(task)
        tasks = _reachable(readers, lambda task: [] if task in self._tables_built else users[task])
        tables = {name for task in tasks for name in self._tables_built.get(task, ())}
        return Neighbours(_families(tasks), sorted(tables - {table}))

    def _resolve(self, output: Output) -> Iterator[TaskId]:
        """Yield the task behind each of an output's inputs."""
        for name in output.inputs:
            in_same_pipeline = output.task[0], name
            if in_same_pipeline in self.outputs:
                yield in_same_pipeline
            elif name in self._by_name:
                yield self._by_name[name]
            # A plain Luigi task has no receipt.
            elif family(name).isidentifier():
                yield in_same_pipeline

    def _tables_used(self, task: TaskId) -> list[str]:
        """Return the tables that a task queried, and those that its required tasks build."""
        if task not in self.outputs:
            return []
        used = list(self.outputs[task][0].tables_read)
        for needed in self._inputs[task]:
            used += self._tables_built.get(needed, ())
        return used


def _reachable(start: Iterable[TaskId], step: Callable[[TaskId], Iterable[TaskId]]) -> list[TaskId]:
    """Return the tasks that `step` leads to from `start`, breadth first."""
    queue = list(dict.fromkeys(start))
    seen = set(queue)
    for task in queue:
        for other in step(task):
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return queue


def _families(tasks: Iterable[TaskId]) -> list[str]:
    return list(dict.fromkeys(family(label) for _, label in tasks))
