"""Rows that the warehouse has computed, and holds in a table of their own until they commit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from etl.warehouse.contents import Contents
from etl.warehouse.mark import Mark
from etl.warehouse.portable import Portable


@dataclass(frozen=True)
class Resident(Portable):
    """Unlike that of other rows, its `sql` runs in the warehouse, and has the warehouse's types."""

    table: str
    contents: Contents
    # Set if the table is fit to be renamed into the place of the one that it is for.
    mark: Mark | None = None

    def only(self, columns: Sequence[str]) -> "Resident":
        part = super().only(columns)
        return replace(self, sql=part.sql, schema=part.schema, mark=None)
