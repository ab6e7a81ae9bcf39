"""Splits CSV text into rows with Python's parser. It is used for samples and for odd rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from etl.sources.tables import text
from etl.sources.tables.spelling import Quotes

SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Row:
    # Counted from 1, empty rows included.
    number: int
    # The positions in the text at which the row starts and ends.
    start: int
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """The number of cells up to the last one that is not empty."""
        return len(trimmed(self.cells))


def split(
    lines: Iterable[str],
    separator: str,
    quotes: Quotes = "doubled",
    *,
    strict: bool = False,
    spaced: bool = False,
) -> Iterable[list[str]]:
    """The cells of each row. If `spaced`, the spaces after a separator are dropped."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * text.MAX_ROW_BYTES))
    if quotes == "backslash":
        # A backslash that escapes nothing, as in C:\temp or \N, is doubled so that it is kept.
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


def sample(start: str, separator: str, quotes: Quotes, *, skip_first_line: bool) -> list[Row]:
    """The first rows that are not empty. There are none if the text cannot be split this way."""
    lines = io.StringIO(start, newline="")
    number = 0
    if skip_first_line:
        lines.readline()
        number = 1
    rows: list[Row] = []
    position = lines.tell()
    try:
        for cells in itertools.islice(split(lines, separator, quotes), 100 * SAMPLE_ROWS):
            number += 1
            row = Row(number, position, lines.tell(), cells)
            position = row.end
            if row.filled:
                rows.append(row)
            if len(rows) == SAMPLE_ROWS:
                break
    except csv.Error:
        return []
    return rows


def trimmed(cells: Sequence[str]) -> list[str]:
    """The cells without the empty ones at the end."""
    kept = list(cells)
    while kept and not kept[-1].strip():
        kept.pop()
    return kept


def is_figure(cell: str) -> bool:
    """Whether the cell has a digit and no letter, like a number or a date."""
    return bool(re.search(r"\d", cell)) and not re.search(r"[^\W\d_]", cell)


def commonest(values: Iterable[int]) -> int:
    """The most frequent value. The greatest wins a tie."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))
