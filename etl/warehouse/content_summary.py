"""A count and checksum of a table's rows, which a merge can update without reading them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from etl.core import duck
from etl.warehouse.dialect import Dialect
from etl.warehouse.schema import Schema

# This value changes if DuckDB ever changes its hash. Older checksums cannot be compared then.
_SAMPLE = "hash(1::BIGINT, 1.5::DOUBLE, 1.5::DECIMAL(30,2), DATE '2000-01-01', repeat('ab', 20))"


@dataclass(frozen=True)
class ContentSummary:
    rows: int = 0
    # The sum of a hash of each row, so it does not depend on their order.
    checksum: int = 0
    # For each column, the number of rows in which it is not NULL.
    filled: dict[str, int] = field(default_factory=dict)
    hash_version: int = 0

    @classmethod
    def of(cls, engine: duck.Connection, rows: str, columns: Schema) -> Self:
        """Summarise the rows of a FROM clause, cast to `columns`. A missing column is NULL."""
        has = {name.lower() for name in engine.sql(f"FROM {rows}").columns}
        typed = ", ".join(
            f"{duck.name(name) if name.lower() in has else 'NULL'}::{kind} AS c{number}"
            for number, (name, kind) in enumerate(columns.items())
        )
        names = [f"c{number}" for number in range(len(columns))]
        # Hashed twice: DuckDB combines columns so simply that changes could cancel out in the sum.
        measures = ["count(*)", f"sum(hash(hash({', '.join(names) or 0})))", _SAMPLE]
        measures += [f"count({name})" for name in names]
        [(count, checksum, version, *filled)] = engine.execute(
            f"SELECT {', '.join(measures)} FROM (SELECT {typed or 0} FROM {rows})"
        ).fetchall()
        return cls(count, checksum or 0, dict(zip(columns, filled, strict=True)), version)

    @classmethod
    def in_warehouse(
        cls, ask: Callable[[str], Sequence[Any]], dialect: Dialect, rows: str, columns: Schema
    ) -> Self:
        """Like `of()`, but with the warehouse's own hash. `ask` runs a one-row query there."""
        typed = {dialect.name(name): kind for name, kind in columns.items()}
        each_row = dialect.typed_row_hash(typed or {"0": "INTEGER"})
        sample = dialect.typed_row_hash({"'sample'": "VARCHAR", "1": "INTEGER"})
        measures = ["count(*)", f"sum({each_row})", sample, *(f"count({name})" for name in typed)]
        count, checksum, version, *filled = ask(f"SELECT {', '.join(measures)} FROM {rows}")
        counts = dict(zip(columns, map(int, filled), strict=True))
        return cls(int(count), int(checksum or 0), counts, int(version))

    @classmethod
    def stored_in(cls, stored: Mapping[str, Any]) -> Self | None:
        """The summary in a receipt. None for a receipt of format 1, which has only a count."""
        return cls(**stored["contents"]) if "contents" in stored else None

    @classmethod
    def current_in(cls, stored: Mapping[str, Any]) -> Self | None:
        """As `stored_in()`, but without the past versions of a table that keeps history."""
        return cls(**stored["current"]) if "current" in stored else cls.stored_in(stored)

    def plus(self, other: Self, sign: int = 1) -> Self:
        """The summary after adding the other's rows, or with a `sign` of -1 removing them."""
        return type(self)(
            self.rows + sign * other.rows,
            self.checksum + sign * other.checksum,
            {name: self.filled.get(name, 0) + sign * n for name, n in other.filled.items()},
            other.hash_version,
        )
