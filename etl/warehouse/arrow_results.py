"""A query's rows as Arrow, in the same types whichever warehouse answered."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from etl.core import duck
from etl.core.errors import EtlError
from etl.warehouse.schema import DECIMAL, Schema

CHUNK_ROWS = 50_000
# A server's sum of integers may have more than 38 digits.
_WIDE_INTEGER = pa.decimal256(76, 0)

_TYPES = {
    "BOOLEAN": pa.bool_(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    # For a decimal whose scale the server does not report, when all its values are NULL.
    "DECIMAL": pa.decimal128(38, 0),
}


def arrow_type(kind: str) -> pa.DataType:
    """The Arrow type for a type of `Schema`. Any other is text."""
    if decimal := DECIMAL.fullmatch(kind):
        return pa.decimal128(min(int(decimal[1]), 38), int(decimal[2]))
    return _TYPES.get(kind, pa.string())


def arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema({column: arrow_type(kind) for column, kind in schema.items()})


def streamed(engine: duck.Connection, sql: str, size: int = CHUNK_ROWS) -> Iterator[pa.Table]:
    """Run a query in DuckDB and yield its rows in chunks. An empty result gives one chunk."""
    reader = engine.sql(sql).to_arrow_reader(size)
    chunk = None
    try:
        for batch in reader:
            yield (chunk := pa.Table.from_batches([batch]))
    except (OSError, pa.ArrowException) as error:
        raise duck.explained(error) from None
    if chunk is None:
        yield pa.Table.from_batches([], reader.schema)


def fetched(
    fetch: Callable[[int], Sequence[Any]], describe: Callable[[], list[tuple[str, str]]]
) -> Iterator[pa.Table]:
    """Yield a cursor's rows in chunks. An empty result gives one chunk.

    `describe` returns the names and types of the columns.
    """
    while True:
        rows = fetch(CHUNK_ROWS)
        if not (columns := describe()):
            raise EtlError("The query selects no column. Name one after SELECT, or write *.")
        names, kinds = zip(*columns, strict=True)
        values = zip(*rows, strict=True) if rows else [()] * len(names)
        yield pa.table(list(map(_array, values, kinds)), names=names)
        if len(rows) != CHUNK_ROWS:
            return


def uniform(table: pa.Table) -> pa.Table:
    """Cast integers to int64, decimals to 38 digits, and times to UTC microseconds with no zone.

    A column keeps its type if one of its values would not fit.
    """
    return pa.table([_uniform(column) for column in table.columns], names=table.column_names)


def _array(values: Sequence[Any], kind: str) -> pa.Array:
    if kind == "BOOLEAN":
        return pa.array(values).cast(pa.bool_())
    try:
        if kind == "DECIMAL" and any(value is not None for value in values):
            inferred = pa.array(values)
            return inferred.cast(pa.decimal128(38, min(inferred.type.scale, 38)))
        return pa.array(values, arrow_type(kind))
    except (ValueError, TypeError, OverflowError):
        if kind.startswith("DECIMAL") and all(map(_is_whole, values)):
            return pa.array([None if v is None else int(v) for v in values], _WIDE_INTEGER)
        # A quotient with more than 38 digits, or a type that only this warehouse has.
        convert = float if kind.startswith("DECIMAL") else str
        return pa.array([None if value is None else convert(value) for value in values])


def _is_whole(value: Decimal | None) -> bool:
    return value is None or (value.is_finite() and value == int(value) and value.adjusted() < 76)


def _uniform(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0):
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    if pa.types.is_decimal(kind) and kind != _WIDE_INTEGER:
        return column.cast(pa.decimal128(38, kind.scale))
    if pa.types.is_floating(kind):
        return column.cast(pa.float64())
    if pa.types.is_timestamp(kind):
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(pa.timestamp("us"))
    return column.cast(pa.string()) if pa.types.is_null(kind) else column
