"""What users have added to one of etl's tables, and how a change of its columns keeps that."""

import abc
import contextlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from etl.core.errors import EtlError
from etl.warehouse.schema import Schema
from etl.warehouse.session import Session
from etl.warehouse.table_mark import TableMark


@dataclass(frozen=True)
class Addition:
    """An index, a grant, a view or anything else that a user has attached to a table."""

    # Such as "the index by_day".
    name: str
    # The columns that it depends on.
    columns: Collection[str] = ()
    survives_retype: bool = True
    # Whether it refers to the table by name, and so works with a new table of that name.
    survives_swap: bool = False


@dataclass(frozen=True)
class Reference:
    """A foreign key that points at one of etl's tables."""

    name: str
    # The referencing table, as SQL.
    table: str
    # Each referencing column, with the column that it refers to.
    columns: Mapping[str, str]
    # Whether the database itself refuses to delete or change a row that is referred to.
    is_enforced: bool = False


@dataclass(frozen=True)
class ColumnChange:
    """How a load changes a table's columns. Names are in the table's letter case."""

    before: Schema
    # The columns of the new rows.
    incoming: Schema
    # The columns that users added, which must be kept with their values.
    theirs: list[str]
    dropped: list[str]
    retyped: Schema

    @classmethod
    def of(cls, before: Schema, incoming: Schema, ours: Collection[str], *, whole: bool) -> Self:
        """`ours` are etl's columns, in lower case. Only a `whole` load drops or retypes."""
        spelling = {column.lower(): column for column in before}
        incoming = {spelling.get(column.lower(), column): kind for column, kind in incoming.items()}
        lacking = [column for column in before if column not in incoming]
        theirs = [column for column in lacking if column.lower() not in ours]
        dropped = [column for column in lacking if column not in theirs]
        retyped = {c: kind for c, kind in incoming.items() if before.get(c, kind) != kind}
        return cls(before, incoming, theirs, dropped if whole else [], retyped if whole else {})

    @property
    def added(self) -> Schema:
        return {column: kind for column, kind in self.incoming.items() if column not in self.before}

    @property
    def after(self) -> Schema:
        kept = {column: kind for column, kind in self.before.items() if column not in self.dropped}
        return kept | self.retyped | self.added

    @property
    def alters(self) -> bool:
        return bool(self.added or self.dropped or self.retyped)

    def require_harmless(self, table: str, additions: Iterable[Addition]) -> None:
        """Raise if the change drops or retypes a column that one of the additions depends on."""
        for addition in additions:
            for column in addition.columns:
                if column in self.dropped:
                    fate = "is no longer among the rows"
                elif column in self.retyped and not addition.survives_retype:
                    fate = f"changes from {self.before[column]} to {self.retyped[column]}"
                else:
                    continue
                raise EtlError(
                    f"The column {column} of {table} {fate}, and {addition.name} needs it as it "
                    f"is. Nothing was changed. Drop {addition.name}, run again and create it "
                    "anew, or keep the column in the query."
                )


class SystemCatalog(abc.ABC):
    """Reads a database's system tables, and changes a table's columns in place."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._run = session.run
        self._name = session.dialect.name
        self._literal = session.dialect.literal

    @abc.abstractmethod
    def additions(self, table: str) -> list[Addition]:
        """All that users have attached to the table, apart from columns."""

    @abc.abstractmethod
    def references(self, table: str) -> list[Reference]:
        """The foreign keys that refer to the table."""

    @abc.abstractmethod
    def unique_keys(self, table: str) -> list[list[str]]:
        """The columns of each primary key and unique index."""

    @abc.abstractmethod
    def generated_columns(self, table: str) -> list[str]:
        """The columns that the database computes from other columns."""

    @abc.abstractmethod
    def upgrade(self, mark: TableMark) -> None:
        """Copy the mark from the table's comment, where release 0.1.0 kept it, if possible."""

    @abc.abstractmethod
    def altering(
        self, mark: TableMark, change: ColumnChange, key: Sequence[str]
    ) -> contextlib.AbstractContextManager[None]:
        """Change the columns around a block that replaces all rows. Readers see one step.

        With a `key`, the old rows keep their key values, so that the block can update them in
        place. Afterwards the table has this `mark`.
        """

    def prefers_copy(self, mark: TableMark, change: ColumnChange, partitions: int) -> bool:
        """Whether to swap in a filled copy, given that users have added nothing to the table."""
        # Readers go on while a copy is filled, and wait while columns change in place.
        return list(change.before.items()) != list(change.incoming.items())


def named_in(sql: str, names: Iterable[str]) -> list[str]:
    """The names that occur in the SQL of a view or trigger. It may find too many."""
    return [name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.I)]
