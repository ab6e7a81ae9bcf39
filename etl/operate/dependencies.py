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
# File times are coarse. A folder that changed this lately may change again and keep its time.
_SETTLED_NS = 2 * 10**9

# A task's pipeline and its label. Two pipelines may have tasks of one name.
TaskId = tuple[str, str]


@dataclass(frozen=True)
class Output:
    """What a receipt says of a file, a table or a partition."""

    # As `Target.key` spells it.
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
    """On one side of a table, up to the next tables."""

    # Classes of task, the nearest first.
    tasks: list[str]
    tables: list[str]


def family(label: str) -> str:
    return label.partition("(")[0]


def file_outputs() -> list[Output]:
    """Of the whole data folder. A folder that has not changed is not read again."""
    root, found, folders = str(data_dir()), [], list(_LAYERS)
    recent = time.time_ns() - _SETTLED_NS
    # Plain text, since making thousands of paths would take longer than the look-ups.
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
    """The folders in a folder, and the outputs that have receipts there."""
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
    def __init__(self, outputs: Iterable[Output]) -> None:
        self.outputs: dict[TaskId, list[Output]] = defaultdict(list)
        # The task that each key, and each label, stands for.
        self._makers: dict[str, TaskId] = {}
        for output in outputs:
            self.outputs[output.task].append(output)
            self._makers[output.key] = self._makers[output.task[1]] = output.task

    def feeders(self, loaders: Iterable[TaskId]) -> list[TaskId]:
        """These tasks, and those whose files go into them."""

        def inputs(task: TaskId) -> Iterator[TaskId]:
            return (needed for needed in self._inputs(task) if not self._tables(needed))

        return _reached(loaders, inputs)

    def before(self, table: str, feeders: Sequence[TaskId]) -> Neighbours:
        tables = {name for task in feeders for name in self._tables_used(task)}
        return Neighbours(_families(feeders), sorted(tables - {table}))

    def after(self, table: str) -> Neighbours:
        readers: list[TaskId] = []
        users = defaultdict(list)
        for task in self.outputs:
            for needed in self._inputs(task):
                users[needed].append(task)
            if table in self._tables_used(task) and table not in self._tables(task):
                readers.append(task)
        tasks = _reached(readers, lambda task: [] if self._tables(task) else users[task])
        tables = {name for task in tasks for name in self._tables(task)}
        return Neighbours(_families(tasks), sorted(tables - {table}))

    def _inputs(self, task: TaskId) -> Iterator[TaskId]:
        for output in self.outputs.get(task, [])[:1]:
            for name in output.inputs:
                if (own := (task[0], name)) in self.outputs:
                    yield own
                elif name in self._makers:
                    yield self._makers[name]
                # A plain Luigi task has no receipt.
                elif family(name).isidentifier():
                    yield own

    def _tables(self, task: TaskId) -> list[str]:
        return [output.table for output in self.outputs.get(task, []) if output.table]

    def _tables_used(self, task: TaskId) -> list[str]:
        read = [name for output in self.outputs.get(task, [])[:1] for name in output.tables_read]
        return [*read, *(name for needed in self._inputs(task) for name in self._tables(needed))]


def _reached(start: Iterable[TaskId], step: Callable[[TaskId], Iterable[TaskId]]) -> list[TaskId]:
    """Breadth first."""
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
