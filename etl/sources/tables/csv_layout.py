"""Works out a CSV's separator, header and width from the start of its text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from etl.core.errors import EtlError
from etl.sources.tables import columns, csv_header, text
from etl.sources.tables.csv_rows import Row, commonest, sample, trimmed
from etl.sources.tables.spelling import Quotes, Spelling

SEPARATORS = ",;\t|"
# A sheet has this many columns, and a spreadsheet may save an empty field for each.
_MAX_FIELDS = 16_384
# Excel's way to state the separator: a first line such as `sep=;`.
_SEP_LINE = re.compile(r'"?sep=([ -!#-~\t])"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    # The column names, made fit for SQL.
    names: list[str]
    # The names as they are written in the header.
    written: list[str]
    # The header's row, counted from 1, and the position in the text at which the data begins.
    header_row: int
    data_start: int
    # The number of fields in most rows. Spreadsheets leave empty ones after the last column.
    width: int
    # Whether a space follows every separator, as in a file typed by hand.
    is_spaced: bool
    quotes: Quotes
    pads_short_rows: bool


def find(
    start: str, expect: Sequence[str], file: str, spelling: Spelling, *, may_be_spaced: bool = True
) -> Layout:
    """The layout of a file that begins with `start`. Its header may have the names in `expect`."""
    samples = _samples(start, spelling, file)
    has_header = spelling.header is None or spelling.header is True
    if has_header:
        expected = {columns.key(name) for name in expect}
        separator = max(samples, key=lambda each: csv_header.fit(samples[each], expected))
        header = csv_header.find(samples[separator], expected, spelling, file)
        cells = trimmed(header.cells)
    else:
        separator = _separator_without_header(samples, spelling, file)
        header = csv_header.stand_in(samples[separator], spelling)
        cells = header.cells
    if header.end > text.MAX_ROW_BYTES // 2:
        raise EtlError(f"{file} has no header that ends within its first MiB.")
    if any("\0" in cell for cell in cells):
        raise EtlError(f"{file} is not text. {text.FORMATS}")

    data = [row.cells for row in samples[separator] if row.number > header.number]
    width = commonest(map(len, data or [cells]))
    if not spelling.pad_short_rows:
        width = max(width, len(cells))
    if width > _MAX_FIELDS:
        raise EtlError(f"{file} has rows of {width:,} fields, which is past the limit.")
    first_line = cells if has_header else next(iter(data), [])
    is_spaced = may_be_spaced and _is_spaced(first_line)
    if is_spaced:
        # The sample was split without skipping spaces, so its cells have kept their quotes.
        cells = [re.sub(r'^ +"(.*)"$', r"\1", cell) for cell in cells]
        width = len(cells)
    return Layout(
        separator=separator,
        names=columns.usable(cells, file, number_repeats=spelling.number_repeated_names),
        written=[cell.strip() for cell in cells],
        header_row=header.number,
        data_start=header.end,
        width=width,
        is_spaced=is_spaced,
        quotes=spelling.quotes,
        pads_short_rows=spelling.pad_short_rows,
    )


def _samples(start: str, spelling: Spelling, file: str) -> dict[str, list[Row]]:
    """The file's first rows, as split by each separator that it may have."""
    sep_line = _SEP_LINE.match(start)
    separators = spelling.separator or (sep_line[1] if sep_line else SEPARATORS)
    samples = {}
    for separator in separators:
        if rows := sample(start, separator, spelling.quotes, skip_first_line=bool(sep_line)):
            samples[separator] = rows
    if samples:
        return samples
    if isinstance(spelling.header, tuple):
        # With the names given, an empty file is a table with no rows.
        return {separators[0]: []}
    raise EtlError(f"{file} is empty: it has not even a header.")


def _separator_without_header(samples: dict[str, list[Row]], spelling: Spelling, file: str) -> str:
    """The separator of a file with no header. Raises if two fit, as in `Ann;12,50`."""
    if len(samples) == 1:
        return next(iter(samples))
    name_count = len(spelling.header) if isinstance(spelling.header, tuple) else None
    matching, splitting = [], []
    for separator, rows in samples.items():
        fields = commonest(len(row.cells) for row in rows)
        if name_count in (fields, commonest(row.width for row in rows)):
            matching.append(separator)
        if fields > 1:
            splitting.append(separator)
    fitting = matching or splitting
    if len(fitting) > 1 and name_count != 1:
        raise EtlError(
            f"The fields of {file} may be separated by {fitting[0]!r} or by {fitting[1]!r}. "
            'State which, as in etl.Spelling(separator=";").'
        )
    return max(fitting or samples, key=lambda each: csv_header.fit(samples[each], set()))


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
