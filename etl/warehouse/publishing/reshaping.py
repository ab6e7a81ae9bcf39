"""Rebuilds a whole partitioned table when a change of code renames, drops or retypes columns."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from etl.core import duck, run
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.engine import build, lineage
from etl.engine.definition import TaskDefinition
from etl.engine.walk import Walk
from etl.sources.rows import Rows
from etl.storage import disk
from etl.warehouse import origin, partition_list, partitions
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.prepared_load import partition_key
from etl.warehouse.publishing.publisher import Approved, commit, keep_copy
from etl.warehouse.table import Table

# Runs a task's build and its guards, publishes its files, and gives its loads uncommitted.
Approve = Callable[[TaskDefinition, Receipt], Sequence[Approved]]


def has_other_columns(approved: Approved) -> bool:
    """Whether the load lacks or retypes a column of partitions that older code built.

    With unchanged code, a column that one file lacks just stays NULL. But a model's columns follow
    those of the tables that it reads, so they can change with the data alone.
    """
    table, new = approved.table, approved.prepared.rows.columns
    if not table.values or approved.prepared.load.mode != "replace":
        return False
    present = [*table.columns().items(), *table.warehouse.environment_columns(table.name).items()]
    if all(new.get(name) == kind for name, kind in present):
        return False
    is_model = isinstance(approved.prepared.rows, BuiltRows)
    pipeline, definition = approved.entry.pipeline, approved.entry.definition
    stale = {each.entry.table.place for each in partitions.stale(pipeline, table.name)}
    listed = {entry.table.place for entry in partition_list.entries(pipeline, table.name)}
    for receipt in table.warehouse.receipts(table.name).values():
        place = Table.of(table.warehouse, table.name, receipt).place
        old = receipt.stored.get("columns") or table.columns()
        if all(new.get(name) == kind for name, kind in old.items()):
            continue
        if is_model and receipt.builder[:2] == approved.entry.builder[:2]:
            return True
        # Of a partition that another data folder loaded, only the receipt is known.
        if place in stale or not (
            place in listed or partition_list.has_same_logic(receipt, definition)
        ):
            return True
    return False


def rebuild(task: TaskDefinition, tables: Sequence[Table], approve: Approve) -> None:
    """Build every partition of these outputs from the raw layer, and commit each table whole."""
    names = sorted(table.name for table in tables)
    with disk.lock(key := f"columns of {', '.join(names)}"), disk.workspace(key, []) as scratch:
        # Another worker may have done it while this one waited.
        if Walk().evaluate(task).is_done:
            return
        scratch.mkdir(parents=True, exist_ok=True)
        starts_over = lineage.is_named_by("start_over", task, Walk.of_run())
        # The sources of the other partitions are not asked again.
        with run.from_raw_layer():
            others = (
                t for table in tables for t in _tasks_of_other_partitions(table, task, starts_over)
            )
            tasks = dict.fromkeys([task, *others])
            log.info("rebuilding all of %s, whose columns have changed", " and ".join(names))
            loads: dict[str, list[Approved]] = defaultdict(list)
            for each in tasks:
                attempt = functools.partial(_loads_of, each, approve, scratch)
                for approved in build.with_last_good_editions(each, attempt):
                    loads[approved.table.name].append(approved)
        written = 0
        for name, approved_loads in loads.items():
            if name in names:
                written += approved_loads[0].table.warehouse.rebuild(
                    [c.prepared for c in approved_loads]
                )
                for approved in approved_loads:
                    approved.note_committed()
            else:
                written += commit(approved_loads)
        task.record(rows_loaded=written)


def _loads_of(task: TaskDefinition, approve: Approve, scratch: Path) -> list[Approved]:
    with build.computed(task) as receipt:
        return [_with_rows_copied(approved, scratch) for approved in approve(task, receipt)]


def _tasks_of_other_partitions(
    table: Table, asking: TaskDefinition, starts_over: bool
) -> list[TaskDefinition]:
    """Raises if the rows of one of those partitions could not be built again."""
    pipeline, walk = table.warehouse.pipeline or asking.pipeline, Walk.of_run()
    listed = {partition_key(e.partition): e for e in partition_list.entries(pipeline, table.name)}
    tasks = []
    for receipt in table.warehouse.last_receipts(table.name):
        held = Table.of(table.warehouse, table.name, receipt)
        if held.place == table.place:
            continue
        entry = listed.get(partition_key(held.values))
        entry = entry or partition_list.Entry(pipeline, table.name, held.values, receipt.builder)
        try:
            task = entry.task()
            # An environment goes on reading those of production's that are up to date.
            if not held.is_own and walk.evaluate(task).is_done:
                continue
            if not partitions.is_buildable(task, receipt, walk):
                raise EtlError("This data folder does not hold what it was made from.")
            tasks.append(task)
        except EtlError as error:
            if starts_over:
                keep_copy(table)
                entry.remove()
                continue
            raise EtlError(
                f"The columns of {table.name} have changed, so all of it has to be rebuilt, and "
                f"{held} cannot be. {error} It was loaded from {origin.loaded_by(receipt)}. Run "
                "with that data folder, or undo the change. To rebuild the table without such "
                "partitions and keep a copy of it, run once with "
                f"--start-over {asking.task_family}."
            ) from None
    return tasks


def _with_rows_copied(approved: Approved, scratch: Path) -> Approved:
    """The load with its rows in `scratch`, which outlasts its task's own temporary folder."""
    prepared = approved.prepared
    if isinstance(prepared.rows, BuiltRows):
        load = replace(prepared.load, scratch=scratch, is_unchanged=False, follows=None)
        return replace(approved, prepared=replace(prepared, load=load))
    with duck.connect(scratch, shared=True) as engine:
        stored = prepared.rows.stored(engine, scratch)
    load = replace(prepared.load, rows=stored, scratch=scratch)
    rows = Rows(stored.sql, columns=prepared.rows.columns, is_stored=True)
    return replace(approved, prepared=replace(prepared, load=load, rows=rows))
