"""The one reader of users' tables: CSV, JSON, Parquet and xlsx, as people really save them."""

from etl.sources.tables.arrow import require_no_fault, to_arrow
from etl.sources.tables.columns import DELETED, Column, names, snake_case
from etl.sources.tables.reading import header, label, read, read_each
from etl.sources.tables.spelling import Spelling
from etl.sources.tables.table import Table

__all__ = [
    "DELETED",
    "Column",
    "Spelling",
    "Table",
    "header",
    "label",
    "names",
    "read",
    "read_each",
    "require_no_fault",
    "snake_case",
    "to_arrow",
]
