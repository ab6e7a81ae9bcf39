"""Maps MySQL's types to those of `Schema`, and writes rows as the text of an INSERT."""

from collections.abc import Iterator
from typing import Any

from pymysql.constants import FIELD_TYPE

from etl.core import duck
from etl.warehouse.schema import DECIMAL

_KINDS = {
    FIELD_TYPE.TINY: "SMALLINT",
    FIELD_TYPE.SHORT: "SMALLINT",
    FIELD_TYPE.YEAR: "SMALLINT",
    FIELD_TYPE.INT24: "INTEGER",
    FIELD_TYPE.LONG: "INTEGER",
    FIELD_TYPE.LONGLONG: "BIGINT",
    FIELD_TYPE.FLOAT: "DOUBLE",
    FIELD_TYPE.DOUBLE: "DOUBLE",
    FIELD_TYPE.DATE: "DATE",
    FIELD_TYPE.DATETIME: "TIMESTAMP",
    FIELD_TYPE.TIMESTAMP: "TIMESTAMP",
}


def result_columns(cursor: Any) -> list[tuple[str, str]]:
    """The name and `Schema` type of each column in a cursor's result."""
    return [(column[0], _kind(column[1], column[3], column[5])) for column in cursor.description]


def _kind(code: int, length: int, scale: int) -> str:
    if code == FIELD_TYPE.NEWDECIMAL:
        return f"DECIMAL(38,{scale})"
    return "BOOLEAN" if (code, length) == (FIELD_TYPE.TINY, 1) else _KINDS.get(code, "VARCHAR")


def stored_kind(kind: str) -> str:
    """The type to store a result in. A quotient has so many places that it needs 65 digits."""
    decimal = DECIMAL.fullmatch(kind)
    return f"DECIMAL(65,{decimal[2]})" if decimal and int(decimal[2]) > 15 else kind


def declared_kind(full: str, kind: str) -> str:
    """The `Schema` type for a `column_type` and `data_type` of the information schema."""
    if kind == "decimal":
        return full.upper()
    known = {"longtext": "VARCHAR", "datetime": "TIMESTAMP", "int": "INTEGER"}
    return "BOOLEAN" if full == "tinyint(1)" else known.get(kind, kind.upper())


def literal_sql(column: str, kind: str) -> str:
    """A DuckDB expression that writes the column's value as a MySQL literal."""
    text = f"CAST({duck.name(column)} AS VARCHAR)"
    if kind != "BOOLEAN":
        text = f"'''' || replace({text}, '''', '''''') || ''''"
    return f"coalesce({text}, 'NULL')"


def batches(pages: Iterator[list[tuple[str]]]) -> Iterator[list[str]]:
    """Group rows into about a million characters each, well within any max_allowed_packet."""
    batch: list[str] = []
    size = 0
    for page in pages:
        for (row,) in page:
            batch.append(row)
            if (size := size + len(row)) > 1_000_000:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
