"""Describes a warehouse's tables. Only `first_rows` queries one; the rest uses receipts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from etl.core import duck
from etl.core.receipt import Receipt
from etl.operate.dependencies import Output
from etl.operate.stored import listed_tables
from etl.warehouse.base import Warehouse

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True)
class StoredTable:
    warehouse: Warehouse
    name: str
    # Empty for a table or a view that etl did not make.
    pipeline: str
    # By partition key.
    receipts: dict[str, Receipt]
    outputs: list[Output]
    # False if it is listed in the raw layer, and the warehouse has lost it.
    exists: bool

    @property
    def rows(self) -> int | None:
        """The number of rows that were loaded, or None if there is no receipt."""
        return sum(r.stored["rows"] for r in self.receipts.values()) if self.receipts else None

    @property
    def loaded_at(self) -> datetime | None:
        return max((receipt.built_at for receipt in self.receipts.values()), default=None)

    def nulls(self) -> dict[str, int]:
        """Return the number of NULLs in each column whose values every load has counted."""
        contents = [receipt.stored.get("contents", {}) for receipt in self.receipts.values()]
        filled = [each.get("filled") or {} for each in contents]
        columns = set(filled[0]).intersection(*filled) if filled else set()
        rows = self.rows or 0
        return {column: rows - sum(each[column] for each in filled) for column in columns}


def tables_in(warehouse: Warehouse) -> list[StoredTable]:
    """Return the warehouse's tables, and those that it has lost."""
    receipts: dict[str, dict[str, Receipt]] = defaultdict(dict)
    for (name, key), receipt in warehouse.receipts().items():
        receipts[name][key] = receipt
    listed = {name: owner for owner, name in listed_tables() if Warehouse.of(owner) == warehouse}
    held, found = set(warehouse.tables()), []
    for name in sorted(held | listed.keys()):
        outputs = [Output.of(_key(name, r), r, name) for r in receipts[name].values()]
        pipeline = listed.get(name) or next((output.task[0] for output in outputs), "")
        found.append(StoredTable(warehouse, name, pipeline, receipts[name], outputs, name in held))
    return found


def _key(name: str, receipt: Receipt) -> str:
    values = ", ".join(f"{column}={value}" for column, value in receipt.stored["partition"].items())
    return f"table {name}[{values}]" if values else f"table {name}"


def first_rows(
    warehouse: Warehouse, name: str, partition: Mapping[str, object], count: int
) -> "pyarrow.Table":
    """Return some rows of one partition.

    They are not sorted, so that the query ends at once and keeps no load waiting. A query of the
    whole table would make PostgreSQL lock every partition.
    """
    where = " AND ".join(f"{duck.name(column)} = ${column}" for column in partition) or "TRUE"
    select = f"SELECT * FROM {duck.name(name)} WHERE {where} LIMIT {count}"
    return warehouse.query(select, partition)


def readable(rows: "pyarrow.Table", *, keep_nested: bool = False) -> "pyarrow.Table":
    """Turn intervals, lists and structs into the text that DuckDB prints for them.

    Python would print them as `MonthDayNano(...)` or `[Decimal('1.5')]`. With `keep_nested`, a list
    or a struct stays as it is, unless it holds an interval.
    """
    import pyarrow

    for position, field in enumerate(rows.schema):
        has_interval = "month_day_nano_interval" in str(field.type)
        if has_interval or (pyarrow.types.is_nested(field.type) and not keep_nested):
            with duck.connect(shared=True) as db:
                column = db.from_arrow(pyarrow.table({"value": rows.column(position)}))
                texts = column.select("value::VARCHAR").to_arrow_table().column(0)
            rows = rows.set_column(position, field.name, texts)
    return rows
