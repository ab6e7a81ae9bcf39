"""Recognises a last row that totals or counts the rows above it."""

import re
from collections.abc import Sequence

from etl.sources.tables.csv_rows import is_figure

Cells = Sequence[str | None]

# How far from the end a footer may be, since notes may follow it.
MAX_ROWS = 10
TOTAL = r"(?i)^\s*(grand )?(totals?|sum)[\s:]*$"

_THINGS = r"(rows?|records?|lines?|items?|entries)"
_NUMBER = r"(?P<count>\d+([,.' ]\d{3})*)"
_LABELLED_COUNTS = (
    rf"\(?(total:? )?{_NUMBER} ({_THINGS}|row\(s\))( [a-z]+){{0,2}}\.?\)?",
    rf"((total|number of) {_THINGS}|({_THINGS} )?count|{_THINGS}) ?[:=]? ?{_NUMBER}",
)
# In a narrower table, a row with only its first value is too common to mean anything.
_COLUMNS_FOR_A_BARE_COUNT = 3


def is_total(cells: Cells) -> bool:
    """Whether only figures follow the label."""
    figures = _filled(cells[1:])
    return bool(figures) and all(map(is_figure, figures))


def is_count(cells: Cells, rows_above: int, previous: Cells) -> bool:
    """Whether the row holds just the number of rows above it: `(3 rows)`, `Count: 3` or `3,,`."""
    line = " ".join(_filled(cells))
    for pattern in _LABELLED_COUNTS:
        if found := re.fullmatch(pattern, line, re.IGNORECASE):
            return re.sub(r"\D", "", found["count"]) == str(rows_above)
    return (
        len(cells) >= _COLUMNS_FOR_A_BARE_COUNT
        and line == (cells[0] or "").strip() == str(rows_above)
        and rows_above > 1
        and bool(_filled(previous[1:]))
        # If the rows are numbered from 0, the last one's number is the count of those above it.
        and previous[0] != str(rows_above - 1)
    )


def is_note(cells: Cells) -> bool:
    """Whether only the first cell has a value."""
    return not _filled(cells[1:])


def _filled(cells: Cells) -> list[str]:
    return [cell.strip() for cell in cells if cell and cell.strip()]
