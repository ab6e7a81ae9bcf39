"""The one reader of users' tables: CSV, JSON, Parquet and xlsx, as people really save them.

A file goes through two steps:

1. `read()` recognises its format (`formats`), and parses it into a Parquet file whose values are
   all text (`csv_*`, `json_*`, `workbook`). A Parquet file is read in place.
2. `FileRows.typed()` works out how its dates and numbers are written (`inference`), and wraps the
   rows in SQL that casts them (`casts`, `text_sql`, `precision`).

Neither step drops a bad row. Its reason goes into the column `_fault`, for the quarantine.
"""

from etl.sources.tables.arrow import require_no_fault, to_arrow
from etl.sources.tables.columns import DELETED, Column, key, names, snake_case, unused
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
    "key",
    "label",
    "names",
    "numbered",
    "read",
    "read_each",
    "require_no_fault",
    "snake_case",
    "to_arrow",
    "unused",
]
