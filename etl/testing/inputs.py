"""Matches a test's rows with the outputs that its task requires, and stands in for their tasks."""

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
        makers = list(dict.fromkeys(_makers([required, implied])))
        by_key = required if isinstance(required, Mapping) else {}
        if not (isinstance(self._given, Mapping) or self._given is None):
            if len(inputs := list(by_key or makers)) != 1 or makers[1:]:
                raise EtlError(
                    f"{task.task_family} does not have just one input. Give a dict of rows, by "
                    "the name of each table or by each required task."
                )
            self._rows = {inputs[0]: self._given}
        for maker in makers:
            self._stand_in(maker, [key for key, own in by_key.items() if maker in flatten(own)])
        for maker in _makers(task.expand()):
            if maker not in Walk.of_run().verdicts:
                self._stand_in(maker, [])
        for name in (name for name in self._rows if name not in self._stored):
            if not isinstance(name, str):
                raise EtlError(f"{task.task_family} does not require {name}.")
            self._store_table(name)

    def _builders(self, table: str) -> list[producers.TaskClass]:
        return producers.classes_of(self._task, Warehouse.of(self._task.pipeline), table)

    def _store_table(self, name: str) -> None:
        """One that the task reads, and for which it requires no task."""
        table = Table(Warehouse.of(self._task.pipeline), name)
        self._store(name, table, next(iter(self._builders(name)), None))

    def _stand_in(self, maker: luigi.Task, keys: Sequence[object]) -> None:
        """Fill its outputs, and have the engine take it for complete."""
        outputs = maker._targets() if isinstance(maker, TaskDefinition) else flatten(maker.output())
        targets = [require_inside(output, maker.task_family) for output in outputs]
        names = dict.fromkeys([*keys, maker, type(maker)], targets[0])
        names |= {t.name if isinstance(t, Table) else t.location.name: t for t in targets}
        if not (found := [name for name in names if name in self._rows]):
            name = repr(keys[0]) if keys else maker.task_family
            raise EtlError(
                f"{self._task.task_family} requires {maker}, and the test gives no rows for that. "
                f"Add them, as in {{{name}: rows}}."
            )
        for each in found:
            self._store(each, names[each], maker)
        receipts = [target.receipt() for target in targets]
        Walk.of_run().verdicts[maker] = Verdict(State.COMPLETE, digest="given", receipts=receipts)

    def _store(self, name: object, target: OnDisk | Table, maker: Any) -> None:
        rows = self._rows[name]
        if isinstance(target, OnDisk):
            store_file(target, rows, maker)
        # Under the table's name come the rows of all its partitions, and only once.
        elif name != target.name or name not in self._stored:
            store_table(target, rows, _columns(maker, target.name), self._scratch)
        self._stored.add(name)


def _no_partition_needed(task: Task) -> contextlib.AbstractContextManager[object]:
    """A model of a whole table requires the partitions that were ever loaded, and here none was."""
    if not isinstance(task, TableTask):
        return contextlib.nullcontext()
    find = task._producers_of

    # The answer is kept, so that the given rows are not taken for a partition's later.
    @functools.cache
    def find_any(table: str) -> producers.Producers:
        try:
            return find(table)
        except EtlError:
            return producers.Producers([], are_listed=True)

    return mock.patch.object(task, "_producers_of", find_any)


def _makers(required: Any) -> Iterator[luigi.Task]:
    """The required tasks, with those that a task without an output groups in its place."""
    for task in flatten(required):
        yield from [task] if flatten(task.output()) else _makers(task.requires())


def _columns(maker: Any, table: str) -> Declaration:
    """What a task, or its class, declares of one of its tables."""
    children = declared_children(getattr(maker, "children", {})).values()
    if child := next((child for child in children if child.table == table), None):
        return child.columns
    # A class may have a property there, which only an instance could answer.
    columns = own if isinstance(own := getattr(maker, "columns", {}), Mapping) else {}
    return {**columns, **history.COLUMNS} if getattr(maker, "keep_history", False) else columns
