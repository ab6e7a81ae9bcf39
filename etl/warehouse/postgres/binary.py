"""Rows in the binary format of PostgreSQL's COPY, which spares the server parsing each value.

A row is its number of fields, and then each field's length and bytes. All numbers are big-endian.
"""

import math
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.core import duck
from etl.sources.rows import Rows
from etl.warehouse import arrow_results
from etl.warehouse.schema import DECIMAL

# The signature, no flags and no extension.
_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
# A length of -1.
_NULL = b"\xff\xff\xff\xff"
# Few enough rows for the socket's buffer, so that the server has work while the next are encoded.
_CHUNK_ROWS = 4096
# For each type of a fixed size: how Arrow holds it, and the value there of PostgreSQL's zero.
_FIXED = {
    "BOOLEAN": ("i1", 0),
    "SMALLINT": ("i2", 0),
    "INTEGER": ("i4", 0),
    "BIGINT": ("i8", 0),
    # As integers, so that every bit is kept.
    "DOUBLE": ("i8", 0),
    # PostgreSQL counts days and microseconds from the year 2000.
    "DATE": ("i4", 10_957),
    "TIMESTAMP": ("i8", 10_957 * 86_400_000_000),
}
_NEGATIVE = 0x4000


def write(rows: Rows, engine: duck.Connection, file: BinaryIO) -> None:
    """Write the rows to `file` in the binary format. A decimal may have up to 18 digits."""
    kinds = list(rows.columns.values())
    file.write(_HEADER)
    for chunk in arrow_results.streamed(engine, rows.sql, _CHUNK_ROWS):
        for batch in chunk.to_batches():
            counts = _as_binary(np.full(len(batch), len(kinds), ">i2"))
            joined = _joined(counts, *map(_field, batch.columns, kinds), null_handling="replace")
            file.write(joined.buffers()[2][: joined.total_values_length])
    file.write(_TRAILER)


def _field(column: pa.Array, kind: str) -> pa.Array:
    """Each value of a column in binary, after its length."""
    if kind == "VARCHAR":
        lengths = _values(pc.binary_length(column).cast(pa.int32()), "i4").astype(">i4")
        return _joined(_as_binary(lengths), column.cast(pa.large_binary()))
    if decimal := DECIMAL.fullmatch(kind):
        values = _numeric(column, int(decimal[1]), int(decimal[2]))
    else:
        held_as, zero = _FIXED[kind]
        numbers = _values(column.cast(pa.int8()) if kind == "BOOLEAN" else column, held_as)
        values = (numbers - zero).astype(f">{held_as}")
    fields = np.empty(len(column), [("length", ">i4"), ("value", values.dtype)])
    fields["length"], fields["value"] = values.itemsize, values
    return _as_binary(fields, column.is_valid().buffers()[1])


def _numeric(column: pa.Array, precision: int, scale: int) -> Any:
    """Decimals in binary: a header of four numbers, and then the digits in base 10,000.

    The server strips leading and trailing zeros.
    """
    # The low half of each 128-bit integer.
    numbers = _values(column.cast(pa.decimal128(precision, scale)), ("i8", 2))[:, 0]
    # Only the digits that this chunk needs: the server spends time on each leading zero.
    largest = int(np.abs(numbers).max(initial=0)) // 10**scale
    whole, fraction = math.ceil(len(str(largest)) / 4), math.ceil(scale / 4)
    words = np.empty((len(column), 4 + whole + fraction), ">i2")
    words[:, 0] = whole + fraction
    # The power of 10,000 that the first digit stands for.
    words[:, 1] = whole - 1
    words[:, 2] = np.where(numbers < 0, _NEGATIVE, 0)
    words[:, 3] = scale
    # Zeros fill the last digit, as 0.25 is 2500 ten-thousandths.
    rest, padding = np.abs(numbers), 10 ** (-scale % 4)
    for place in reversed(range(5, words.shape[1])):
        rest, digit = np.divmod(rest, 10_000 // padding)
        words[:, place], padding = digit * padding, 1
    words[:, 4] = rest
    return words.view(f"V{2 * words.shape[1]}")[:, 0]


# These go through buffers, since Arrow's own conversions would import pandas.


def _values(column: pa.Array, dtype: Any) -> Any:
    """A column's values as a NumPy array. The value of a NULL is arbitrary."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * size)


def _as_binary(items: Any, validity: pa.Buffer | None = None) -> pa.Array:
    offsets = np.arange(len(items) + 1, dtype=np.int64) * items.itemsize
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(items.tobytes())]
    return pa.Array.from_buffers(pa.large_binary(), len(items), buffers)


def _joined(*parts: pa.Array, null_handling: str = "emit_null") -> pa.Array:
    separators = _as_binary(np.empty(len(parts[0]), "V0"))
    return pc.binary_join_element_wise(
        *parts, separators, null_handling=null_handling, null_replacement=_NULL
    )
