"""Stores a test's rows in the place and format in which a required task would have put them."""

import csv
import gzip
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

import luigi
import pyarrow
import pyarrow.parquet

from etl.core import duck, frames, run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, Recipe
from etl.sources import records, tables
from etl.sources.api.fetch import ApiFetch
from etl.sources.folders.fetch import FolderFetch
from etl.sources.rows import Rows
from etl.sources.source import Source
from etl.sources.tables.columns import DELETED, Declaration, declared
from etl.storage import disk
from etl.storage.batches import Batches
from etl.storage.files import json_safe
from etl.storage.target import OnDisk
from etl.warehouse.prepared_load import Load
from etl.warehouse.table import Table


@dataclass(frozen=True)
class GivenBatches:
    each: Sequence[Any]
    key: Sequence[str] = ()
    complete: bool = False


def batches(*each: Any, key: str | Sequence[str] = (), complete: bool = False) -> GivenBatches:
    """Stand for several runs of a fetch, oldest first. A row with `_deleted` is a deletion.

    Give `key` if the real fetch would take it from a database's catalogue. With `complete`, each
    batch is a read of the whole source.
    """
    return GivenBatches(each, [key] if isinstance(key, str) else key, complete)


def store_file(target: OnDisk, given: Any, producer: luigi.Task) -> None:
    """Publish the given rows as a file or as batches."""
    with disk.workspace(target.key, target.drafts()):
        if isinstance(target, Batches):
            _add_batches(
                target, given if isinstance(given, GivenBatches) else batches(given), producer
            )
        else:
            name = getattr(target, "_suffix", target.location.name)
            target.draft.write_bytes(_content(given, name))
        target.publish(_receipt())


def store_table(table: Table, given: Any, columns: Declaration, scratch: Path) -> None:
    """Append the rows to a table. Declared `columns` get their types, and are NULL if missing.

    If `table` is a partition, its values only fill in the rows that lack them. The rows are not
    stored as a real partition, because the engine would try to rebuild that.
    """
    defaults = table.values
    # Only the declared types apply. These rows stand for a load's result, not for its input.
    types = {name: tables.Column(c.type, required=False) for name, c in declared(columns).items()}
    types |= {name: tables.Column(_type_of(v), required=False) for name, v in defaults.items()}
    path = scratch / f"the rows for {table.name}"
    if isinstance(given, str | bytes | os.PathLike):
        path.write_bytes(_content(given, ""))
    else:
        rows = _arrow(given, as_text=types)
        if not (rows.column_names or types):
            raise EtlError(
                f"With no rows, nothing tells the columns of {table.name}. Give it a row, or an "
                "empty Arrow table or DataFrame."
            )
        rows = rows if rows.column_names else pyarrow.table({name: [] for name in types})
        pyarrow.parquet.write_table(rows, path)
    read = tables.read([path], scratch, list(types))
    # Typing would also rename the other columns, and some begin with an underscore.
    read = read.typed({n: tables.Column(kind) for n, kind in read.columns.items()} | types)
    with duck.connect(scratch) as db:
        tables.require_no_fault(db, read)
        picks = {name: duck.name(name) for name in read.columns}
        picks |= {n: f"coalesce({picks[n]}, {duck.literal(v)})" for n, v in defaults.items()}
        select = ", ".join(f"{value} AS {duck.name(name)}" for name, value in picks.items())
        typed = Rows(f"SELECT {select} FROM ({read.good})").stored(db, scratch)
    load = Load("append", table.name, typed, scratch)
    table.warehouse.commit([load.prepared(_receipt(), table.warehouse)])


def _type_of(value: object) -> str:
    """Return the SQL type of a partition's value."""
    kinds = {datetime: "TIMESTAMP", date: "DATE", bool: "BOOLEAN", int: "BIGINT"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "VARCHAR")


def _receipt() -> Receipt:
    return Receipt(Recipe("a test"), run.started())


