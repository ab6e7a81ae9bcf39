"""Writes rows as an Excel workbook, in which no value is altered and no text is a formula."""

import datetime
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from etl.core import duck
from etl.core.errors import EtlError

# Excel's own limits. One row is the header.
MAX_ROWS = 1_048_575
MAX_TEXT = 32_767
_MAX_DIGITS = 15
# Excel takes 1900 for a leap year, so programs disagree on the days before this.
_FIRST_DAY = "1900-03-01"

_NATIVE = re.compile(
    r"boolean|u?(tiny|small|big|huge)int|u?integer|float|double|decimal|date|timestamp"
)
# What XML cannot hold, and text that looks like Excel's way to write that.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")
_WIDTH_SAMPLE, _WIDEST = 200, 60


def write(rows: Path, to: Path) -> int:
    """Write the rows of a Parquet file as a workbook, and return their number."""
    with duck.connect() as db:
        found = db.sql(f"FROM {duck.parquet(rows)}")
        [(count,)] = found.count("*").fetchall()
        if count > MAX_ROWS:
            raise EtlError(
                f"A workbook holds {MAX_ROWS:,} rows, and there are {count:,}. Export them as .csv "
                "or .parquet."
            )
        selected = {
            name: duck.name(name) + ("" if _NATIVE.fullmatch(kind.id) else "::VARCHAR")
            for name, kind in zip(found.columns, found.types, strict=True)
        }
        lengths = ", ".join(f"max(length({value}::VARCHAR))" for value in selected.values())
        [longest] = found.aggregate(lengths).fetchall()
        [widths] = found.limit(_WIDTH_SAMPLE).aggregate(lengths).fetchall()

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("Sheet1")
        sheet.freeze_panes = "A2"
        for place, (name, most, width) in enumerate(zip(selected, longest, widths, strict=True), 1):
            if (most or 0) > MAX_TEXT:
                raise _too_long(f"The column {name}")
            # A date or a number in too narrow a column shows as ####.
            wanted = max(len(name), width or 0) + 2
            sheet.column_dimensions[get_column_letter(place)].width = min(wanted, _WIDEST)
        sheet.append([_text(sheet, name) for name in selected])
        db.execute(f"SELECT {', '.join(selected.values())} FROM {duck.parquet(rows)}")
        while chunk := db.fetchmany(10_000):
            for row in chunk:
                sheet.append([_cell(sheet, value) for value in row])
        book.save(to)
    return int(count)


def _cell(sheet: Any, value: Any) -> Any:
    """Return the cell for a value. One that Excel cannot hold exactly is written as text."""
    match value:
        case None | bool():
            return value
        case float() if math.isfinite(value):
            # openpyxl would write 16 digits, and a float may need 17.
            cell = WriteOnlyCell(sheet, repr(value))
            cell.data_type = "n"
            return cell
        case int() | Decimal() if len(str(value).replace(".", "").strip("-0")) <= _MAX_DIGITS:
            return value
        case datetime.date() if value.isoformat() >= _FIRST_DAY:
            return value
    return _text(sheet, str(value))


def _text(sheet: Any, text: str) -> Any:
    escaped = _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    # openpyxl would cut it short.
    if len(escaped) > MAX_TEXT:
        raise _too_long("A column")
    cell = WriteOnlyCell(sheet, escaped)
    # openpyxl takes `=...` for a formula and `#N/A` for an error. So would Excel, after an edit.
    cell.data_type = "s"
    if text[:1] in "=+-@#0123456789":
        cell.quotePrefix = True
    return cell


def _too_long(column: str) -> EtlError:
    return EtlError(
        f"{column} has a text of more than {MAX_TEXT:,} characters, which is all that a "
        "workbook's cell holds. Shorten it, or export the rows as .csv or .parquet."
    )
