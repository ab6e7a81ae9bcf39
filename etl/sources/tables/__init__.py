"""The one reader of users' tables: CSV, JSON, Parquet and xlsx, as people really save them."""

from etl.sources.tables.arrow import require_no_fault, to_arrow
from etl.sources.tables.columns import DELETED, Column, names, snake_case
from etl.sources.tables.file_rows import FileRows
from etl.sources.tables.given import numbered
from etl.sources.tables.reading import header, label, read, read_each
from etl.sources.tables.spelling import Spelling

__all__ = [
    "DELETED",
    "Column",
    "FileRows",
    "Spelling",
    "header",
    "label",
    "names",
    "numbered",
    "read",
    "read_each",
    "require_no_fault",
    "snake_case",
    "to_arrow",
]
