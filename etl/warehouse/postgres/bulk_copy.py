"""Sends rows to PostgreSQL with COPY, as text or in the binary format."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.sources.rows import Rows
from etl.warehouse import streaming
from etl.warehouse.postgres.types import binary_type

# Fewer rows go as text, since importing Arrow would take longer than binary saves.
FEWEST_BINARY_ROWS = 200_000
_BUFFER_BYTES = 64 * 1024


@dataclass(frozen=True)
class Copier:
    """Runs COPY in a session's transaction. Each method returns the number of rows copied.

    Rows can be frozen only in a table that the same transaction created. Frozen rows are visible
    to older snapshots too, which would otherwise find the new table empty.
    """

    cursor: Any
    # Ends a statement that takes longer than the URL's `timeout`.
    deadline: Callable[[], contextlib.AbstractContextManager[None]]
    scratch: Path | None

    def from_rows(self, table: str, rows: Rows, columns: Sequence[str], *, freeze: bool) -> int:
        """Stream rows from outside the database into these columns."""
        form = "text"
        encode: streaming.Encoder = streaming.write_tab_separated
        if (rows.count or 0) >= FEWEST_BINARY_ROWS and self._types_match(table, rows, columns):
            from etl.warehouse.postgres import binary

            form, encode = "binary", binary.write
        copy = f"COPY {_target(table, columns)} FROM STDIN (FORMAT {form}, FREEZE {freeze})"
        with streaming.piped(rows, self.scratch, encode) as pipe, self.deadline():
            self.cursor.copy_expert(copy, pipe, size=_BUFFER_BYTES)
        return int(self.cursor.rowcount)

    def frozen_from_query(self, table: str, select: str, columns: Sequence[str]) -> int:
        """Copy a query's rows out to a file and back in, since INSERT cannot freeze rows."""
        copy = f"COPY {_target(table, columns)} FROM STDIN (FREEZE)"
        with tempfile.TemporaryFile(dir=self.scratch) as file, self.deadline():
            self.cursor.copy_expert(f"COPY ({select}) TO STDOUT", file)
            file.seek(0)
            self.cursor.copy_expert(copy, file, size=_BUFFER_BYTES)
        return int(self.cursor.rowcount)

    def _types_match(self, table: str, rows: Rows, columns: Sequence[str]) -> bool:
        """Whether the columns have exactly the rows' types, since a binary COPY casts nothing."""
        # The query's lock keeps the types from changing until the commit.
        with self.deadline():
            self.cursor.execute(f"SELECT {_names(columns)} FROM {duck.name(table)} WHERE false")
        found = [column.type_code for column in self.cursor.description]
        return found == [binary_type(kind) for kind in rows.columns.values()]


def _target(table: str, columns: Sequence[str]) -> str:
    return f"{duck.name(table)} ({_names(columns)})"


def _names(columns: Sequence[str]) -> str:
    return ", ".join(map(duck.name, columns))
