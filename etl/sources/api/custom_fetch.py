"""Supports `ApiFetch.read_records()`. Its pages are kept until the whole fetch has succeeded."""

import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from etl.core import duck
from etl.core.digests import digest, input_digest
from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.sources import urls
from etl.sources.api.page_store import MAX_RECORD_BYTES, PageStore, Progress
from etl.sources.tables.text import row_group
from etl.storage.batches import Batches


def open_store(batches: Batches, address: str, version: object, request: object) -> PageStore:
    """Open the pages that an earlier run read of this `version`. With None, start empty."""
    name = uuid.uuid4().hex if version is None else digest([input_digest(address), version])
    current = _folder(batches) / name
    # Otherwise a fetch that fails every day would leave a copy of the source each time.
    for outdated in set(_folder(batches).glob("*")) - {current}:
        shutil.rmtree(outdated)
    return PageStore(current / digest(request), Progress(name, time.time()))


def require_complete(store: PageStore, address: str) -> None:
    """Fail if records may be missing, since the caller could take them for deleted."""
    progress = store.progress
    if progress.has_errors or progress.extent.records < progress.advertised:
        store.discard()
        sign = "errors beside its records" if progress.has_errors else "fewer than its `total`"
        raise EtlError(f"{urls.masked(address)} sent {sign}, so some may be missing. Run again.")


def select_as_text(store: PageStore, fields: Sequence[str], scratch: Path) -> str:
    # The columns are not inferred, since records may leave out their null fields.
    columns = ", ".join(f"{duck.literal(field)}: 'VARCHAR'" for field in fields)
    path, extent = scratch / f"{uuid.uuid4().hex}.parquet", store.progress.extent
    with duck.connect(scratch, shared=True) as db:
        db.execute(f"""
            COPY (
                SELECT *, row_number() OVER () AS _row
                FROM read_json({duck.files(store.path)}, format = 'newline_delimited',
                    records = true, columns = {{{columns}}}, hive_partitioning = false,
                    maximum_object_size = {MAX_RECORD_BYTES})
            ) TO {duck.literal(str(path))} ({row_group(extent.size, extent.records)})""")
    return f"SELECT * FROM {duck.parquet(path)}"


def discard(batches: Batches) -> None:
    shutil.rmtree(_folder(batches), ignore_errors=True)


def _folder(batches: Batches) -> Path:
    return data_dir() / "state/api" / digest(batches.key) / "reads"
