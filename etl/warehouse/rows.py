"""Rows on their way into a table."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from etl.core import duck
from etl.core.errors import EtlError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Column names with their types, in order. The types are these, by DuckDB's names: BOOLEAN,
# SMALLINT, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), VARCHAR, DATE and TIMESTAMP (microseconds).
Schema = dict[str, str]

_INTEGER_DIGITS = {"SMALLINT": 5, "INTEGER": 10, "BIGINT": 19}
_KEPT = {"BOOLEAN", "DOUBLE", "VARCHAR", "DATE", *_INTEGER_DIGITS}
_WIDENED = {
    "TINYINT": "SMALLINT",
    "UTINYINT": "SMALLINT",
    "USMALLINT": "INTEGER",
    "UINTEGER": "BIGINT",
    "UBIGINT": "DECIMAL(20,0)",
    "HUGEINT": "DECIMAL(38,0)",
    "FLOAT": "DOUBLE",
}
_DECIMAL = re.compile(r"DECIMAL\((\d+),(\d+)\)")


@dataclass(frozen=True)
class Rows:
    """A DuckDB SELECT that reads only files, so that any connection can stream it."""

    sql: str

    @classmethod
    def parquet(cls, *paths: str | os.PathLike[str]) -> Self:
        return cls(f"SELECT * FROM {duck.parquet(*paths)}")

    @classmethod
    def arrow(cls, table: Any, scratch: Path) -> Self:
        """A pyarrow table, such as a query's result."""
        import tempfile

        import pyarrow.parquet

        with tempfile.NamedTemporaryFile(dir=scratch, suffix=".parquet", delete=False) as file:
            pyarrow.parquet.write_table(table, file)
        return cls.parquet(file.name)

    def portable(
        self, connection: "DuckDBPyConnection", constants: Mapping[str, object]
    ) -> tuple[Self, Schema]:
        """These rows in types that every warehouse has, led by a partition's `constants`."""
        fixed = "".join(f"{duck.literal(v)} AS {duck.name(k)}, " for k, v in constants.items())
        others = f"COLUMNS(lambda c: NOT list_contains({duck.literal([*constants])}, lower(c)))"
        sql = f"SELECT {fixed}{others} FROM (\n{self.sql}\n)" if constants else self.sql
        found = {row[0]: row[1] for row in connection.execute(f"DESCRIBE {sql}").fetchall()}
        schema = {column: _portable(column, kind) for column, kind in found.items()}
        casts = ", ".join(_cast(column, found[column], kind) for column, kind in schema.items())
        return type(self)(f"SELECT {casts} FROM (\n{sql}\n)"), schema


def _portable(column: str, kind: str) -> str:
    if kind in _KEPT or _DECIMAL.fullmatch(kind):
        return kind
    if kind == "BLOB":
        raise EtlError(f"The column {column} holds bytes. Load it as text, with base64() or hex().")
    return "TIMESTAMP" if re.fullmatch(r"TIMESTAMP[\w ]*", kind) else _WIDENED.get(kind, "VARCHAR")


def _cast(column: str, found: str, kind: str) -> str:
    name = duck.name(column)
    is_nested = found.endswith("]") or found.startswith(("STRUCT", "MAP"))
    return f"CAST({f'to_json({name})' if is_nested else name} AS {kind}) AS {name}"


def added_columns(table: str, existing: Schema, incoming: Schema) -> Schema:
    """The columns that the table lacks. Raises if one that it has cannot hold the new values."""
    present = {column.lower(): kind for column, kind in existing.items()}
    for column, kind in incoming.items():
        if not _holds(held := present.get(column.lower(), kind), kind):
            raise EtlError(
                f"The column {column} of {table} is {held}, and the new rows have {kind}. Cast it "
                f"in the query, or drop {table}: the next run fills it again from the raw layer."
            )
    return {column: kind for column, kind in incoming.items() if column.lower() not in present}


def _holds(column: str, value: str) -> bool:
    if column == value or (column, value) == ("TIMESTAMP", "DATE"):
        return True
    if column == "DOUBLE":
        return value in ("SMALLINT", "INTEGER")
    room, needed = _digits(column), _digits(value)
    if not (room and needed) or (column in _INTEGER_DIGITS and room == needed):
        return False
    return room[0] >= needed[0] and room[1] >= needed[1]


def _digits(kind: str) -> tuple[int, int] | None:
    """The digits before and after the point."""
    if decimal := _DECIMAL.fullmatch(kind):
        return int(decimal[1]) - int(decimal[2]), int(decimal[2])
    return (_INTEGER_DIGITS[kind], 0) if kind in _INTEGER_DIGITS else None
