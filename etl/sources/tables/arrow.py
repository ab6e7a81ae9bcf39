"""Reads files into an Arrow table, for `to_arrow()` and `to_pandas()`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from etl.core import duck
from etl.core.errors import EtlError, one_line
from etl.sources.tables.columns import Declaration, names
from etl.sources.tables.file_rows import FileRows
from etl.sources.tables.reading import read
from etl.sources.tables.spelling import Spelling

if TYPE_CHECKING:
    import pyarrow


def to_arrow(
    paths: Sequence[Path], columns: Declaration | None = None, spelling: Spelling | None = None
) -> "pyarrow.Table":
    """All rows of these files. A bad row is an error, because there is no quarantine here."""
    import pyarrow

    with tempfile.TemporaryDirectory() as folder, duck.connect(Path(folder), shared=True) as db:
        table = read(paths, Path(folder), names(columns or {}), spelling)
        if columns:
            table = table.typed(columns, spelling)
        if not table.columns:
            return pyarrow.table({})
        require_no_fault(db, table)
        picks = ", ".join(map(duck.name, table.columns))
        return db.sql(f"SELECT {picks} FROM ({table.traced})").to_arrow_table()


def require_no_fault(db: duck.Connection, table: FileRows) -> None:
    """Raise at the first row that could not be read or typed."""
    faulty = f"SELECT _file, _row, _fault FROM ({table.traced}) WHERE _fault IS NOT NULL"
    for file, row, fault in db.execute(f"{faulty} ORDER BY ALL LIMIT 1").fetchall():
        raise EtlError(
            f"In {file}, row {row:,}: {one_line(fault)}. To set such rows aside, read the "
            "file through an etl.SqlTask or an etl.LoadTask."
        )
