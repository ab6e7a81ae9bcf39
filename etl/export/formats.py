"""Writes rows as CSV, xlsx or Parquet. Equal rows give equal content."""

import hashlib
import shutil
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
    """Write the tables' rows to a Parquet file, always sorted, since a table has no order."""
    rows = " UNION ALL BY NAME ".join(part.copy(scratch).subquery for part in parts)
    with duck.connect(scratch) as db:
        columns = db.sql(rows).columns
        return _write_sorted(
            db, rows, [*_order_terms(order, columns), *map(duck.name, columns)], scratch
        )


def rows_of_files(paths: Sequence[Path], order: Sequence[str], scratch: Path) -> Path:
    """Write the files' rows to a Parquet file, in their own order unless `order` is given."""
    table = tables.read(paths, scratch)
    if not table.columns:
        raise EtlError(f"{table.name} has no columns to export.")
    with duck.connect(scratch) as db:
        tables.require_no_fault(db, table)
        original_order = [
            f"list_position({duck.literal([tables.label(p) for p in paths])}, _file)",
            "_row",
        ]
        by = [*_order_terms(order, list(table.columns)), *original_order]
        selected = ", ".join(map(duck.name, table.columns))
        return _write_sorted(db, table.traced, by, scratch, selected)


def _order_terms(order: Sequence[str], columns: Sequence[str]) -> list[str]:
    terms = []
    for name in order:
        column = name.removeprefix("-")
        if column not in columns:
            raise EtlError(f"order_by names {name}, and the columns are: {', '.join(columns)}.")
        terms.append(f"{duck.name(column)} DESC" if name.startswith("-") else duck.name(column))
    return terms


def _write_sorted(
    db: duck.Connection, rows: str, order: Sequence[str], scratch: Path, selected: str = "*"
) -> Path:
    path = new_file(scratch)
    ordered = parquet_types.exact(
        db, f"SELECT {selected} FROM ({rows}) ORDER BY {', '.join(order)}"
    )
    # With several threads, the row groups would differ from run to run.
    db.execute(f"SET threads = 1; COPY (\n{ordered}\n) TO {duck.literal(str(path))}")
    return path


def _csv(rows: Path, to: Path) -> int:
    return write_csv(f"FROM {duck.parquet(rows)}", to)


def _parquet(rows: Path, to: Path) -> int:
    shutil.move(rows, to)
    with duck.connect() as db:
        [(count,)] = db.execute(f"SELECT count(*) FROM {duck.parquet(to)}").fetchall()
    return int(count)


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
    """Return a digest of a file's content, without the time at which a workbook was saved."""
    if path.suffix != ".xlsx" or not zipfile.is_zipfile(path):
        return file_digest(path)
    content = hashlib.sha256()
    with zipfile.ZipFile(path) as book:
        for name in sorted(name for name in book.namelist() if not name.startswith("docProps/")):
            with book.open(name) as part:
                while block := part.read(1 << 20):
                    content.update(block)
    return content.hexdigest()
