"""Loads without a task, and reads them back."""

import tempfile
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pyarrow

from etl import Rows, Table
from etl.core.receipt import Receipt, Recipe
from etl.warehouse.prepared_load import Load


def _change(table, rows, scratch, mode="replace", **options):
    rows = Rows(rows) if isinstance(rows, str) else Rows.arrow(pyarrow.table(rows), scratch)
    return Load(mode, table.name, rows, scratch, table.values, **options)


def _receipt():
    return Receipt(Recipe(uuid.uuid4().hex), datetime.now(UTC))


def load(table: Table, rows, mode="replace", **options):
    """`rows` is a SELECT for DuckDB, or columns of values by name."""
    with tempfile.TemporaryDirectory() as folder:
        change = _change(table, rows, Path(folder), mode, **options)
        return table.warehouse.commit([change.prepared(_receipt(), table.warehouse)])


def rebuild(table: Table, partitions, **options):
    """`partitions` has the rows for each value of the column `p`."""
    with tempfile.TemporaryDirectory() as folder:
        changes = [
            _change(table.partition(p=p), rows, Path(folder), **options)
            for p, rows in partitions.items()
        ]
        prepared = [change.prepared(_receipt(), table.warehouse) for change in changes]
        return table.warehouse.rebuild(prepared)


def tuples(result):
    return list(zip(*(column.to_pylist() for column in result.columns), strict=True))


def held(table: Table, columns="*"):
    """The rows of the whole table, sorted."""
    return sorted(tuples(table.warehouse.query(f'SELECT {columns} FROM "{table.name}"')), key=repr)
