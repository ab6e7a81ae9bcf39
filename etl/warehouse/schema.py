"""The column names and types that every warehouse can hold."""

import re
from collections.abc import Iterable, Sequence

from etl.core.errors import EtlError
from etl.core.parquet_types import WIDEST_INTEGER

# Column names with their types, in order. The types are these, by DuckDB's names: BOOLEAN,
# SMALLINT, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), VARCHAR, DATE and TIMESTAMP (microseconds).
Schema = dict[str, str]

DECIMAL = re.compile(r"DECIMAL\((\d+),(\d+)\)")
# PostgreSQL would silently truncate a longer name.
MAX_NAME_BYTES = 63

_INTEGER_DIGITS = {"SMALLINT": 5, "INTEGER": 10, "BIGINT": 19}
_KEPT = {"BOOLEAN", "DOUBLE", "VARCHAR", "DATE", *_INTEGER_DIGITS}
_WIDENED = {
    "TINYINT": "SMALLINT",
    "UTINYINT": "SMALLINT",
    "USMALLINT": "INTEGER",
    "UINTEGER": "BIGINT",
    "UBIGINT": "DECIMAL(20,0)",
    "HUGEINT": WIDEST_INTEGER,
    "UHUGEINT": WIDEST_INTEGER,
    "FLOAT": "DOUBLE",
}
_INVALID_NAME = re.compile(r"[\x00-\x1f\U00010000-\U0010ffff]|\s$|^_etl_|^$", re.IGNORECASE)


def portable_type(column: str, kind: str) -> str:
    """The type that a column of any DuckDB type is stored as."""
    if kind in _KEPT or DECIMAL.fullmatch(kind):
        return kind
    if kind == "BLOB":
        raise EtlError(f"The column {column} holds bytes. Load it as text, with base64() or hex().")
    if re.fullmatch(r"TIMESTAMP[\w ]*", kind):
        return "TIMESTAMP"
    return _WIDENED.get(kind, "VARCHAR")


def check_names(columns: Sequence[str]) -> None:
    """Raise if any warehouse would refuse one of these names, or take two for the same."""
    seen = set()
    for column in columns:
        if len(column.encode()) > MAX_NAME_BYTES or _INVALID_NAME.search(column):
            raise EtlError(
                f"{column!r} cannot name a column. Rename it: use up to {MAX_NAME_BYTES} bytes, "
                "with no emoji, control character, trailing space or leading _etl_."
            )
        if column.lower() in seen:
            raise EtlError(f"Two columns are named {column}, apart from letter case. Rename one.")
        seen.add(column.lower())


def match_columns(columns: Sequence[str], schema: Schema, where: str) -> list[str]:
    """These columns in the letter case of `schema`. If one is missing, raise and name `where`."""
    known = {column.lower(): column for column in schema}
    for column in columns:
        if column.lower() not in known:
            raise EtlError(f"There is no column {column} in {where}, only {', '.join(schema)}.")
    return [known[column.lower()] for column in columns]


def added_columns(table: str, existing: Schema, incoming: Schema) -> Schema:
    """The columns that the table lacks. Raises if one that it has cannot hold the new values."""
    present = {column.lower(): kind for column, kind in existing.items()}
    for column, kind in incoming.items():
        held = present.get(column.lower(), kind)
        if not _holds(held, kind):
            raise EtlError(
                f"The column {column} of {table} is {held}, and the new rows have {kind}. Cast it "
                f"in the query, or drop {table} and fill it again with `etl verify --repair`."
            )
    return {column: kind for column, kind in incoming.items() if column.lower() not in present}


def union(table: str, schemas: Iterable[Schema]) -> Schema:
    """The columns of all the schemas, each in a type that holds all its values without loss."""
    found: dict[str, tuple[str, str]] = {}
    for schema in schemas:
        for column, kind in schema.items():
            name, known = found.get(column.lower(), (column, kind))
            if not (wider := widest(known, kind)):
                raise EtlError(
                    f"The column {name} of {table} is {known} in one partition and {kind} in "
                    "another. Cast it to one type in the query."
                )
            found[column.lower()] = name, wider
    return dict(found.values())


def widest(one: str, other: str) -> str | None:
    """A type that holds the values of both, if there is one."""
    candidates = [one, other]
    first, second = _digits(one), _digits(other)
    if first and second:
        whole, scale = map(max, first, second)
        if whole + scale <= 38:
            candidates.append(f"DECIMAL({whole + scale},{scale})")
    return next((kind for kind in candidates if _holds(kind, one) and _holds(kind, other)), None)


def _holds(column: str, value: str) -> bool:
    """Whether a column of the first type holds every value of the second without loss."""
    if column == value or (column, value) == ("TIMESTAMP", "DATE"):
        return True
    if column == "DOUBLE":
        return value in ("SMALLINT", "INTEGER")
    room, needed = _digits(column), _digits(value)
    if not (room and needed) or (column in _INTEGER_DIGITS and room == needed):
        return False
    return room[0] >= needed[0] and room[1] >= needed[1]


def _digits(kind: str) -> tuple[int, int] | None:
    """The numbers of digits before and after the point, for an integer or decimal type."""
    if decimal := DECIMAL.fullmatch(kind):
        return int(decimal[1]) - int(decimal[2]), int(decimal[2])
    return (_INTEGER_DIGITS[kind], 0) if kind in _INTEGER_DIGITS else None


def is_unbounded(kind: str) -> bool:
    """Whether this decimal type has over 38 digits, as a model's column on a server can."""
    decimal = DECIMAL.fullmatch(kind)
    return int(decimal[1]) > 38 if decimal else kind == "DECIMAL"
