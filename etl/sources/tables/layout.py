"""Finds a CSV's separator and header."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from etl.core.errors import EtlError
from etl.sources.tables import columns, text

SEPARATORS = ",;\t|"
SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    # The header's row, counted from 1, and the character at which the data begins.
    header_row: int
    data_start: int
    # The fields in most rows. Those past the names are empty, as spreadsheets leave them.
    width: int
    # A space follows every separator, as in a file typed by hand.
    is_spaced: bool


@dataclass(frozen=True)
class _Row:
    number: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def split(
    lines: Iterable[str], separator: str, *, strict: bool = False, spaced: bool = False
) -> Iterable[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * text.MAX_ROW_BYTES))
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=spaced)


def trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty cells at the end."""
    last = next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)
    return list(cells[:last])


def find(start: str, expect: Sequence[str], file: str) -> Layout:
    """The layout of a file that begins with `start`."""
    stated = re.match(r'"?sep=([ -!#-~\t])"?[,;\t]*(\r\n|\r|\n)', start, re.IGNORECASE)
    wanted = {columns.key(name) for name in expect}
    readings = []
    for separator in stated[1] if stated else SEPARATORS:
        if rows := _sample(start, separator, skip=bool(stated)):
            header, score = _header(rows, wanted)
            readings.append((score, separator, header, rows))
    if not readings:
        raise EtlError(f"{file} is empty: it has not even a header.")
    _, separator, header, rows = max(readings, key=lambda reading: reading[0])
    if not wanted.intersection(map(columns.key, header.cells)):
        header = _past_comments(header, rows, file)
    if header.end > text.MAX_ROW_BYTES // 2:
        raise EtlError(f"{file} has no header that ends within its first MiB.")
    cells = trimmed(header.cells)
    if any("\0" in cell for cell in cells):
        raise EtlError(f"{file} is not text. Give a CSV, JSON or Parquet file.")
    below = [row.cells for row in rows if row.number > header.number]
    # Years and dates do name columns, but not a first one that holds more of them.
    starts_as_data = all(is_figure(row[0]) for row in [cells, *below[:1]])
    is_named = wanted.intersection(map(columns.key, cells))
    if not is_named and (starts_as_data or is_figure("".join(cells))):
        raise EtlError(
            f"{file} has no header: row {header.number} holds values, not names. "
            "Add a row of column names above the data."
        )
    width = max(_commonest(map(len, below or [[]])), len(cells))
    if width > 8 * columns.MAX_COLUMNS + 384:
        raise EtlError(f"{file} has rows of {width:,} fields, which is past the limit.")
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    if is_spaced:
        cells = [re.sub(r'^ +"(.*)"$', r"\1", cell) for cell in cells]
        width = len(cells)
    names = columns.usable(cells, file)
    return Layout(separator, names, header.number, header.end, width, is_spaced)


def _sample(start: str, separator: str, *, skip: bool) -> list[_Row]:
    """The first rows that are not empty."""
    lines = io.StringIO(start, newline="")
    if skip:
        lines.readline()
    records = enumerate(itertools.islice(split(lines, separator), 100 * SAMPLE_ROWS), 1 + skip)
    rows = (_Row(number, lines.tell(), cells) for number, cells in records)
    with contextlib.suppress(csv.Error):
        return list(itertools.islice((row for row in rows if row.filled), SAMPLE_ROWS))
    return []


def _header(rows: list[_Row], wanted: set[str]) -> tuple[_Row, tuple[int, ...]]:
    """The likeliest header, and how well the rows fit this reading."""

    def matches(row: _Row) -> int:
        return len(wanted.intersection(map(columns.key, row.cells[: columns.MAX_COLUMNS])))

    # A comment may name columns too.
    uncommented = list(itertools.dropwhile(_is_comment, rows))
    header = max(uncommented + rows, key=matches) if wanted else rows[0]
    rows = uncommented if matches(header) and not _is_comment(header) else rows
    if matches(header):
        # A value that happens to be a declared name must not make a title of the rows above it.
        above = _table_above(header, rows)
        if above and (matches(above[0]) or (len(above) > 1 and header.filled > 2)):
            header = above[0]
    else:
        # A title fills a cell or two, and a header nearly all that the data does.
        usual = _commonest(len(trimmed(row.cells)) for row in rows)
        header = next((row for row in rows if 2 * row.filled > usual), rows[0])
    width = len(trimmed(header.cells))
    below = (row for row in rows if row.number >= header.number)
    fitting = sum(len(trimmed(row.cells)) <= width <= len(row.cells) for row in below)
    return header, (matches(header), width > 1, fitting, width)


def _past_comments(header: _Row, rows: list[_Row], file: str) -> _Row:
    """`# a, b` may be a comment above the header, or the header as NumPy writes it."""
    if not _is_comment(header) or header.cells[0].strip() == "#":
        return header
    below = [row for row in rows if row.number > header.number]
    first, *rest = list(itertools.dropwhile(_is_comment, below)) or [header]
    if first is header or any(map(is_figure, first.cells)) or first.filled < len(first.cells):
        return header
    if any(is_figure(cell) for row in rest for cell in row.cells):
        return first
    raise EtlError(
        f"Row {header.number} of {file} starts with #, and may be a comment or the header. "
        "Remove the row or its #, or declare the columns."
    )


def _table_above(row: _Row, rows: list[_Row]) -> list[_Row]:
    """The rows just above this one that have its shape."""
    width = len(trimmed(row.cells))
    alike = {r.number: r for r in rows if 2 * r.filled > width == len(trimmed(r.cells))}
    numbers = itertools.takewhile(alike.__contains__, range(row.number - 1, 0, -1))
    return [alike[number] for number in sorted(numbers)]


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("#")


def is_figure(cell: str) -> bool:
    """A number, a date or the like: digits and no letter."""
    return bool(re.search(r"\d", cell)) and not re.search(r"[^\W\d_]", cell)


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))
