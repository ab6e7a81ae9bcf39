"""Finds a CSV's separator and header."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from etl.core.errors import EtlError
from etl.sources.tables import columns, text
from etl.sources.tables.spelling import Quotes, Spelling

SEPARATORS = ",;\t|"
SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    # The names as the header has them.
    written: list[str]
    # The header's row, counted from 1, and the character at which the data begins.
    header_row: int
    data_start: int
    # The fields in most rows. Those past the names are empty, as spreadsheets leave them.
    width: int
    # A space follows every separator, as in a file typed by hand.
    is_spaced: bool
    quotes: Quotes
    pads_short_rows: bool


@dataclass(frozen=True)
class _Row:
    number: int
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def split(
    lines: Iterable[str],
    separator: str,
    quotes: Quotes = "doubled",
    *,
    strict: bool = False,
    spaced: bool = False,
) -> Iterable[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * text.MAX_ROW_BYTES))
    if quotes == "backslash":
        # Any other backslash stands for itself, as in C:\temp or \N, so it is escaped here.
        backslash = re.compile(rf'\\([\\"{re.escape(separator)}\r\n])|(\\)')
        lines = (backslash.sub(r"\\\1\2", line) for line in lines)
    return csv.reader(
        lines,
        delimiter=separator,
        escapechar="\\" if quotes == "backslash" else None,
        quoting=csv.QUOTE_NONE if quotes == "none" else csv.QUOTE_MINIMAL,
        strict=strict,
        skipinitialspace=spaced,
    )


def trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty cells at the end."""
    last = next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)
    return list(cells[:last])


def find(
    start: str, expect: Sequence[str], file: str, stated: Spelling, *, is_typed_by_hand: bool = True
) -> Layout:
    """The layout of a file that begins with `start`."""
    sep_line = re.match(r'"?sep=([ -!#-~\t])"?[,;\t]*(\r\n|\r|\n)', start, re.IGNORECASE)
    has_header = stated.header is None or stated.header is True
    wanted = {columns.key(name) for name in expect if has_header}
    readings = []
    separators = stated.separator or (sep_line[1] if sep_line else SEPARATORS)
    for separator in separators:
        if rows := _sample(start, separator, stated.quotes, skip=bool(sep_line)):
            header, score = _header(rows, wanted)
            readings.append((score, separator, header, rows))
    if not readings and isinstance(stated.header, tuple):
        readings.append(((), separators[0], _Row(0, 0, 0, []), []))
    if not readings:
        raise EtlError(f"{file} is empty: it has not even a header.")
    if not has_header:
        fitting = _separators_without_header({s: rows for _, s, _, rows in readings}, stated, file)
        readings = [reading for reading in readings if reading[1] in fitting] or readings
    _, separator, header, rows = max(readings, key=lambda reading: reading[0])
    if not has_header:
        header = _absent_header(rows, stated)
    elif stated.header is None and not wanted.intersection(map(columns.key, header.cells)):
        header = _or_commented_header(header, rows, file)
        _require_names(header, rows, file)
    if header.end > text.MAX_ROW_BYTES // 2:
        raise EtlError(f"{file} has no header that ends within its first MiB.")
    cells = trimmed(header.cells) if has_header else header.cells
    if any("\0" in cell for cell in cells):
        raise EtlError(f"{file} is not text. {text.FORMATS}")
    below = [row.cells for row in rows if row.number > header.number]
    width = _commonest(map(len, below or [cells]))
    width = width if stated.pad_short_rows else max(width, len(cells))
    if width > 8 * columns.MAX_COLUMNS + 384:
        raise EtlError(f"{file} has rows of {width:,} fields, which is past the limit.")
    first = cells if has_header else next(iter(below), [])
    is_spaced = is_typed_by_hand and bool(first[1:]) and all(cell[:1] == " " for cell in first[1:])
    if is_spaced:
        cells = [re.sub(r'^ +"(.*)"$', r"\1", cell) for cell in cells]
        width = len(cells)
    return Layout(
        separator=separator,
        names=columns.usable(cells, file, number_repeats=stated.number_repeated_names),
        written=[cell.strip() for cell in cells],
        header_row=header.number,
        data_start=header.end,
        width=width,
        is_spaced=is_spaced,
        quotes=stated.quotes,
        pads_short_rows=stated.pad_short_rows,
    )


def _separators_without_header(
    samples: dict[str, list[_Row]], stated: Spelling, file: str
) -> list[str]:
    """With no names to show it, `Ann;12,50` has two readings."""
    widths = {s: _commonest(len(row.cells) for row in rows) for s, rows in samples.items() if rows}
    named = len(stated.header) if isinstance(stated.header, tuple) else None
    filled = {s: _commonest(len(trimmed(row.cells)) for row in samples[s]) for s in widths}
    fitting = [s for s in widths if named in (widths[s], filled[s])]
    fitting = fitting or [s for s in widths if widths[s] > 1]
    if fitting[1:] and named != 1:
        raise EtlError(
            f"The fields of {file} may be separated by {fitting[0]!r} or by {fitting[1]!r}. "
            'State which, as in etl.Spelling(separator=";").'
        )
    return fitting


