"""Loads without a task, and reads them back."""

import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pyarrow

from etl import Rows, Table
from etl.core.receipt import Receipt, Recipe
from etl.warehouse.change import Load


def load(table: Table, rows, mode="replace", **options):
    """`rows` is a SELECT for DuckDB, or columns of values by name."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows = Rows(rows) if isinstance(rows, str) else Rows.arrow(pyarrow.table(rows), scratch)
        receipt = Receipt(Recipe(uuid.uuid4().hex), datetime.now(UTC))
        change = Load(mode, table.name, rows, scratch, table.values, **options)
        return table.warehouse.load([change], receipt)


def tuples(result):
    return list(zip(*(column.to_pylist() for column in result.columns), strict=True))


def held(table: Table, columns="*"):
    """The rows of the whole table, sorted."""
    return sorted(tuples(table.warehouse.query(f'SELECT {columns} FROM "{table.name}"')), key=repr)
