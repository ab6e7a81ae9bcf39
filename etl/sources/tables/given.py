"""Numbers the rows that a task has computed, so that they can be checked like a file's."""

from pathlib import Path

from etl.core import duck, parquet_types
from etl.core.errors import EtlError
from etl.sources.rows import Rows, new_file
from etl.sources.tables import parquet
from etl.sources.tables.columns import OWN
from etl.sources.tables.file_rows import FileRows

# Stands for the file's name in messages and in the quarantine.
NEW_ROWS = "the new rows"


def numbered(rows: Rows, scratch: Path) -> FileRows:
    """The rows with a `_file` and a `_row`. Those that were read from files keep their own."""
    if isinstance(rows, FileRows):
        return rows
    with duck.connect(scratch, shared=True) as db:
        if taken := sorted(set(OWN) & set(db.sql(rows.sql).columns)):
            raise EtlError(f"Rows that are checked cannot have a column {taken[0]}. Rename it.")
        places = f", {duck.literal(NEW_ROWS)} AS _file, file_row_number + 1 AS _row"
        return copied(db, rows, scratch, places)


def copied(db: duck.Connection, rows: Rows, scratch: Path, places: str = "") -> FileRows:
    """A copy of rows that have a `_file` and a `_row`, or get them from the SQL in `places`."""
    path, exact = new_file(scratch), parquet_types.exact(db, rows.subquery)
    copy = f"COPY (\n{exact}\n) TO {duck.literal(str(path))} (ROW_GROUP_SIZE 30000)"
    [(count,)] = db.execute(copy).fetchall()
    types, _ = parquet.describe(db, path, NEW_ROWS)
    blank = "".join(f", NULL::TEXT AS {name}" for name in ("_fault", "_text") if name not in types)
    columns = {name: kind for name, kind in types.items() if name not in OWN}
    sql = f"SELECT *{places}{blank} FROM {duck.parquet(path)}"
    return FileRows.as_read(NEW_ROWS, columns, count, sql, scratch, size=3 * path.stat().st_size)
