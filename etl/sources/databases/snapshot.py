"""What each kind of database provides: a consistent view of one table or query."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, BinaryIO

from etl.core.errors import EtlError


@dataclass(frozen=True)
class Selection:
    """What to read: a table or a query. With no `columns`, all are read."""

    table: str | None
    query: str | None
    columns: Sequence[str] = ()

    def __str__(self) -> str:
        return self.table or "the query"


@dataclass(frozen=True)
class SourceColumn:
    name: str
    # The DuckDB type that the catalogue's type stands for.
    type: str
    # The source's SQL for its value, in a form that DuckDB reads exactly.
    sql: str
    # If the source does not enforce the type: a regular expression for the values that fit it.
    pattern: str | None = None


class Snapshot(abc.ABC):
    """A read-only transaction. In its statements, the table or query has the alias `q`."""

    # Whether a column of text may be a cursor, since the database has no type for times.
    times_are_text = False

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.columns: list[SourceColumn] = []
        # The table's primary key, and whether it is certain to be unique and never NULL.
        self.key: list[str] = []
        self.is_key_enforced = False

    @abc.abstractmethod
    def run(self, sql: str) -> Sequence[Any]: ...

    @abc.abstractmethod
    def export(self, columns: Sequence[SourceColumn], condition: str, to: BinaryIO) -> int:
        """Write the rows in the format that `copy_text` reads, and return their number."""

    @abc.abstractmethod
    def end(self) -> None:
        """End the transaction. The source cannot clean up old rows while it lasts."""

    def position(self) -> dict[str, Any] | None:
        """Return this snapshot's position, for a later `written_since()`. None if unsupported."""
        return None

    def written_since(self, position: dict[str, Any]) -> str | None:
        """Return a condition that all rows written since `position` meet. None if none is safe."""
        return None

    def at_least(self, column: SourceColumn, value: int | date) -> str:
        literal = value if isinstance(value, int) else f"'{value}'"
        return f"q.{self.quoted(column.name)} >= {literal} OR q.{self.quoted(column.name)} IS NULL"

    def count(self) -> int:
        return int(self.run(f"SELECT count(*) FROM {self.relation}")[0][0])

    def column(self, name: str, purpose: str, remedy: str = "") -> SourceColumn:
        """Find a column by its exact name, or else ignoring case. `purpose` is for the error."""
        exact = [column for column in self.columns if column.name == name]
        if found := exact or [c for c in self.columns if c.name.lower() == name.lower()]:
            return found[0]
        raise EtlError(
            f"The {purpose} needs the column {name}, and those read from {self.selection} are: "
            f"{', '.join(column.name for column in self.columns)}. {remedy}".strip()
        )

    @staticmethod
    def quoted(name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    @property
    def table(self) -> str:
        return ".".join(map(self.quoted, (self.selection.table or "").split(".", 1)))

    @property
    def relation(self) -> str:
        if query := self.selection.query:
            # The line breaks end any comment.
            return f"(\n{query.strip().removesuffix(';')}\n) q"
        return f"{self.table} q"

    @property
    def select(self) -> str:
        """A SELECT of the chosen columns, unconverted."""
        chosen = ", ".join(f"q.{self.quoted(name)}" for name in self.selection.columns)
        return f"SELECT {chosen or '*'} FROM {self.relation}"


def decimal(precision: int, scale: int) -> str:
    """The type of a decimal column, which is text if no warehouse's DECIMAL can hold it."""
    return f"DECIMAL({precision},{scale})" if 0 <= scale <= precision <= 38 else "VARCHAR"
