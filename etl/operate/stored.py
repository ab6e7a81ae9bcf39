"""Finds what the data folder and the warehouses hold, from the receipts alone."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.registry import installed_pipelines
from etl.core.settings import data_dir
from etl.core.source_code import importable_name
from etl.core.words import plural
from etl.engine.definition import pipeline_of
from etl.operate.status import known_pipelines
from etl.storage.batches import Batches
from etl.storage.files import File
from etl.storage.raw import Raw
from etl.warehouse import partition_list, partitions
from etl.warehouse.base import Warehouse
from etl.warehouse.table import Table


def files(layer: str) -> Iterator[File]:
    """Yield the files that have receipts in a part of the data folder, such as `staged`."""
    for receipt in sorted((data_dir() / layer).rglob(".*.receipt")):
        path = receipt.with_name(receipt.name[1:].removesuffix(".receipt"))
        yield File(path.relative_to(data_dir()).as_posix())


def raw_folders() -> Iterator[Raw | Batches]:
    root = data_dir() / "raw"
    folders = {path.parent for pattern in (".receipt", "*.batch") for path in root.rglob(pattern)}
    for folder in sorted(folders):
        name = folder.relative_to(data_dir()).as_posix()
        receipt = Raw(name, "").stored_receipt()
        is_batches = any(folder.glob("*.batch")) or (receipt and "batches" in receipt.stored)
        yield Batches(name, "") if is_batches else Raw(name, "")


def warehouses() -> dict[str, Warehouse]:
    """Return each warehouse that a pipeline is set to use, by its location."""
    names = {
        *installed_pipelines(),
        *known_pipelines(),
        *(p.name for p in (data_dir() / "raw").glob("*")),
    }
    return {str(warehouse): warehouse for warehouse in map(Warehouse.of, sorted(names))}


def tables() -> Iterator[tuple[Table, Receipt]]:
    for warehouse in warehouses().values():
        for (name, _), receipt in sorted(warehouse.receipts().items()):
            yield Table.of(warehouse, name, receipt), receipt


def listed_tables() -> list[tuple[str, str]]:
    """Return the pipeline and the name of each table that the raw layer can rebuild."""
    # `etl verify --forget-dropped` leaves a table's list empty.
    return [table for table in partition_list.tables() if partition_list.count(*table)]


def describe_lost(pipeline: str) -> list[str]:
    """Return a warning if the raw layer lists tables that the pipeline's warehouse lacks."""
    listed = {name for owner, name in listed_tables() if owner == pipeline}
    lost = sorted(listed.difference(Warehouse.of(pipeline).tables())) if listed else []
    return [f"The warehouse has lost {', '.join(lost)}. `etl verify` tells more."] if lost else []


def list_partitions() -> None:
    """Add partitions that only the warehouse knows to the lists in raw/, as after an upgrade."""
    owners = {(_pipeline_of(receipt), table.name) for table, receipt in tables()}
    # A read-only data folder can still be verified.
    with contextlib.suppress(OSError):
        for pipeline, name in sorted(owners):
            partition_list.complete(pipeline, name)


def _pipeline_of(receipt: Receipt) -> str:
    try:
        return partition_list.task_of(receipt.builder).pipeline
    except EtlError:
        return pipeline_of(receipt.builder[0])


def stale_partitions(pipeline: str | None = None) -> Iterator[partitions.Stale]:
    """Yield the partitions that older code built, of one pipeline or of all."""
    for owner, name in partition_list.tables():
        if pipeline in (None, owner) and partition_list.is_partitioned(owner, name):
            yield from partitions.stale(owner, name)


def describe_stale(stale: Iterable[partitions.Stale]) -> list[str]:
    """Return a sentence for each table, with the command that rebuilds its stale partitions."""
    counts = Counter(
        (each.entry.name, importable_name(each.task.task_module), each.task.task_family)
        for each in stale
        if each.is_buildable
    )
    return [
        f"Older code built {plural(count, 'partition')} of {name}. "
        f"`etl backfill {module}:{family} --stale` rebuilds {'them' if count > 1 else 'it'}."
        for (name, module, family), count in counts.items()
    ]
