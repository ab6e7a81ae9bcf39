"""A partitioned table as one thing: its partitions that are missing, or that older code built."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import luigi

from etl.core import events, observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.engine import build, lineage
from etl.engine.definition import TaskDefinition, label
from etl.engine.walk import Walk, cached_lookup, caching_lookups
from etl.warehouse import origin, partition_list
from etl.warehouse.base import Receipts, Warehouse
from etl.warehouse.prepared_load import partition_key

# The tables being searched for stale partitions. Their tasks may lead back to them.
_being_searched: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Stale:
    """A partition that its task would build again."""

    entry: partition_list.Entry
    task: TaskDefinition
    receipt: Receipt
    # Whether the raw layer has all that its task needs.
    is_buildable: bool


def receipts_of(warehouse: Warehouse, name: str) -> Receipts:
    """The receipts of all the table's partitions."""
    return cached_lookup((warehouse, "receipts", name), lambda: warehouse.receipts(name))


def receipts_digest(warehouse: Warehouse, name: str) -> str | None:
    """Changes with the rows of any partition. None for a table that etl has not built."""
    receipts = receipts_of(warehouse, name)
    return digest({key: r.digest for (_, key), r in receipts.items()}) if receipts else None


def missing(pipeline: str, name: str) -> list[partition_list.Entry]:
    """The listed partitions that the warehouse lacks."""
    held = {key for _, key in Warehouse.of(pipeline).receipts(name)}
    return [
        e for e in partition_list.entries(pipeline, name) if partition_key(e.partition) not in held
    ]


def stale(pipeline: str, name: str) -> list[Stale]:
    """The partitions that the present code and settings would have to build again."""
    if (pipeline, name) in _being_searched:
        return []
    with _searching(pipeline, name), run.pinned(), observation.untracked():
        return cached_lookup(("stale", pipeline, name), lambda: list(_stale(pipeline, name)))


def out_of_date(pipeline: str, name: str) -> list[Stale]:
    """The partitions whose code, settings or data have changed. It evaluates every one's task."""
    receipts, suspects = receipts_of(Warehouse.of(pipeline), name), []
    for entry in partition_list.entries(pipeline, name):
        if entry.partition and (receipt := receipts.get((name, partition_key(entry.partition)))):
            with contextlib.suppress(EtlError):
                suspects.append((entry, entry.task(), receipt))
    with _searching(pipeline, name), observation.untracked():
        return _not_up_to_date(suspects)


def orphaned(pipeline: str, name: str) -> list[partition_list.Entry]:
    """The partitions that no task builds any more, in a table whose others are still built."""
    if len(partition_list.loaders(pipeline, name)) < 2:
        return []
    listed, found = partition_list.entries(pipeline, name), []
    for entry in listed:
        try:
            entry.task()
        except EtlError:
            found.append(entry)
    return found if len(found) < len(listed) else []


def _stale(pipeline: str, name: str) -> Iterator[Stale]:
    warehouse = Warehouse.of(pipeline)
    receipts = receipts_of(warehouse, name)
    if not any(key for _, key in receipts):
        return
    # Partitions that were built alike are stale or not together, so one of each kind is tried.
    suspects, is_redefined = [], dict[str, bool]()
    for entry in partition_list.entries(pipeline, name):
        receipt = receipts.get((name, partition_key(entry.partition)))
        kind = digest(entry.definition)
        is_as_listed = receipt and receipt.built_at.isoformat() == entry.built_at
        if not receipt or (is_as_listed and is_redefined.get(kind) is False):
            continue
        # A partition whose task is gone is reported by `orphaned()`.
        with contextlib.suppress(EtlError):
            task = entry.task()
            if is_as_listed and kind not in is_redefined:
                is_redefined[kind] = lineage.may_be_redefined(task, entry.definition)
            if not is_as_listed or is_redefined[kind]:
                suspects.append((entry, task, receipt))
    yield from _not_up_to_date(suspects)


def _not_up_to_date(
    suspects: list[tuple[partition_list.Entry, TaskDefinition, Receipt]],
) -> list[Stale]:
    with run.from_raw_layer(), caching_lookups():
        walk = Walk()
        return [
            Stale(entry, task, receipt, is_buildable(task, receipt, walk))
            for entry, task, receipt in suspects
            if not walk.evaluate(task).is_done
        ]


def is_buildable(task: luigi.Task, receipt: Receipt, walk: Walk) -> bool:
    """Whether the raw layer has all that the task needs, and all that its rows were made from."""
    return not origin.lacking_from_raw(receipt) and all(
        not walk.error_of(needed)
        and (walk.evaluate(needed).is_done or not lineage.is_source(needed))
        for needed in walk.graph(task)
    )


def stale_for(reader: str, pipeline: str, name: str) -> list[TaskDefinition]:
    """The tasks to run before the task with this label reads the whole table."""
    tasks = [each.task for each in stale(pipeline, name) if each.is_buildable]
    if not tasks:
        return []
    with run.from_raw_layer(), _searching(pipeline, name):
        walk = Walk()
        return [task for task in tasks if reader not in map(label, walk.graph(task))]


@contextlib.contextmanager
def _searching(pipeline: str, name: str) -> Iterator[None]:
    _being_searched.add((pipeline, name))
    try:
        yield
    finally:
        _being_searched.discard((pipeline, name))


def refresh(reader: str, pipeline: str, name: str) -> None:
    """Rebuild the stale partitions of a table that a build is about to read whole."""
    if tasks := stale_for(reader, pipeline, name):
        log.info("rebuilding the partitions of %s that older code built: %d", name, len(tasks))
        with run.from_raw_layer(), observation.apart(), _searching(pipeline, name):
            for task in tasks:
                if not build.catch_up(task):
                    raise EtlError(f"{name} cannot be read: older code built the rows of {task}.")


def note_used(pipeline: str, name: str) -> None:
    """Have the run warn at its end if this table lacks partitions."""
    _tables_used(run.current()).add((pipeline, name))


@contextlib.contextmanager
def without_noting_use() -> Iterator[None]:
    """For a block that only asks tasks for their tables. The run may never use those."""
    used = _tables_used(run.current())
    before = set(used)
    try:
        yield
    finally:
        used &= before


def _tables_used(of: run.Run) -> set[tuple[str, str]]:
    return of.once("tables used", set)


def _warn_of_missing_partitions(event: events.Event) -> None:
    if not (isinstance(event, events.RunEnded) and event.status == "succeeded"):
        return
    if not (ended := run.latest()):
        return
    with run.resumed(ended), contextlib.suppress(EtlError, OSError):
        for pipeline, name in sorted(_tables_used(ended)):
            listed = partition_list.count(pipeline, name)
            if listed > 1 and (held := Warehouse.of(pipeline).count_partitions(name)) < listed:
                log.warning(
                    "%s lacks %d of its %d partitions. `etl verify --repair` loads them from the "
                    "raw layer.",
                    *(name, listed - held, listed),
                )


events.subscribe(_warn_of_missing_partitions)
