"""A set of rows, as a query that any connection can run."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etl.core import duck, frames, parquet_types
from etl.engine.project_files import note_file, note_files_in_query
from etl.storage.files import File


@dataclass(frozen=True)
class Rows:
    """A DuckDB SELECT that reads only files, so that any connection can stream it."""

    sql: str
    # Whether it only scans Parquet files that stay as they are until the task has published.
    is_stored: bool = field(default=False, kw_only=True)
    # How many there are, if they have been checked.
    count: int | None = field(default=None, kw_only=True)
    # The Parquet files that it scans, if that is all that it does.
    files: tuple[Path, ...] = field(default=(), kw_only=True, compare=False)

    def __post_init__(self) -> None:
        if type(self) is Rows and not self.is_stored:
            note_files_in_query(self.sql)

    @staticmethod
    def of(query: str, values: Mapping[str, object] | None = None, **views: "Rows") -> "Rows":
        """The result of a query that names `views` as tables, and `values` as `$name`."""
        selects = {name: rows.subquery for name, rows in views.items()}
        return Rows(duck.over(duck.bound(query, values or {}), selects))

    @staticmethod
    def parquet(*paths: str | os.PathLike[str]) -> "Rows":
        for path in paths:
            note_file(path)
        files = tuple(map(Path, paths))
        is_stored = all(isinstance(path, File) for path in paths)
        return Rows(f"SELECT * FROM {duck.parquet(*paths)}", is_stored=is_stored, files=files)

    @staticmethod
    def arrow(table: Any, scratch: Path) -> "Rows":
        """An Arrow table, such as a query's result, or a pandas DataFrame."""
        import pyarrow.parquet

        pyarrow.parquet.write_table(frames.to_arrow(table), path := new_file(scratch))
        return scan(path)

    @property
    def subquery(self) -> str:
        return f"(\n{self.sql.rstrip().removesuffix(';')}\n)"

    def stored(self, engine: duck.Connection, scratch: Path) -> "Rows":
        """A copy in a file, for rows that are read several times, or later."""
        path, rows = new_file(scratch), parquet_types.exact(engine, self.subquery)
        # Larger row groups of long rows would take much memory.
        engine.execute(f"COPY (\n{rows}\n) TO {duck.literal(str(path))} (ROW_GROUP_SIZE 30000)")
        return scan(path)


def scan(path: Path) -> Rows:
    """The rows of a Parquet file that nothing will change."""
    return Rows(f"SELECT * FROM {duck.parquet(path)}", is_stored=True)


def new_file(scratch: Path) -> Path:
    return scratch / f"{uuid.uuid4().hex}.parquet"
