"""Finds a CSV's misplaced quotes, which Arrow's parser would silently drop or keep."""

import csv
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from etl.core.errors import EtlError
from etl.sources.tables import text
from etl.sources.tables.csv_layout import Layout
from etl.sources.tables.csv_rows import split

_MAX_BAD_ROWS = 10_000
_OPEN_FIELD = '"[^"]*(?:""[^"]*)*'
_REMEDY = (
    'Write a quote within a quoted field twice (""). If the file writes it as \\", state '
    'etl.Spelling(quotes="backslash"); if it quotes no field, quotes="none"'
)
FAULT = f"a field goes on after its closing quote. {_REMEDY}"


class Scanner:
    """Tells quickly whether a file has any misplaced quote. `bad_rows()` then finds them."""

    def __init__(self, separator: str) -> None:
        self._fields = f"(?:{_field(separator)}[{_escaped(separator)}\\r\\n])*"
        self._is_in_field = False
        self._has_failed = False

    @property
    def is_valid(self) -> bool:
        return not (self._has_failed or self._is_in_field)

    def feed(self, lines: bytes) -> None:
        """Scan the next piece of the file, which must end with a line end."""
        if self._has_failed or b'"' not in lines:
            return
        # If the last piece ended within a quoted field, open that field again.
        piece = _scalar(b'"' + lines if self._is_in_field else lines)
        self._is_in_field = not _fits(piece, self._fields)
        self._has_failed = self._is_in_field and not _fits(piece, self._fields + _OPEN_FIELD)


def bad_rows(data: Path, layout: Layout, file: str) -> dict[int, str]:
    """The text of each row with a misplaced quote, by number.

    Raises if such a row spans lines, because it is then unclear where the next row begins.
    """
    field, separator = _field(layout.separator), _escaped(layout.separator)
    valid_row = re.compile(f"{field}(?:{separator}{field})*[\\r\\n]*")
    found: dict[int, str] = {}
    for number, lines in enumerate(_rows(data, layout, file), layout.header_row + 1):
        if valid_row.fullmatch("".join(lines)):
            continue
        if len(lines) > 1 or len(found) == _MAX_BAD_ROWS:
            raise not_closed(number, file)
        found[number] = lines[0].rstrip("\r\n")
    return found


def not_closed(row: int, file: str) -> EtlError:
    return EtlError(
        f"Row {row:,} of {file} has a quote that is not closed at the end of its field. {_REMEDY}."
    )


def _rows(data: Path, layout: Layout, file: str) -> Iterator[list[str]]:
    """Each row as the lines that it is written on."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in content:
            taken.append(line)
            yield line

    with data.open(encoding="utf-8", newline="") as content:
        try:
            for _ in split(lines(), layout.separator):
                yield taken.copy()
                taken.clear()
        except csv.Error:
            raise text.too_long(file) from None


def _field(separator: str) -> str:
    """A pattern for one field: quoted, unquoted or empty."""
    ends = f"{_escaped(separator)}\\r\\n"
    padding = "" if separator == " " else " *"
    return f'(?:{_OPEN_FIELD}"{padding}|[^"{ends}][^{ends}]*)?'


def _escaped(separator: str) -> str:
    return f"\\x{ord(separator):02x}"


def _scalar(content: bytes) -> pa.Scalar:
    """Like `pa.scalar()`, which would import pandas. That is slower than a small load."""
    ends = pa.py_buffer(struct.pack("=qq", 0, len(content)))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(content)])[0]


def _fits(piece: pa.Scalar, pattern: str) -> bool:
    return bool(pc.match_substring_regex(piece, f"^{pattern}$").as_py())
