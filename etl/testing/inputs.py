"""Matches a test's rows with the outputs that its task requires, and stubs their tasks."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import luigi
from luigi.task import flatten

from etl.core.errors import EtlError
from etl.engine.definition import TaskDefinition
from etl.engine.task import Task
from etl.engine.verdict import State, Verdict
from etl.engine.walk import Walk
from etl.sources.tables.columns import Declaration
from etl.storage.target import OnDisk
from etl.testing.given import store_file, store_table
from etl.testing.sandbox import require_inside
from etl.warehouse import producers
from etl.warehouse.base import Warehouse
from etl.warehouse.loads import history
from etl.warehouse.loads.children import declared_children
from etl.warehouse.models.inputs import UnknownTable
from etl.warehouse.models.task import Model
from etl.warehouse.table import Table
from etl.warehouse.table_task import TableTask


class Inputs:
    def __init__(self, task: Task, given: Any, scratch: Path) -> None:
        self._task, self._given, self._scratch = task, given, scratch
        self._rows = dict(given) if isinstance(given, Mapping) else {}
        self._stored: set[object] = set()

    @contextlib.contextmanager
    def stored(self) -> Iterator[None]:
        """Store the given rows, and keep the required tasks complete for the block."""
        with _no_partition_needed(self._task):
            self._store_all()
            yield

    def _store_all(self) -> None:
        task = self._task
        # A model looks for its external tables before it says what it requires.
        for name in self._rows if isinstance(task, Model) else ():
            if isinstance(name, str) and not self._builders(name):
                self._store_table(name)
        try:
            required = task.requires()
            implied = task._implied()
        except UnknownTable as unknown:
            raise EtlError(
                f"{task.task_family} reads {unknown.table}, and the test gives no rows for that. "
                f"Add them, as in {{{unknown.table!r}: rows}}."
            ) from None
        required_tasks = list(dict.fromkeys(_with_outputs([required, implied])))
        by_key = required if isinstance(required, Mapping) else {}
        if not (isinstance(self._given, Mapping) or self._given is None):
            if len(inputs := list(by_key or required_tasks)) != 1 or required_tasks[1:]:
                raise EtlError(
                    f"{task.task_family} does not have just one input. Give a dict of rows, by "
                    "the name of each table or by each required task."
                )
            self._rows = {inputs[0]: self._given}
        for producer in required_tasks:
            self._stub(producer, [key for key, own in by_key.items() if producer in flatten(own)])
        for producer in _with_outputs(task.expand()):
            if producer not in Walk.of_run().verdicts:
                self._stub(producer, [])
        for name in (name for name in self._rows if name not in self._stored):
            if not isinstance(name, str):
                raise EtlError(f"{task.task_family} does not require {name}.")
            self._store_table(name)

    def _builders(self, table: str) -> list[producers.TaskClass]:
        return producers.classes_of(self._task, Warehouse.of(self._task.pipeline), table)

    def _store_table(self, name: str) -> None:
        """Store a table that the task reads without requiring a task for it."""
        table = Table(Warehouse.of(self._task.pipeline), name)
        self._store(name, table, next(iter(self._builders(name)), None))

    def _stub(self, producer: luigi.Task, keys: Sequence[object]) -> None:
        """Store the rows of a required task's outputs, and mark that task as complete."""
        outputs = (
            producer._targets()
            if isinstance(producer, TaskDefinition)
            else flatten(producer.output())
        )
        targets = [require_inside(output, producer.task_family) for output in outputs]
        names = dict.fromkeys([*keys, producer, type(producer)], targets[0])
        names |= {t.name if isinstance(t, Table) else t.location.name: t for t in targets}
        if not (found := [name for name in names if name in self._rows]):
            name = repr(keys[0]) if keys else producer.task_family
            raise EtlError(
                f"{self._task.task_family} requires {producer}, and the test gives no rows for "
                f"that. Add them, as in {{{name}: rows}}."
            )
        for each in found:
            self._store(each, names[each], producer)
        receipts = [target.receipt() for target in targets]
        Walk.of_run().verdicts[producer] = Verdict(
            State.COMPLETE, digest="given", receipts=receipts
        )

    def _store(self, name: object, target: OnDisk | Table, producer: Any) -> None:
        rows = self._rows[name]
        if isinstance(target, OnDisk):
            store_file(target, rows, producer)
        # Rows given under the table's name cover all its partitions, so store them only once.
        elif name != target.name or name not in self._stored:
            store_table(target, rows, _columns(producer, target.name), self._scratch)
        self._stored.add(name)


def _no_partition_needed(task: Task) -> contextlib.AbstractContextManager[object]:
    """Let a model of a partitioned table run, although no partition has ever been loaded."""
    if not isinstance(task, TableTask):
        return contextlib.nullcontext()
    find = task._producers_of

    # Cache the answer, or the given rows would later be mistaken for a partition's.
    @functools.cache
    def find_any(table: str) -> producers.Producers:
        try:
            return find(table)
        except EtlError:
            return producers.Producers([], are_listed=True)

    return mock.patch.object(task, "_producers_of", find_any)


def _with_outputs(required: Any) -> Iterator[luigi.Task]:
    """Yield the required tasks. One with no output is replaced by the tasks that it requires."""
    for task in flatten(required):
        yield from [task] if flatten(task.output()) else _with_outputs(task.requires())


def _columns(producer: Any, table: str) -> Declaration:
    """Return the columns that a task, or its class, declares for one of its tables."""
    children = declared_children(getattr(producer, "children", {})).values()
    if child := next((child for child in children if child.table == table), None):
        return child.columns
    # A class may have a property there, which only an instance could answer.
    columns = own if isinstance(own := getattr(producer, "columns", {}), Mapping) else {}
    return {**columns, **history.COLUMNS} if getattr(producer, "keep_history", False) else columns
