"""Casts columns so that Parquet stores them exactly. DuckDB would write a HUGEINT as a DOUBLE."""

from typing import Any

from etl.core import duck

# The widest whole number that Parquet and every warehouse hold.
WIDEST_INTEGER = "DECIMAL(38,0)"
_INTEGERS_OF_128_BITS = ("hugeint", "uhugeint")
# Parquet counts an interval's time in 32 bits of milliseconds.
_LONGEST_INTERVAL_MICROSECONDS = 1000 * (2**32 - 1)


def exact(db: duck.Connection, sql: str) -> str:
    """Return the SELECT with types that Parquet holds. It fails on a value that would change."""
    rows = db.sql(sql)
    changes = [
        f"{value} AS {duck.name(column)}"
        for column, kind in zip(rows.columns, rows.types, strict=True)
        if (value := _converted(column, kind))
    ]
    return f"SELECT * REPLACE ({', '.join(changes)}) FROM (\n{sql}\n)" if changes else sql


def as_widest_integer(value: str, column: str) -> str:
    message = (
        f"The column {column} holds an integer of more than 38 digits, which not every warehouse "
        "can store. Cast it to VARCHAR in the query."
    )
    return (
        f"CASE WHEN {value} IS NOT NULL THEN "
        f"coalesce(TRY_CAST({value} AS {WIDEST_INTEGER}), error({duck.literal(message)})) END"
    )


def _converted(column: str, kind: Any) -> str | None:
    value = duck.name(column)
    if kind.id in _INTEGERS_OF_128_BITS:
        return as_widest_integer(value, column)
    if kind.id == "union":
        return f"{value}::VARCHAR"
    if kind.id == "interval":
        return _whole_milliseconds(value, column)
    stored = _stored_type(kind)
    return f"{value}::{stored}" if WIDEST_INTEGER in stored and stored != str(kind) else None


def _stored_type(kind: Any) -> str:
    """Return the type with a decimal for each 128-bit integer, however deeply it is nested."""
    if kind.id in _INTEGERS_OF_128_BITS:
        return WIDEST_INTEGER
    if kind.id in ("list", "array"):
        return f"{_stored_type(kind.children[0][1])}[]"
    if kind.id == "map":
        return f"MAP({', '.join(_stored_type(child) for _, child in kind.children)})"
    if kind.id == "struct":
        members = (f"{duck.name(name)} {_stored_type(child)}" for name, child in kind.children)
        return f"STRUCT({', '.join(members)})"
    if kind.id == "tuple":
        return f"TUPLE({', '.join(_stored_type(child) for _, child in kind.children)})"
    return str(kind)


def _whole_milliseconds(value: str, column: str) -> str:
    time = f"(hour({value}) * 60 + minute({value})) * 60_000_000 + microsecond({value})"
    fits = (
        f"{time} BETWEEN 0 AND {_LONGEST_INTERVAL_MICROSECONDS} AND microsecond({value}) % 1000 = 0"
    )
    message = (
        f"The column {column} holds an interval that Parquet cannot store: one that is negative, "
        "finer than a millisecond, or of more than 1,193 hours. In the query, take its seconds "
        "with epoch(), or cast it to VARCHAR."
    )
    return f"CASE WHEN NOT ({fits}) THEN error({duck.literal(message)}) ELSE {value} END"
