r"""Turns the text that a database exports into Parquet, with no value altered.

The text is that of PostgreSQL's COPY: a row on each line, tabs between fields, `\N` for NULL, and
backslash escapes. Each line starts with an extra field, so that none is blank.
"""

import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.databases.snapshot import SourceColumn
from etl.sources.tables.text import row_group

_ESCAPES = {"t": 9, "n": 10, "r": 13, "b": 8, "v": 11, "f": 12, "0": 0}
_IN_YEARS = (
    "{value} BETWEEN '0001-01-01' AND '9999-12-31 23:59:59.999999' AND {text} NOT LIKE '%BC'"
)
# Databases allow values in these types that not every warehouse can store.
_FITS = {
    "DOUBLE": "isfinite({value})",
    "DECIMAL": "true",
    "DATE": _IN_YEARS,
    "TIMESTAMP": _IN_YEARS,
}
_TYPE_MISMATCH = "a value does not fit its type"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_BLOCK = 1 << 20
# Threads overshoot this a little. A row group just over DuckDB's own 122,880 rows loads twice as
# slowly, because DuckDB rewrites it to merge the remainder.
_MAX_ROW_GROUP = 118_000


class Exported:
    """A text file of `count` rows. `columns` maps each Parquet column's name to its source."""

    def __init__(self, path: Path, count: int, columns: Mapping[str, SourceColumn]) -> None:
        self.path, self.count, self._columns = path, count, columns

    def to_parquet(self, db: duck.Connection, to: Path, as_text: Collection[str]) -> set[str]:
        """Write the rows as Parquet. Returns the columns that were kept as text.

        Those are the columns in `as_text`, and any with a value that its type cannot hold exactly.
        """
        import duckdb

        try:
            self._write(db, to, as_text)
            return set(as_text)
        except duckdb.InvalidInputException as error:
            if "Invalid unicode" in str(error):
                raise self._not_utf8() from None
            if _TYPE_MISMATCH not in str(error):
                raise
        tests = self._tests(as_text)
        measures = ", ".join(f"bool_and({test})" for test in tests.values())
        [fits] = db.execute(f"SELECT {measures} FROM ({self._parsed(as_text)})").fetchall()
        mismatched = {name for name, does_fit in zip(tests, fits, strict=True) if not does_fit}
        self._write(db, to, {*as_text, *mismatched})
        return {*as_text, *mismatched}

    def _not_utf8(self) -> EtlError:
        """Return the error for invalid text. SQLite stores any bytes as text without checking."""
        with self.path.open("rb") as lines:
            texts = (line.decode(errors="surrogateescape") for line in lines)
            fields = next(filter(_STRAY_BYTE.search, texts), "").split("\t")[1:]
        columns = zip(self._columns.values(), fields, strict=False)
        names = [column.name for column, text in columns if _STRAY_BYTE.search(text)]
        return EtlError(
            f"The column {', '.join(names)} has text that is not UTF-8, so nothing was stored. "
            "Correct it in the source, leave it out with source_columns, or read it as bytes in a "
            "source_query."
        )

    def _write(self, db: duck.Connection, to: Path, as_text: Collection[str]) -> None:
        tests, picks = self._tests(as_text), []
        for place, (name, column) in enumerate(self._columns.items()):
            value = f"text{place}"
            if name in tests:
                value = f"if({tests[name]}, value{place}, error('{_TYPE_MISMATCH}'))"
            elif name in as_text or column.type == "VARCHAR":
                value = _unescaped(value)
            picks.append(f"{value} AS {duck.name(name)}")
        groups = row_group(self.path.stat().st_size, self.count, _MAX_ROW_GROUP)
        db.execute(f"""
            COPY (SELECT {", ".join(picks)} FROM ({self._parsed(as_text)}))
            TO {duck.literal(str(to))} (FORMAT parquet, USE_TMP_FILE false, {groups})""")

    def _tests(self, as_text: Collection[str]) -> dict[str, str]:
        """Return a SQL test for each column whose values may not fit its type."""
        tests = {}
        for place, (name, column) in enumerate(self._columns.items()):
            text, value = f"text{place}", f"value{place}"
            parts = [_FITS[kind]] if (kind := column.type.partition("(")[0]) in _FITS else []
            parts = [part.format(text=text, value=value) for part in parts]
            if column.pattern:
                parts.append(f"regexp_full_match({text}, {duck.literal(column.pattern)})")
            if parts and name not in as_text:
                tests[name] = f"({text} IS NULL OR {value} IS NOT NULL AND {' AND '.join(parts)})"
        return tests

    def _parsed(self, as_text: Collection[str]) -> str:
        """Select each field as text, and each tested one also as its type, or NULL on failure."""
        tests, fields, values = self._tests(as_text), ["lead: VARCHAR"], []
        for place, (name, column) in enumerate(self._columns.items()):
            is_text = name in tests or name in as_text
            fields.append(f"text{place}: '{'VARCHAR' if is_text else column.type}'")
            if name in tests:
                values.append(f", TRY_CAST(text{place} AS {column.type}) AS value{place}")
        return rf"""
            SELECT *{"".join(values)} FROM read_csv(
                {duck.files(self.path)}, columns = {{{", ".join(fields)}}}, auto_detect = false,
                header = false, delim = '\t', quote = '', escape = '', new_line = '\n',
                nullstr = '\N', hive_partitioning = false, max_line_size = {self._longest_line},
                buffer_size = {4 * self._longest_line}
            )"""

    @functools.cached_property
    def _longest_line(self) -> int:
        """An upper bound on the length of a line, in bytes."""
        longest = unbroken = 0
        with self.path.open("rb") as content:
            while block := content.read(_BLOCK):
                unbroken = 0 if b"\n" in block else unbroken + 1
                longest = max(longest, unbroken)
        return (longest + 2) * _BLOCK


def _unescaped(text: str) -> str:
    # An escaped backslash is replaced first, so that the next letter is not read as an escape.
    value = rf"replace({text}, '\\', '\s')"
    for letter, code in _ESCAPES.items():
        value = rf"replace({value}, '\{letter}', chr({code}))"
    return rf"if(contains({text}, '\'), replace({value}, '\s', '\'), {text})"