def _require_names(header: _Row, rows: list[_Row], file: str) -> None:
    # Years and dates do name columns, but not a first one that holds more of them.
    if _starts_as_data(header, rows) or is_figure("".join(header.cells)):
        raise EtlError(
            f"{file} has no header: row {header.number} holds values, not names. Add a row of "
            'names, or state them: etl.Spelling(header=["id", ...]). If that row does hold the '
            "names, state header=True."
        )


def _starts_as_data(row: _Row, rows: list[_Row]) -> bool:
    below = [other for other in rows if other.number > row.number]
    return all(is_figure(each.cells[0]) for each in [row, *below[:1]])


def _absent_header(rows: list[_Row], stated: Spelling) -> _Row:
    """The header that the file would have, just above its first row of data."""
    # A value may start with a hash too, as a colour does.
    data = list(itertools.dropwhile(lambda row: re.match(r"#(\s|$)", row.cells[0]), rows))
    number, end = (data[0].number - 1, data[0].start) if data else (0, 0)
    if not data and rows:
        number, end = rows[-1].number, rows[-1].end
    if isinstance(stated.header, tuple):
        return _Row(number, end, end, list(stated.header))
    widths = [len(row.cells) for row in data] or [1]
    return _Row(number, end, end, [""] * (max if stated.pad_short_rows else _commonest)(widths))


def _sample(start: str, separator: str, quotes: Quotes, *, skip: bool) -> list[_Row]:
    """The first rows that are not empty."""
    lines = io.StringIO(start, newline="")
    if skip:
        lines.readline()
    records = itertools.islice(split(lines, separator, quotes), 100 * SAMPLE_ROWS)
    rows: list[_Row] = []
    end = lines.tell()
    try:
        for number, cells in enumerate(records, 1 + skip):
            row = _Row(number, end, end := lines.tell(), cells)
            rows += [row] if row.filled else []
            if len(rows) == SAMPLE_ROWS:
                break
    except csv.Error:
        return []
    return rows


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
        rows = uncommented or rows
        # A title fills a cell or two, and a header nearly all that the data does.
        usual = _commonest(len(trimmed(row.cells)) for row in rows)
        header = next((row for row in rows if 2 * row.filled > usual), rows[0])
    width = len(trimmed(header.cells))
    below = [row for row in rows if row.number >= header.number]
    fitting = sum(len(trimmed(row.cells)) <= width <= len(row.cells) for row in below)
    # A single column may have a separator after its name, or after each of its values.
    is_split = len(header.cells) > 1
    trailing = bool(below[1:]) and all(row.cells[1:] and row.filled == 1 for row in below[1:])
    return header, (matches(header), width > 1, is_split, fitting, width, trailing)


def _or_commented_header(header: _Row, rows: list[_Row], file: str) -> _Row:
    """`# a, b` may be a comment above the header, or the header as NumPy writes it."""
    comments = list(itertools.takewhile(_is_comment, rows))
    below = rows[len(comments) :]
    fitting = [
        (comment, first)
        for first in (header, *below[:1])
        for comment in comments
        if len(trimmed(first.cells)) <= comment.filled <= len(first.cells)
        and not any(map(is_figure, comment.cells))
    ]
    if not (fitting and below):
        return header
    comment, first = fitting[-1]
    may_be_data = any(map(is_figure, first.cells)) or first.filled < len(first.cells)
    is_prose = any(cell.startswith(" ") for cell in comment.cells[1:])
    if may_be_data and (not is_prose or _starts_as_data(first, rows)):
        return comment
    if not may_be_data and any(is_figure(cell) for row in below[1:] for cell in row.cells):
        return header
    raise EtlError(
        f"Row {comment.number} of {file} starts with #, and may be a comment or the header. "
        "Declare the columns, or state etl.Spelling(header=True) if it is a comment."
    )


def _table_above(row: _Row, rows: list[_Row]) -> list[_Row]:
    """The rows just above this one that have its shape."""
    width = len(trimmed(row.cells))
    alike = {r.number: r for r in rows if 2 * r.filled > width == len(trimmed(r.cells))}
    numbers = itertools.takewhile(alike.__contains__, range(row.number - 1, 0, -1))
    return [alike[number] for number in sorted(numbers)]


def _is_comment(row: _Row) -> bool:
    is_numbering = row.cells[0].strip() == "#" and row.filled > 1
    return row.cells[0].startswith("#") and not is_numbering


def is_figure(cell: str) -> bool:
    """A number, a date or the like: digits and no letter."""
    return bool(re.search(r"\d", cell)) and not re.search(r"[^\W\d_]", cell)


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))
