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
from etl.warehouse import catalog, origin, partitions
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.prepared_load import partition_key
from etl.warehouse.publishing.publisher import Cleared, commit, keep_copy
from etl.warehouse.table import Table

# Runs a task's build and its guards, publishes its files, and gives its loads uncommitted.
Clear = Callable[[TaskDefinition, Receipt], Sequence[Cleared]]


def has_other_columns(cleared: Cleared) -> bool:
    """Whether the load lacks or retypes a column of partitions that older code built.

    With unchanged code, a column that one file lacks just stays NULL.
    """
    table, new = cleared.table, cleared.prepared.rows.columns
    if not table.values or cleared.prepared.load.mode != "replace":
        return False
    present = [*table.columns().items(), *table.warehouse.environment_columns(table.name).items()]
    if all(new.get(name) == kind for name, kind in present):
        return False
    pipeline, definition = cleared.entry.pipeline, cleared.entry.definition
    stale = {each.entry.table.place for each in partitions.stale(pipeline, table.name)}
    listed = {entry.table.place for entry in catalog.entries(pipeline, table.name)}
    for receipt in table.warehouse.receipts(table.name).values():
        place = Table.of(table.warehouse, table.name, receipt).place
        old = receipt.stored.get("columns") or table.columns()
        if all(new.get(name) == kind for name, kind in old.items()):
            continue
        # Of a partition that another data folder loaded, only the receipt is known.
        if place in stale or not (place in listed or catalog.has_same_logic(receipt, definition)):
            return True
    return False


def rebuild(task: TaskDefinition, tables: Sequence[Table], clear: Clear) -> None:
    """Build every partition of these outputs from the raw layer, and commit each table whole."""
    names = sorted(table.name for table in tables)
    with disk.lock(key := f"columns of {', '.join(names)}"), disk.workspace(key, []) as scratch:
        # Another worker may have done it while this one waited.
        if Walk().evaluate(task).is_done:
            return
        scratch.mkdir(parents=True, exist_ok=True)
        starts_over = lineage.is_named_by("start_over", task, Walk.of_run())
        # What this run has fetched, and no more: other partitions' sources are not asked.
        with run.from_raw_layer():
            others = (t for table in tables for t in _builders(table, task, starts_over))
            tasks = dict.fromkeys([task, *others])
            log.info("rebuilding all of %s, whose columns have changed", " and ".join(names))
            loads: dict[str, list[Cleared]] = defaultdict(list)
            for each in tasks:
                attempt = functools.partial(_loads_of, each, clear, scratch)
                for cleared in build.with_last_good_editions(each, attempt):
                    loads[cleared.table.name].append(cleared)
        written = 0
        for name, cleared_loads in loads.items():
            if name in names:
                written += cleared_loads[0].table.warehouse.rebuild(
                    [c.prepared for c in cleared_loads]
                )
                for cleared in cleared_loads:
                    cleared.note_committed()
            else:
                written += commit(cleared_loads)
        task.record(rows_loaded=written)


def _loads_of(task: TaskDefinition, clear: Clear, scratch: Path) -> list[Cleared]:
    with build.computed(task) as receipt:
        return [_moved(cleared, scratch) for cleared in clear(task, receipt)]


def _builders(table: Table, asking: TaskDefinition, starts_over: bool) -> list[TaskDefinition]:
    """The task of each other partition. Raises if the rows of one could not be built again."""
    pipeline, walk = table.warehouse.pipeline or asking.pipeline, Walk.of_run()
    listed = {partition_key(e.partition): e for e in catalog.entries(pipeline, table.name)}
    tasks = []
    for receipt in table.warehouse.last_receipts(table.name):
        held = Table.of(table.warehouse, table.name, receipt)
        if held.place == table.place:
            continue
        entry = listed.get(partition_key(held.values))
        entry = entry or catalog.Entry(pipeline, table.name, held.values, receipt.builder)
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


def _moved(cleared: Cleared, scratch: Path) -> Cleared:
    """With its rows in a folder that outlasts its task's own."""
    prepared = cleared.prepared
    if isinstance(prepared.rows, BuiltRows):
        load = replace(prepared.load, scratch=scratch, is_unchanged=False, follows=None)
        return replace(cleared, prepared=replace(prepared, load=load))
    with duck.connect(scratch, shared=True) as engine:
        stored = prepared.rows.stored(engine, scratch)
    load = replace(prepared.load, rows=stored, scratch=scratch)
    rows = Rows(stored.sql, columns=prepared.rows.columns, is_stored=True)
    return replace(cleared, prepared=replace(prepared, load=load, rows=rows))
