"""The raw data that a table's rows came from, and whether this data folder has it."""

import socket
from collections.abc import Iterable, Sequence
from typing import Any

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.storage.batches import Batches
from etl.storage.raw import Raw
from etl.storage.target import OnDisk


def describe(sources: Iterable[OnDisk]) -> dict[str, Any]:
    """What a table's receipt keeps under `origin`."""
    batches, editions = {}, {}
    for source in sources:
        if isinstance(source, Batches) and (last := source.last()):
            batches[source.key] = [last.number, last.digest]
        elif isinstance(source, Raw) and (receipt := source.receipt()):
            editions[source.key] = receipt.stored["sha256"]
    place = {"host": socket.gethostname(), "folder": str(data_dir())}
    return {**place, "batches": batches, "editions": editions}


def batches_applied(receipt: Receipt) -> dict[str, Any]:
    """For each folder of batches, the number and the digest of the last that is in the table."""
    # A receipt of format 1 has no `origin`, and knows only the batches that the load applied.
    return dict(receipt.stored.get("origin", receipt.facts).get("batches", {}))


def batches_lacking(receipt: Receipt) -> list[str]:
    """The raw folders that lack some of the batches that went into the table."""
    return folders_lacking(batches_applied(receipt))


def folders_lacking(applied: dict[str, Any]) -> list[str]:
    """Those of these raw folders that lack the batch with the given number and digest."""
    return [key for key, (number, chain) in applied.items() if not _has(key, number, chain)]


def is_continued_by(receipt: Receipt, sources: Sequence[Batches]) -> bool:
    """Whether these folders hold all the batches that went into the table, under any name."""
    applied = batches_applied(receipt).values()
    return bool(applied) and all(any(_has(s.key, *last) for s in sources) for last in applied)


def lacking_from_raw(receipt: Receipt) -> list[str]:
    """The raw folders without which the rows cannot be built again, and which are not here."""
    editions = receipt.stored.get("origin", {}).get("editions", {})
    absent = [key for key, sha256 in editions.items() if not Raw(key, "").has_edition(sha256)]
    return batches_lacking(receipt) + absent


def loaded_by(receipt: Receipt) -> str:
    """For a message: where the rows were loaded from."""
    origin = receipt.stored.get("origin")
    place = f"the data folder {origin['folder']} on {origin['host']}" if origin else "a data folder"
    return f"{place}, at {receipt.built_at:%Y-%m-%d %H:%M} UTC"


def _has(key: str, number: int, chain: str) -> bool:
    batches = Batches(key, "")
    try:
        return batches.count() >= number and batches[number].digest == chain
    except EtlError:
        return False
