"""A SQLite file as a source. Any column can hold any value, so each value's type is checked."""

import contextlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO

from etl.core.errors import EtlError
from etl.sources.databases.address import DEFAULT_LOCK_TIMEOUT, seconds
from etl.sources.databases.snapshot import Selection, Snapshot, SourceColumn, decimal

_URL = re.compile(r"sqlite:///([^?]+)(?:\?lock_timeout=(.*))?", re.IGNORECASE)
# By a part of the declared type. The first four are SQLite's own rules, in its order.
_TYPES = {
    "INT": "BIGINT",
    "CHAR|CLOB|TEXT": "VARCHAR",
    "REAL|FLOA|DOUB": "DOUBLE",
    "BOOL": "BOOLEAN",
    "DATETIME|TIMESTAMP": "TIMESTAMP",
    "DATE": "DATE",
}
_DAY = r"\d{4}-\d\d-\d\d"
_PATTERNS = {
    "BIGINT": r"-?\d+",
    # A DOUBLE would round a longer whole number.
    "DOUBLE": r"-?(\d{1,15}|\d+\.\d+|[\d.]+e[-+]\d+)",
    "BOOLEAN": "[01]",
    "DATE": _DAY,
    "TIMESTAMP": _DAY + r"([ T]\d\d:\d\d:\d\d(\.\d{1,6}0*)?(Z|\+00:00)?)?",
}
_VALUE = r"""
    CASE typeof({0})
        WHEN 'text' THEN replace(replace(replace(replace(
            {0}, '\', '\\'), char(9), '\t'), char(10), '\n'), char(13), '\r')
        WHEN 'integer' THEN CAST({0} AS TEXT)
        WHEN 'real' THEN exact_text({0})
        WHEN 'blob' THEN '\\x' || lower(hex({0}))
        ELSE '\N'
    END"""
_REMEDIES = {
    "no such": "Correct the name.",
    "not a database|malformed": "Check that it is a whole SQLite file, and not encrypted.",
    "locked": "Run again, or add ?lock_timeout=SECONDS to the source URL to wait longer.",
    "unable to open|readonly": "Check the permissions of the file and of its folder.",
}


def address(url: str) -> Path:
    """Return the path as it is written, so that moving the project does not change the source."""
    return _parsed(url)[0]


def _parsed(url: str) -> tuple[Path, int]:
    if not (match := _URL.fullmatch(url.strip())):
        raise EtlError(
            "Name a SQLite source as sqlite:///relative/file.db, or with four slashes as "
            "sqlite:////absolute/file.db. Its only option is ?lock_timeout=SECONDS."
        )
    return Path(match[1]), seconds("lock_timeout", match[2] or str(DEFAULT_LOCK_TIMEOUT), "source")


@contextlib.contextmanager
def snapshot(url: str, selection: Selection) -> Iterator[Snapshot]:
    path, lock_timeout = _parsed(url)
    if not (file := path.expanduser().absolute()).is_file():
        raise EtlError(f"There is no file {file}. Correct the source setting.")
    try:
        uri = f"{file.as_uri()}?mode=ro"
        connection = sqlite3.connect(uri, timeout=lock_timeout, isolation_level=None, uri=True)
        with contextlib.closing(connection):
            yield _Snapshot(connection, selection)
    except sqlite3.Error as error:
        remedy = next((v for k, v in _REMEDIES.items() if re.search(k, str(error))), "")
        raise EtlError(f"{path}: {error}. {remedy}".strip()) from None


class _Snapshot(Snapshot):
    times_are_text = True

    def __init__(self, connection: sqlite3.Connection, selection: Selection) -> None:
        super().__init__(selection)
        self._connection = connection
        # SQLite's own text of a real has only 15 digits.
        connection.create_function("exact_text", 1, repr, deterministic=True)
        self.run("BEGIN")
        # Only a view tells the declared types of a query's columns.
        self.run(f"CREATE TEMP VIEW _etl_selection AS {self.select}")
        described = self.run("SELECT name, upper(type) FROM pragma_table_info('_etl_selection')")
        self.columns = [self._column(name, declared) for name, declared in described]
        if selection.table:
            key = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
            self.key = [name for (name,) in self.run(key, selection.table.split(".", 1)[-1])]

    def _column(self, name: str, declared: str) -> SourceColumn:
        value = f"q.{self.quoted(name)}"
        kind = next((kind for part, kind in _TYPES.items() if re.search(part, declared)), None)
        pattern = None
        if digits := re.fullmatch(r"(?:DECIMAL|NUMERIC) *\( *(\d+) *(?:, *(\d+) *)?\)", declared):
            kind = decimal(int(digits[1]), scale := int(digits[2] or 0))
            pattern = rf"-?\d+(\.\d{{0,{scale}}}0*)?" if kind != "VARCHAR" else None
        kind = kind or self._type_of_values(value)
        return SourceColumn(name, kind, _VALUE.format(value), pattern or _PATTERNS.get(kind))

    def _type_of_values(self, value: str) -> str:
        """Infer the type of a column that declares none, such as a query's count(*)."""
        kinds = self.run(f"SELECT DISTINCT typeof({value}) FROM {self.relation}")
        found = {kind for (kind,) in kinds}
        if not (numbers := found & {"integer", "real"}) or found & {"text", "blob"}:
            return "VARCHAR"
        return "DOUBLE" if "real" in numbers else "BIGINT"

    def run(self, sql: str, *values: object) -> Sequence[Any]:
        return self._connection.execute(sql, values).fetchall()

    def export(self, columns: Sequence[SourceColumn], condition: str, to: BinaryIO) -> int:
        values = ", ".join(column.sql for column in columns)
        self._connection.text_factory, count = bytes, 0
        cursor = self._connection.execute(
            f"SELECT '', {values} FROM {self.relation} WHERE {condition}"
        )
        while rows := cursor.fetchmany(500):
            # SQLite's replace() cannot find a NUL.
            to.write(b"\n".join(map(b"\t".join, rows)).replace(b"\0", rb"\0") + b"\n")
            count += len(rows)
        self._connection.text_factory = str
        return count

    def at_least(self, column: SourceColumn, value: int | date) -> str:
        if isinstance(value, int):
            return super().at_least(column, value)
        # Times are text here, and have several spellings that do not sort together.
        return f"coalesce(julianday(q.{self.quoted(column.name)}) >= julianday('{value}'), true)"

    def end(self) -> None:
        self._connection.close()
