"""MySQL and MariaDB as sources. The server joins each row into one value, as the driver is slow."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import pymysql
from pymysql.constants import FIELD_TYPE, FLAG

from etl.core.errors import EtlError
from etl.sources.databases.address import Address
from etl.sources.databases.mysql_connection import OPTIONS, connect, explained
from etl.sources.databases.snapshot import Selection, Snapshot, SourceColumn, decimal

# The types for signed and for unsigned values. TINYINT(1) can hold 5, so it is no BOOLEAN.
_TYPES = {
    FIELD_TYPE.TINY: ("SMALLINT", "SMALLINT"),
    FIELD_TYPE.YEAR: ("SMALLINT", "SMALLINT"),
    FIELD_TYPE.SHORT: ("SMALLINT", "INTEGER"),
    FIELD_TYPE.INT24: ("INTEGER", "INTEGER"),
    FIELD_TYPE.LONG: ("INTEGER", "BIGINT"),
    FIELD_TYPE.LONGLONG: ("BIGINT", "DECIMAL(20,0)"),
    FIELD_TYPE.DATE: ("DATE", "DATE"),
    FIELD_TYPE.DATETIME: ("TIMESTAMP", "TIMESTAMP"),
    FIELD_TYPE.TIMESTAMP: ("TIMESTAMP", "TIMESTAMP"),
}
_BINARY = 63
# The server calls these binary too, though they are text.
_ALWAYS_TEXT = (FIELD_TYPE.TIME, FIELD_TYPE.JSON)
# Separators that never occur in UTF-8, so the server need not escape any text. Its replace() would
# take minutes on one long text with many line breaks.
_FIELD, _ROW, _NULL = b"\xff", b"\xfe", b"\xfd"
_ESCAPES = {b"\\": rb"\\", b"\t": rb"\t", b"\n": rb"\n", b"\r": rb"\r", b"\0": rb"\0"}
_ESCAPES |= {_FIELD: b"\t", _ROW: b"\n", _NULL: rb"\N"}
_REMEDIES = {
    "table .* doesn't exist|unknown column": "Correct the name.",
    "unknown database": "Correct the database's name in the source setting.",
    "command denied": "Grant SELECT to the source's user, or leave out columns that it may not "
    "read, with source_columns.",
    "definition has changed": "Run again.",
}


def address(url: str) -> Address:
    return Address.parse(url, OPTIONS, "source")


@contextlib.contextmanager
def snapshot(url: str, selection: Selection) -> Iterator[Snapshot]:
    server = address(url)
    try:
        connection = connect(server, write=False)
    except (pymysql.Error, OSError) as error:
        raise explained(server, error, _REMEDIES) from None
    try:
        yield _Snapshot(connection, server, selection)
    except pymysql.Error as error:
        raise explained(server, error, _REMEDIES) from None
    finally:
        if connection.open:
            connection.close()


class _Snapshot(Snapshot):
    def __init__(self, connection: Any, server: Address, selection: Selection) -> None:
        super().__init__(selection)
        self._connection, self._server, self._cursor = connection, server, connection.cursor()
        self.run(
            "SET time_zone = '+00:00', sql_select_limit = 18446744073709551615, "
            f"lock_wait_timeout = {server.timeout}, net_write_timeout = {server.timeout}"
        )
        self.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self.run("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
        self.run(f"{self.select} LIMIT 0")
        # Unlike the cursor's description, these tell unsigned numbers and binary strings.
        self.columns = list(map(self._column, self._cursor._result.fields))
        if selection.table:
            self.key, self.is_key_enforced = self._primary_key(selection.table), True

    def _primary_key(self, table: str) -> list[str]:
        schema, name = table.split(".", 1) if "." in table else (self._server.database, table)
        self._cursor.execute(
            "SELECT column_name FROM information_schema.key_column_usage WHERE table_schema = %s "
            "AND table_name = %s AND constraint_name = 'PRIMARY' ORDER BY ordinal_position",
            [schema, name],
        )
        return [column for (column,) in self._cursor.fetchall()]

    def _column(self, field: Any) -> SourceColumn:
        code, is_unsigned = field.type_code, bool(field.flags & FLAG.UNSIGNED)
        name, value = field.name, f"q.{self.quoted(field.name)}"
        if code in _TYPES:
            return SourceColumn(name, _TYPES[code][is_unsigned], value)
        if code == FIELD_TYPE.NEWDECIMAL:
            digits = field.length - bool(field.scale) - (not is_unsigned)
            return SourceColumn(name, decimal(digits, field.scale), value)
        if code in (FIELD_TYPE.FLOAT, FIELD_TYPE.DOUBLE):
            # The server writes only six digits of a FLOAT.
            return SourceColumn(name, "DOUBLE", f"CAST({value} AS DOUBLE)")
        if code == FIELD_TYPE.BIT:
            kind = "BIGINT" if field.length < 64 else "DECIMAL(20,0)"
            return SourceColumn(name, kind, f"CAST({value} AS UNSIGNED)")
        if field.charsetnr == _BINARY and code not in _ALWAYS_TEXT:
            prefix = _bytes(rb"\x")
            return SourceColumn(name, "VARCHAR", f"concat({prefix}, lower(hex({value})))")
        return SourceColumn(name, "VARCHAR", f"CAST(CONVERT({value} USING utf8mb4) AS BINARY)")

    @staticmethod
    def quoted(name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def run(self, sql: str) -> Sequence[Any]:
        self._cursor.execute(sql)
        return list(self._cursor.fetchall())

    def export(self, columns: Sequence[SourceColumn], condition: str, to: BinaryIO) -> int:
        # concat() returns NULL past max_allowed_packet. That makes the whole line NULL, which is
        # detected below.
        fields = (
            f"{_bytes(_FIELD)}, "
            f"if(q.{self.quoted(column.name)} <=> NULL, {_bytes(_NULL)}, concat({column.sql}))"
            for column in columns
        )
        line = f"concat({', '.join(fields)}, {_bytes(_ROW)})"
        cursor, count = self._connection.cursor(pymysql.cursors.SSCursor), 0
        cursor.execute(f"SELECT {line} FROM {self.relation} WHERE {condition}")
        try:
            while rows := cursor.fetchmany(500):
                to.write(self._as_text(rows))
                count += len(rows)
        finally:
            # Otherwise the driver reads all remaining rows after an error.
            cursor._result.unbuffered_active = False
        return count

    def _as_text(self, rows: Sequence[tuple[Any]]) -> bytes:
        if (None,) in rows:
            raise EtlError(
                f"{self._server}: a row of {self.selection} is larger than the server's "
                "max_allowed_packet. Raise that, or leave its large column out with source_columns."
            )
        text = b"".join(itertools.chain.from_iterable(rows))
        for old, new in _ESCAPES.items():
            text = text.replace(old, new)
        return text

    def end(self) -> None:
        if self._connection.open:
            self._connection.close()


def _bytes(value: bytes) -> str:
    """A literal that means the same in every sql_mode."""
    return f"_binary x'{value.hex()}'"
