"""A table, or one partition of it, as a Luigi target."""

import datetime
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from etl.core import duck, frames, observation
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.engine.walk import cached_lookup
from etl.sources.rows import Rows
from etl.storage.target import Target, describe_fact, fact_digest
from etl.warehouse.base import Warehouse
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.prepared_load import as_stored
from etl.warehouse.schema import is_unbounded

if TYPE_CHECKING:
    import pandas
    import pyarrow

_NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
# These lead MySQL's primary key, which holds 3,072 bytes.
MAX_PARTITION_COLUMNS = 3
MAX_PARTITION_TEXT = 250


class Table(Target):
    """A table, or one partition of it. Its receipt is in `_etl_loads`, committed with its rows."""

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

    @property
    def place(self) -> Hashable:
        return self.warehouse, self.key

    def receipt(self) -> Receipt | None:
        return self.warehouse.receipt(self.name, self.values)

    @property
    def is_own(self) -> bool:
        return self.warehouse.is_own(self.name, self.values)

    def in_production(self) -> Self:
        return type(self)(self.warehouse.production, self.name, self.values)

    def production_receipt(self) -> Receipt | None:
        return self.in_production().receipt()

    def prepare_own(self) -> None:
        if self.warehouse is self.warehouse.production:
            raise EtlError(
                f"The warehouse of {self} was opened before the environment was chosen, and is "
                "production's. Open it in output(), or set ETL_ENV before Python starts."
            )

    def drop_own(self) -> None:
        if self.is_own:
            self.warehouse.drop_own(self.name, self.values)

    def last_receipt(self) -> Receipt | None:
        """The receipt of the rows that it holds, even if that has been voided to rebuild them."""
        return self.receipt() or self.warehouse.last_receipt(self.name, self.values)

    def absence(self) -> str:
        tables = cached_lookup((self.warehouse, "tables"), self.warehouse.tables)
        return "not loaded" if self.name in tables else "table does not exist"

    def columns(self) -> dict[str, str]:
        return self.warehouse.columns(self.name)

    def count(self) -> int:
        """The rows that it holds now. Its receipt has the number that it should hold."""
        return self.warehouse.count(self.name, self.values)

    def wait_for_writes(self) -> None:
        self.warehouse.wait_for_writes(self.name, self.values)

    def to_arrow(self) -> "pyarrow.Table":
        """All its rows, in the table's own types."""
        from etl.warehouse.arrow_results import arrow_schema

        rows = self.warehouse.query(self._select("*"), self.values)
        # A query's result has the widest type of each kind.
        exact = {n: kind for n, kind in self.columns().items() if not is_unbounded(kind)}
        own = {field.name: field for field in arrow_schema(exact)}
        for place, name in enumerate(rows.column_names):
            if name in own and str(own[name].type) != "string":
                rows = rows.set_column(place, own[name], rows[name].cast(own[name].type))
        return rows

    def to_pandas(self) -> "pandas.DataFrame":
        """As `to_arrow()`. The columns keep their Arrow types, so no value is altered."""
        return frames.to_pandas(self.to_arrow())

    def copy(self, scratch: Path) -> Rows:
        """Its rows, in a file."""
        if "merge" in self.warehouse.modes:
            return self.warehouse.matching(self.name, None, scratch, self.values)
        return Rows.arrow(self.to_arrow(), scratch)

    def contents(self, loaded: Receipt) -> ContentSummary:
        """Summarise all the rows that it holds now, in the same way as for that receipt."""
        columns, dialect = loaded.stored["columns"], self.warehouse.dialect
        own = {name: kind for name, kind in columns.items() if name not in self.values}
        if loaded.stored.get("is_resident"):
            rows = f"{dialect.name(self.name)} t WHERE {dialect.within(self.values)}"
            return ContentSummary.in_warehouse(self.warehouse.row, dialect, rows, own)
        total = ContentSummary()
        with duck.connect(shared=True) as engine:
            select = self._select(", ".join(map(duck.name, columns)))
            for chunk in self.warehouse.stream(select, self.values):
                engine.register("chunk", chunk)
                total = total.plus(ContentSummary.of(engine, "chunk", own))
        return total

    def _select(self, columns: str) -> str:
        where = " AND ".join(f'"{column}" = ${column}' for column in self.values) or "TRUE"
        return f'SELECT {columns} FROM "{self.name}" WHERE {where}'

    def _note_fact_read(self, key: str | None, found: str) -> None:
        if (pipeline := self.warehouse.pipeline) is not None:
            partition = as_stored(self.values)
            read = TableFactsRead(str(self), found, key, pipeline, self.name, partition)
            observation.note(read.kind, f"{pipeline}:{read}", lambda: read)

    def discard(self) -> None:
        self.warehouse.void_receipt(self.name, self.values)

    def __str__(self) -> str:
        values = ", ".join(f"{column}={value}" for column, value in self.values.items())
        return f"{self.name}[{values}]" if values else self.name


@dataclass(frozen=True)
class TableFactsRead(observation.Observation):
    """One or all of the `facts` of a table or a partition."""

    kind = "table facts"
    key: str | None
    pipeline: str
    table: str
    partition: dict[str, object]

    def has_changed(self, reader: observation.Reader) -> bool:
        receipt = Warehouse.of(self.pipeline).receipt(self.table, self.partition)
        if receipt and reader.label in receipt.upstream_readers:
            return False
        return fact_digest(receipt.facts if receipt else {}, self.key) != self.digest

    def __str__(self) -> str:
        return describe_fact(self.key, self.name)


def _fits(item: tuple[str, object]) -> bool:
    column, value = item
    if isinstance(value, str):
        is_plain = len(value) <= MAX_PARTITION_TEXT and "\0" not in value
    else:
        is_plain = isinstance(value, int | datetime.date) and not getattr(value, "tzinfo", None)
    return is_plain and bool(_NAME.fullmatch(column))
