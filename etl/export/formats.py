"""Writes rows as CSV, xlsx or Parquet. Equal rows give equal content."""

import hashlib
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from etl.core import duck, parquet_types
from etl.core.digests import file_digest
from etl.core.errors import EtlError
from etl.sources import tables
from etl.sources.rows import new_file
from etl.stage.export import write_csv
from etl.warehouse.table import Table


def rows_of_tables(parts: Sequence[Table], order: Sequence[str], scratch: Path) -> Path:
    """A Parquet file of them. A table has no order of its own, so they are always sorted."""
    rows = " UNION ALL BY NAME ".join(part.copy(scratch).subquery for part in parts)
    with duck.connect(scratch) as db:
        columns = db.sql(rows).columns
        return _stored(db, rows, [*_sorted_by(order, columns), *map(duck.name, columns)], scratch)


def rows_of_files(paths: Sequence[Path], order: Sequence[str], scratch: Path) -> Path:
    """A Parquet file of them, in the files' order unless another is given."""
    table = tables.read(paths, scratch)
    if not table.columns:
        raise EtlError(f"{table.name} has no columns to export.")
    with duck.connect(scratch) as db:
        tables.require_no_fault(db, table)
        own = [f"list_position({duck.literal([tables.label(p) for p in paths])}, _file)", "_row"]
        by = [*_sorted_by(order, list(table.columns)), *own]
        picks = ", ".join(map(duck.name, table.columns))
        return _stored(db, table.traced, by, scratch, picks)


def _sorted_by(order: Sequence[str], columns: Sequence[str]) -> list[str]:
    for name in order:
        if name.removeprefix("-") not in columns:
            raise EtlError(f"order_by names {name}, and the columns are: {', '.join(columns)}.")
    return [duck.name(name.removeprefix("-")) + " DESC" * name.startswith("-") for name in order]


def _stored(
    db: duck.Connection, rows: str, order: Sequence[str], scratch: Path, picks: str = "*"
) -> Path:
    path = new_file(scratch)
    ordered = parquet_types.exact(db, f"SELECT {picks} FROM ({rows}) ORDER BY {', '.join(order)}")
    # Threads would move the bounds of row groups.
    db.execute(f"SET threads = 1; COPY (\n{ordered}\n) TO {duck.literal(str(path))}")
    return path


def _csv(rows: Path, to: Path) -> int:
    return write_csv(f"FROM {duck.parquet(rows)}", to)


def _parquet(rows: Path, to: Path) -> int:
    with duck.connect() as db:
        return int(
            db.execute(f"SELECT count(*) FROM {duck.parquet(rows.replace(to))}").fetchall()[0][0]
        )


def _xlsx(rows: Path, to: Path) -> int:
    from etl.export import workbook

    return workbook.write(rows, to)


# Each takes a Parquet file of the rows, and returns their number.
WRITERS: dict[str, Callable[[Path, Path], int]] = {
    ".csv": _csv,
    ".xlsx": _xlsx,
    ".parquet": _parquet,
}


def content_digest(path: Path) -> str:
    """A workbook also holds the time that it was saved, which is no part of its content."""
    if path.suffix != ".xlsx" or not zipfile.is_zipfile(path):
        return file_digest(path)
    content = hashlib.sha256()
    with zipfile.ZipFile(path) as book:
        for name in sorted(name for name in book.namelist() if not name.startswith("docProps/")):
            with book.open(name) as part:
                while block := part.read(1 << 20):
                    content.update(block)
    return content.hexdigest()