def _add_batches(target: Batches, given: GivenBatches, fetch: luigi.Task) -> None:
    key = list(given.key or (fetch._declared_key() if isinstance(fetch, Source) else ()))
    for number, rows in enumerate(given.each, 1):
        # These sources read all rows the first time, and every time if they have no key.
        is_complete = given.complete or (isinstance(fetch, Source) and not (key and number > 1))
        if isinstance(fetch, FolderFetch):
            name = Path(rows).name if isinstance(rows, os.PathLike) else f"file_{number}.csv"
            target.draft.write_bytes(_content(rows, name))
            target.add({}, key=key, source_file=name)
        elif isinstance(fetch, ApiFetch):
            fields = list(given.key or fetch._key_fields())
            pyarrow.parquet.write_table(_records(rows, fields), target.draft)
            columns = list(map(records.column_name, fields))
            target.add({records.KEY_FIELDS: fields}, complete=is_complete, key=columns)
        else:
            target.draft.write_bytes(_content(rows, target._suffix))
            target.add({}, complete=is_complete, key=key)


def _records(given: Any, key: Sequence[str]) -> pyarrow.Table:
    """Return the rows in the layout in which an API's records are stored."""
    if isinstance(given, str | bytes | os.PathLike):
        given = json.loads(_content(given, ""))
    rows = _dicts(given)
    texts = {records.RECORD: [None if row.get(DELETED) else _json(row) for row in rows]}
    for field in key:
        texts[records.column_name(field)] = [_text(row.get(field)) for row in rows]
    table = pyarrow.table({name: pyarrow.array(v, pyarrow.string()) for name, v in texts.items()})
    deleted = pyarrow.array([bool(row.get(DELETED)) for row in rows], pyarrow.bool_())
    return table.append_column(DELETED, deleted) if key else table


def _content(given: Any, name: str) -> bytes:
    """Return a given file's bytes, or else encode rows in the format that `name` ends in."""
    if isinstance(given, os.PathLike):
        return Path(given).read_bytes()
    if isinstance(given, bytes):
        return given
    if name.endswith(".gz"):
        return gzip.compress(_content(given, name.removesuffix(".gz")))
    if isinstance(given, str):
        return given.encode()
    if name.endswith(".parquet"):
        if not (rows := _arrow(given)).column_names:
            raise EtlError("With no rows, give an empty Arrow table or DataFrame, for its columns.")
        pyarrow.parquet.write_table(rows, buffer := io.BytesIO())
        return buffer.getvalue()
    if name.endswith(".json"):
        return _json(given if isinstance(given, Mapping | list) else _dicts(given)).encode()
    if name.endswith((".jsonl", ".ndjson")):
        return "".join(f"{_json(row)}\n" for row in _dicts(given)).encode()
    dicts, text = _dicts(given), io.StringIO()
    writer = csv.DictWriter(text, _names(dicts))
    writer.writeheader()
    writer.writerows(dicts)
    return text.getvalue().encode()


def _dicts(given: Any) -> list[Mapping[str, Any]]:
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        return list(given)
    if isinstance(given, pyarrow.Table) or hasattr(given, "iloc"):
        return list(frames.to_arrow(given).to_pylist())
    if isinstance(given, GivenBatches):
        raise EtlError("testing.batches() is for a fetch that stores batches. Give a list of rows.")
    raise EtlError("Give rows as a list of dicts, a DataFrame, an Arrow table, text or a Path.")


def _names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _arrow(given: Any, as_text: Declaration | None = None) -> pyarrow.Table:
    """Convert rows to Arrow. The columns `as_text` become text, so their values may mix types."""
    if isinstance(given, pyarrow.Table) or hasattr(given, "iloc"):
        return frames.to_arrow(given)
    rows, columns = _dicts(given), {}
    for name in _names(rows):
        values = [row.get(name) for row in rows]
        try:
            if name in (as_text or ()) or all(value is None for value in values):
                columns[name] = pyarrow.array(map(_text, values), pyarrow.string())
            else:
                columns[name] = pyarrow.array(values)
        except pyarrow.ArrowException as error:
            raise EtlError(f"The given values of {name} need to be of one type: {error}.") from None
    return pyarrow.table(columns)


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return _json(value).strip('"')


def _json(value: object) -> str:
    return json.dumps(json_safe(value), ensure_ascii=False)
