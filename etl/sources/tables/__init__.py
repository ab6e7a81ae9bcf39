"""The one reader of users' tables: CSV, JSON and Parquet, as people really save them."""

from etl.sources.tables.columns import Column, names, snake_case
from etl.sources.tables.reading import header, read
from etl.sources.tables.spelling import Spelling
from etl.sources.tables.table import Table

__all__ = ["Column", "Spelling", "Table", "header", "names", "read", "snake_case"]
