"""Finds what the data folder and the warehouses hold, from the receipts alone."""

from collections.abc import Iterator

from etl.core.receipt import Receipt
from etl.core.registry import installed_pipelines
from etl.core.settings import data_dir
from etl.operate.status import known_pipelines
from etl.storage.batches import Batches
from etl.storage.files import File
from etl.storage.raw import Raw
from etl.warehouse.base import Warehouse
from etl.warehouse.table import Table


def files(layer: str) -> Iterator[File]:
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
    """Each warehouse that a pipeline is set to use, by where it is."""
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
