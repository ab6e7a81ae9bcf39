"""Maps PostgreSQL's type ids (OIDs) to the types of `Schema`, and back."""

from typing import Any

from psycopg2 import extensions

from etl.warehouse.schema import DECIMAL

_NUMERIC = 1700
# The other types that etl creates.
_OWN_TYPES = {
    "BOOLEAN": 16,
    "SMALLINT": 21,
    "INTEGER": 23,
    "BIGINT": 20,
    "DOUBLE": 701,
    "VARCHAR": 25,
    "DATE": 1082,
    "TIMESTAMP": 1114,
}
_KINDS = {
    **{number: kind for kind, number in _OWN_TYPES.items()},
    700: "DOUBLE",
    1043: "VARCHAR",
    1184: "TIMESTAMP",
}
# Stands for any type that `Schema` lacks.
OTHER = "OTHER"
# Returns other types as the server's text. The driver would turn a month's interval into 30 days.
AS_TEXT = extensions.new_type(
    tuple(extensions.string_types.keys() - {*_KINDS, _NUMERIC}), "AS_TEXT", lambda text, _: text
)


def binary_type(kind: str) -> int | None:
    """The type id that such values have in a binary COPY. None if they must go as text."""
    if decimal := DECIMAL.fullmatch(kind):
        return _NUMERIC if int(decimal[1]) <= 18 else None
    return _OWN_TYPES.get(kind)


def kind_of(column: Any) -> str:
    """The `Schema` type of a column in a cursor's description."""
    if column.type_code != _NUMERIC:
        return _KINDS.get(column.type_code, OTHER)
    is_declared = column.precision is not None and column.precision <= 38
    return f"DECIMAL({column.precision},{column.scale})" if is_declared else "DECIMAL"
