"""Finds the header among a CSV's first rows, below any titles and comments.

`expected` is the set of declared column names, each reduced by `columns.key()`.
"""

import itertools
import re
from typing import NamedTuple

from etl.core.errors import EtlError
from etl.sources.tables import columns
from etl.sources.tables.csv_rows import Row, commonest, is_figure
from etl.sources.tables.spelling import Spelling


class Fit(NamedTuple):
    """How well a separator fits a file. These compare as tuples, so the first field counts most."""

    expected_names: int
    has_several_names: bool
    # A file with a single column may still have a separator after its name.
    splits_header: bool
    # The rows that have the header's width, apart from empty cells at the end.
    fitting_rows: int
    width: int
    # Or it may have a separator after each of its values.
    ends_each_value: bool


def fit(rows: list[Row], expected: set[str]) -> Fit:
    """How well the rows form a table under their likeliest header."""
    header = _likeliest(rows, expected)
    width = header.width
    below = [row for row in rows if row.number > header.number]
    return Fit(
        expected_names=_count_expected(header, expected),
        has_several_names=width > 1,
        splits_header=len(header.cells) > 1,
        fitting_rows=sum(row.width <= width <= len(row.cells) for row in below),
        width=width,
        ends_each_value=bool(below) and all(len(r.cells) > 1 and r.filled == 1 for r in below),
    )


def find(rows: list[Row], expected: set[str], spelling: Spelling, file: str) -> Row:
    """The header. Raises if the file seems to have none, and the user has not said that it has."""
    header = _likeliest(rows, expected)
    if spelling.header or expected.intersection(map(columns.key, header.cells)):
        return header
    header = _commented_header(header, rows, file) or header
    # A header may have years or dates as names, but not above a first column that has more.
    if _starts_like_data(header, rows) or is_figure("".join(header.cells)):
        raise EtlError(
            f"{file} has no header: row {header.number} holds values, not names. Add a row of "
            'names, or state them: etl.Spelling(header=["id", ...]). If that row does hold the '
            "names, state header=True."
        )
    return header


def stand_in(rows: list[Row], spelling: Spelling) -> Row:
    """A header for a file that has none. It takes no room, and lies just above the first data."""
    # A comment needs a space after its hash here, because #ff0000 may be a value.
    data = list(itertools.dropwhile(lambda row: re.match(r"#(\s|$)", row.cells[0]), rows))
    if data:
        number, position = data[0].number - 1, data[0].start
    elif rows:
        number, position = rows[-1].number, rows[-1].end
    else:
        number, position = 0, 0
    if isinstance(spelling.header, tuple):
        return Row(number, position, position, list(spelling.header))
    widths = [len(row.cells) for row in data] or [1]
    width = max(widths) if spelling.pad_short_rows else commonest(widths)
    return Row(number, position, position, [""] * width)


def _likeliest(rows: list[Row], expected: set[str]) -> Row:
    """The row with most of the expected names, or else the first that is as wide as the table."""
    uncommented = list(itertools.dropwhile(_is_comment, rows))
    # A comment may name columns too, so the other rows come first, and win a tie.
    best = max(uncommented + rows, key=lambda row: _count_expected(row, expected))
    if _count_expected(best, expected):
        # If the table starts above this row, the row is data that happens to hold such a name.
        above = _table_above(best, rows if _is_comment(best) else uncommented)
        if above and (_count_expected(above[0], expected) or (len(above) > 1 and best.filled > 2)):
            return above[0]
        return best
    # A title fills a cell or two, and a header fills nearly as many as the data does.
    candidates = uncommented or rows
    usual_width = commonest(row.width for row in candidates)
    return next((row for row in candidates if row.filled > usual_width / 2), candidates[0])


def _count_expected(row: Row, expected: set[str]) -> int:
    if not expected:
        return 0
    return len(expected.intersection(map(columns.key, row.cells[: columns.MAX_COLUMNS])))


def _table_above(row: Row, rows: list[Row]) -> list[Row]:
    """The unbroken run of rows just above this one that are as wide as it, and mostly filled."""
    by_number = {other.number: other for other in rows}
    above: list[Row] = []
    for number in range(row.number - 1, 0, -1):
        other = by_number.get(number)
        if other is None or other.width != row.width or other.filled <= row.width / 2:
            break
        above.insert(0, other)
    return above


def _commented_header(header: Row, rows: list[Row], file: str) -> Row | None:
    """The comment that is the real header, if any. NumPy writes a header as `# a, b`."""
    comments = list(itertools.takewhile(_is_comment, rows))
    below = rows[len(comments) :]
    if not below:
        return None
    # Each comment that could name the columns of a row that could be the first of the data.
    pairs = [
        (comment, first)
        for first in (header, below[0])
        for comment in comments
        if first.width <= comment.filled <= len(first.cells) and not _has_figure(comment)
    ]
    if not pairs:
        return None
    comment, first = pairs[-1]
    may_be_data = _has_figure(first) or first.filled < len(first.cells)
    may_be_a_sentence = any(cell.startswith(" ") for cell in comment.cells[1:])
    if may_be_data and (not may_be_a_sentence or _starts_like_data(first, rows)):
        return comment
    if not may_be_data and any(_has_figure(row) for row in below[1:]):
        return None
    raise EtlError(
        f"Row {comment.number} of {file} starts with #, and may be a comment or the header. "
        "Declare the columns, or state etl.Spelling(header=True) if it is a comment."
    )


def _starts_like_data(row: Row, rows: list[Row]) -> bool:
    """Whether this row and the next both start with a number or a date."""
    below = [other for other in rows if other.number > row.number]
    return all(is_figure(each.cells[0]) for each in [row, *below[:1]])


def _has_figure(row: Row) -> bool:
    return any(map(is_figure, row.cells))


def _is_comment(row: Row) -> bool:
    # In `#,name,total`, the hash names a column of row numbers.
    names_a_column = row.cells[0].strip() == "#" and row.filled > 1
    return row.cells[0].startswith("#") and not names_a_column
