"""A model's rows, which wait in a table of the warehouse until they are published."""

from dataclasses import dataclass

from etl.sources.rows import Rows
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.table_mark import TableMark


@dataclass(frozen=True, kw_only=True)
class BuiltRows(Rows):
    """Unlike that of other rows, its `sql` runs in the warehouse, and has the warehouse's types."""

    table: str
    contents: ContentSummary
    # Set if the table is fit to be renamed into the place of the model's own table.
    mark: TableMark | None = None
