"""A table, or one partition of it, as a Luigi target."""

import datetime
import re
from collections.abc import Mapping
from typing import Self

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.targets import Target
from etl.core.walk import once_per_walk
from etl.warehouse.base import Warehouse

_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
# These lead MySQL's primary key, which holds 3,072 bytes.
MAX_PARTITION_COLUMNS = 3
MAX_PARTITION_TEXT = 250


class Table(Target):
    """Its receipt is a row of `_etl_loads`, committed with the data."""

    def __init__(
        self, warehouse: Warehouse, name: str, values: Mapping[str, object] | None = None
    ) -> None:
        if not _NAME.fullmatch(name):
            raise EtlError(
                f"{name!r} cannot name a table. Use up to 48 lower-case letters, digits and _."
            )
        self.warehouse = warehouse
        self.name = name
        self.values = dict(values or {})
        if len(self.values) > MAX_PARTITION_COLUMNS or not all(map(_fits, self.values.items())):
            raise EtlError(
                f"{self} cannot be a partition. Use up to {MAX_PARTITION_COLUMNS} lower-case "
                f"columns, each with a whole number, a date or up to {MAX_PARTITION_TEXT} "
                "characters of text."
            )

    @classmethod
    def of(cls, warehouse: Warehouse, name: str, receipt: Receipt) -> Self:
        """The table or partition that a stored receipt describes."""
        return cls(warehouse, name, receipt.stored["partition"])

    def partition(self, **values: object) -> Self:
        """The rows with these values. A load fills these columns itself."""
        return type(self)(self.warehouse, self.name, {**self.values, **values})

    @property
    def key(self) -> str:
        return f"table {self}"

    def receipt(self) -> Receipt | None:
        return self.warehouse.receipt(self.name, self.values)

    def absence(self) -> str:
        tables = once_per_walk(("tables", self.warehouse), self.warehouse.tables)
        return "not loaded" if self.name in tables else "table is missing or was dropped"

    def columns(self) -> dict[str, str]:
        return self.warehouse.columns(self.name)

    def count(self) -> int:
        """The rows that it holds now. Its receipt has the number that it should hold."""
        return self.warehouse.count(self.name, self.values)

    def settle(self) -> None:
        self.warehouse.settle(self.name, self.values)

    def publish(self, receipt: Receipt) -> None:
        """The load has committed already; a `build()` that made none is a mistake."""
        stored = self.receipt()
        if stored is None or stored.recipe != receipt.recipe:
            raise EtlError(f"build() did not load {self}. Call replace(), append() or merge().")

    def discard(self) -> None:
        self.warehouse.forget(self.name, self.values)

    def __str__(self) -> str:
        values = ", ".join(f"{column}={value}" for column, value in self.values.items())
        return f"{self.name}[{values}]" if values else self.name


def _fits(item: tuple[str, object]) -> bool:
    column, value = item
    if isinstance(value, str):
        is_plain = len(value) <= MAX_PARTITION_TEXT and "\0" not in value
    else:
        is_plain = isinstance(value, int | datetime.date) and not getattr(value, "tzinfo", None)
    return is_plain and bool(_NAME.fullmatch(column))
