"""`Rows`, the one type for a set of rows: a query that any DuckDB connection can run."""

import os
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etl.core import duck, frames, parquet_types
from etl.engine.project_files import note_file, note_files_in_query
from etl.storage.target import OnDisk


@dataclass(frozen=True)
class Rows:
    """A set of rows, as a DuckDB SELECT over files. Nothing is read until the rows are used."""

    sql: str
    # The names and DuckDB types of the columns. Empty if they have not been looked up.
    columns: dict[str, str] = field(default_factory=dict, kw_only=True, compare=False)
    # The number of rows, if they have been counted.
    count: int | None = field(default=None, kw_only=True)
    # True if the query only scans Parquet files that will not change before the task publishes.
    is_stored: bool = field(default=False, kw_only=True)
    # The Parquet files that the query scans, if it does nothing else.
    files: tuple[Path, ...] = field(default=(), kw_only=True, compare=False)

    def __post_init__(self) -> None:
        # DuckDB opens files out of Python's sight, so the engine looks for their names.
        if not self.is_stored:
            note_files_in_query(self.sql)

    @staticmethod
    def of(query: str, values: Mapping[str, object] | None = None, **views: "Rows") -> "Rows":
        """The result of a query that names `views` as tables, and `values` as `$name`."""
        selects = {name: rows.subquery for name, rows in views.items()}
        return Rows(duck.over(duck.bound(query, values or {}), selects))

    @staticmethod
    def parquet(*paths: str | os.PathLike[str]) -> "Rows":
        """The rows of these Parquet files."""
        for path in paths:
            note_file(path)
        files = tuple(map(Path, paths))
        is_stored = all(isinstance(path, OnDisk) for path in paths)
        return Rows(f"SELECT * FROM {duck.parquet(*paths)}", is_stored=is_stored, files=files)

    @staticmethod
    def arrow(table: Any, scratch: Path) -> "Rows":
        """The rows of an Arrow table or a pandas DataFrame, through a file in `scratch`."""
        import pyarrow.parquet

        path = new_file(scratch)
        pyarrow.parquet.write_table(frames.to_arrow(table), path)
        return scan(path)

    @property
    def subquery(self) -> str:
        """The query in parentheses, to follow FROM."""
        return f"(\n{self.sql.rstrip().removesuffix(';')}\n)"

    def stored(self, db: duck.Connection, scratch: Path) -> "Rows":
        """A copy in a file, for rows that are read several times, or later."""
        path, rows = new_file(scratch), parquet_types.exact(db, self.subquery)
        # Larger row groups of long rows would take much memory.
        copy = f"COPY (\n{rows}\n) TO {duck.literal(str(path))} (ROW_GROUP_SIZE 30000)"
        db.execute(copy)
        return scan(path)


def as_rows(rows: Any, scratch: Path) -> Rows:
    """`Rows` as they are, and a DataFrame or an Arrow table as `Rows`."""
    return rows if isinstance(rows, Rows) else Rows.arrow(rows, scratch)


def of_chunks(chunks: Iterable[Any], scratch: Path) -> Rows:
    """The rows of several Arrow tables with the same columns, one in memory at a time."""
    parts = (Rows.arrow(chunk, scratch).subquery for chunk in chunks)
    return Rows(" UNION ALL ".join(parts), is_stored=True)


def scan(path: Path) -> Rows:
    """The rows of a Parquet file that nothing will change."""
    return Rows(f"SELECT * FROM {duck.parquet(path)}", is_stored=True)


def new_file(scratch: Path) -> Path:
    """A path for a Parquet file that does not exist yet."""
    return scratch / f"{uuid.uuid4().hex}.parquet"
