"""`Spelling`: the options with which a user says how a file is written."""

import io
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictInt

from etl.core.settings import Options

Order = Literal["mdy", "dmy"]
Mark = Literal[".", ","]
Quotes = Literal["doubled", "backslash", "none"]


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("should be a text encoding that Python knows, such as cp1252") from None
    return name


class Spelling(Options):
    """How a file is written. What is not stated is inferred, or is an error if it is ambiguous."""

    # How the file is split into rows and columns

    # By default UTF-8, or UTF-16 with a byte order mark.
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    # By default a comma, a semicolon, a tab or a bar, whichever fits the file.
    separator: str | None = Field(default=None, pattern=r"^[\t !#-\[\]-~]$")
    # How a CSV writes a quote within a field.
    quotes: Quotes = "doubled"
    # Whether the file has a header. For a file with none, this may list the names of its columns.
    header: bool | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    # Fields that a row lacks at its end are NULL.
    pad_short_rows: bool = False
    # A name that repeats gets a number: amount, amount_2.
    number_repeated_names: bool = False
    # The path to the list of rows in a JSON document, such as "data.items". "" for the top level.
    records: str | None = None
    # A workbook's sheet, by its name or by its place from 1.
    sheet: Annotated[StrictInt, Field(ge=1)] | str | None = None

    # How values are typed

    # Whether the day or the month comes first in a date such as 01/02/2024.
    dates: Order | None = None
    # The decimal mark.
    decimal: Mark | None = None
    # Years of two digits fall in the century that begins with this year.
    first_year: int | None = Field(default=None, ge=1, le=9900)
    # Words that stand for no value in a column that is not text.
    nulls: tuple[str, ...] = ()
    # Keep a time as it is written, instead of using its offset to convert it to UTC.
    local_times: bool = False


# The options that apply when a file is read. The others apply when its rows are typed.
READING_OPTIONS = (
    "encoding",
    "separator",
    "quotes",
    "header",
    "pad_short_rows",
    "number_repeated_names",
    "records",
    "sheet",
)
