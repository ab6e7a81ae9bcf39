"""Reads a sheet of an Excel workbook as CSV text, so that its cells are typed like any others.

openpyxl reads it, because quicker libraries turn an error cell into an empty one.
"""

import contextlib
import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import is_datetime

from etl.core.errors import EtlError
from etl.sources.tables import text
from etl.sources.tables.spelling import Spelling

MAX_UNPACKED_BYTES = 2 << 30
# openpyxl holds everything but the sheets in memory, such as the text that cells share.
MAX_SHARED_BYTES = 128 << 20
# Excel's own limit.
MAX_ROWS = 1_048_576
MAX_CELLS = 50_000_000

_CHUNK_CHARACTERS = 1 << 20
# What zipfile, the XML parser and openpyxl raise for content that they do not expect.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(SyntaxError, LookupError, ValueError, TypeError, AttributeError, ArithmeticError),
)


def chunks(
    path: Path, file: str, spelling: Spelling, faults: dict[int, str]
) -> Generator[str, None, None]:
    """Yield the sheet as CSV. A row with a broken cell is added to `faults`, with the reason."""
    allowed = text.allowed_size(path)
    with path.open("rb") as content:
        rows = _rows(content, file, spelling, allowed, faults)
        while True:
            chunk = io.StringIO()
            with _reporting_damage(file):
                writer = csv.writer(chunk)
                for row in rows:
                    writer.writerow(row)
                    if chunk.tell() >= _CHUNK_CHARACTERS:
                        break
            if not chunk.tell():
                return
            # A workbook stores a text once, so a small one can repeat it in any number of cells.
            allowed -= chunk.tell()
            if allowed < 0:
                raise _too_large(file, "holds more text than a workbook of its size may")
            yield chunk.getvalue()


@contextlib.contextmanager
def _reporting_damage(file: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # They are about features that would be lost if the workbook were saved again.
            warnings.simplefilter("ignore", UserWarning)
            yield
    except _DAMAGE as error:
        raise EtlError(f"{file} is a damaged or incomplete Excel workbook: {error}") from None


def _rows(
    content: IO[bytes], file: str, spelling: Spelling, allowed: int, faults: dict[int, str]
) -> Iterator[list[str]]:
    _require_workbook(content, file, allowed)
    sheet = _chosen(_sheets(content, results=True), spelling.sheet, file)
    formulas = _Formulas(content, sheet.title)
    cells_read = width = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        cells_read += len(cells)
        if number > MAX_ROWS or cells_read > MAX_CELLS:
            raise _too_large(file, f"has more than {MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
        row = [_text(cell, spelling) for cell in cells]
        for place, cell in enumerate(cells):
            if cell.data_type == "e":
                faults.setdefault(number, f"cell {cell.coordinate} holds the error {cell.value}")
            elif _may_lack_its_result(cell) and (formula := formulas.at(number, place)):
                row[place] = formula
                faults.setdefault(
                    number,
                    f"cell {cell.coordinate} holds a formula with no result. "
                    "Open the workbook in a spreadsheet, and save it",
                )
        while len(row) > width and not row[-1]:
            row.pop()
        width = max(width, len(row))
        yield row + [""] * (width - len(row))


def _require_workbook(content: IO[bytes], file: str, allowed: int) -> None:
    # zipfile unpacks no more of a member than the size that is listed for it.
    with zipfile.ZipFile(content) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    if not any(re.fullmatch(r"xl/workbook\d*\.xml", name) for name in sizes):
        raise EtlError(f"{file} is a zip archive, and no .xlsx workbook. {text.FORMATS}")
    limit = min(allowed, MAX_UNPACKED_BYTES)
    if sum(sizes.values()) > limit:
        raise _too_large(file, f"unpacks to more than {limit >> 20:,} MiB")
    streamed = re.compile(r"xl/(worksheets/[^/]+|media/.*|pivotCache/.*|calcChain.xml)")
    if sum(size for name, size in sizes.items() if not streamed.fullmatch(name)) > MAX_SHARED_BYTES:
        raise _too_large(file, f"has more than {MAX_SHARED_BYTES >> 20} MiB of text and styles")


def _too_large(file: str, how: str) -> EtlError:
    return EtlError(f"{file} {how}, which is the limit. Save the sheet as CSV.")


def _sheets(content: IO[bytes], *, results: bool) -> list[Any]:
    """The sheets. A cell with a formula has its saved result if `results`, or else the formula."""
    book: Any = openpyxl.load_workbook(content, read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        # Some programs record too small a size, and the rows beyond it would be lost.
        sheet.reset_dimensions()
    return list(book.worksheets)


def _chosen(sheets: list[Any], wanted: str | int | None, file: str) -> Any:
    if wanted is None:
        found = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        if len(found) > 1:
            found = [sheet for sheet in found if _has_values(sheet)] or found[:1]
    elif isinstance(wanted, int):
        found = sheets[wanted - 1 : wanted]
    else:
        found = [sheet for sheet in sheets if sheet.title.strip().lower() == wanted.strip().lower()]
    if len(found) == 1:
        return found[0]
    titles = [sheet.title for sheet in sheets]
    problem = "several sheets" if wanted is None else f"no sheet {wanted!r}"
    raise EtlError(
        f"{file} has {problem}. Its sheets are: {', '.join(titles)[:800]}. "
        f'Choose one, as in etl.Spelling(sheet="{titles[0]}").'
    )


def _has_values(sheet: Any) -> bool:
    rows = itertools.islice(sheet.iter_rows(values_only=True), MAX_ROWS)
    return any(value is not None for row in rows for value in row)


def _may_lack_its_result(cell: Any) -> bool:
    return cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL


class _Formulas:
    """Looks up formulas, by reading the sheet a second time. Ask for rows in ascending order."""

    def __init__(self, content: IO[bytes], title: str) -> None:
        def rows() -> Iterator[tuple[int, Any]]:
            [sheet] = (sheet for sheet in _sheets(content, results=False) if sheet.title == title)
            yield from enumerate(sheet.iter_rows(values_only=True), 1)

        self._rows = rows()
        self._number = 0
        self._values: tuple[Any, ...] = ()

    def at(self, row: int, place: int) -> str | None:
        while self._number < row:
            self._number, self._values = next(self._rows)
        formula = self._values[place]
        return None if formula is None else str(getattr(formula, "text", formula))


def _text(cell: Any, spelling: Spelling) -> str:
    match cell.value:
        case None:
            return ""
        case str(value):
            # A workbook writes a control character, such as a carriage return, as _x000D_.
            return re.sub(r"_x(00[01][\dA-Fa-f])_", lambda code: chr(int(code[1], 16)), value)
        case bool(value):
            return str(value).lower()
        case int(value) | float(value):
            number = repr(value).removesuffix(".0")
            # A postal code or an account number gets its leading zeros from its format.
            if number.isdigit() and not cell.number_format.strip("0"):
                return number.zfill(len(cell.number_format))
            return number.replace(".", spelling.decimal or ".")
        case datetime.datetime() as moment:
            shows_time = is_datetime(cell.number_format.lower()) != "date"
            return str(moment if shows_time or moment.time() != datetime.time() else moment.date())
        case datetime.timedelta() as span:
            hours, rest = divmod(abs(span), datetime.timedelta(hours=1))
            sign = "-" if span.days < 0 else ""
            return f"{sign}{hours:02}{str(rest).removeprefix('0')}"
    return str(cell.value)
