"""Numbers and dates as people spell them, as SQL over text. What does not fit gives NULL."""

import contextlib
import io
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictInt

from etl.core import duck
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
    """What is known of a file. The rest is found from its values, or is an error."""

    # How the file is split into rows and columns

    # By default UTF-8, or UTF-16 with a byte order mark.
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    # By default a comma, a semicolon, a tab or a bar, whichever fits the file.
    separator: str | None = Field(default=None, pattern=r"^[\t !#-\[\]-~]$")
    # How a CSV writes a quote within a field.
    quotes: Quotes = "doubled"
    # Whether there is one, or the names of the columns of a file that has none.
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

    dates: Order | None = None
    decimal: Mark | None = None
    # Years of two digits fall in the century that begins with this year.
    first_year: int | None = Field(default=None, ge=1, le=9900)
    # Words that stand for no value in a column that is not text.
    nulls: tuple[str, ...] = ()
    # Keep the time that is written, where an offset would move it to UTC.
    local_times: bool = False


READING_OPTIONS = (
    *("encoding", "separator", "quotes", "header", "pad_short_rows", "number_repeated_names"),
    *("records", "sheet"),
)

SPACE = r"\s\x{a0}\x{2009}\x{202f}"
CURRENCY = r"\p{Sc}"

# Spellings that DuckDB's own cast reads rightly. It also takes 1.5 for 2, and 1/2/3 for a date.
PLAIN_INTEGER = r"-?\d+(\.00?)?"
PLAIN_NUMBER = r"-?\d*\.?\d+"
PLAIN_MOMENT = r"[12]\d{3}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?)?"
# 1.23457E+11 is what a spreadsheet leaves of a long id, so it is no integer.
EXACT_INTEGER = r"[-+]?(\d+(\.0*)?|\d[eE]\+?\d+)"

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_NUMERIC_DATE = rf"(?i){_WEEKDAY}\d\d?[-/. ]+\d\d?[-/. ]+"
_TIME = r"(\d\d?)(?::(\d\d)(?::(\d\d(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)?"
_ZONE = r" ?(?:z|utc|gmt)? ?(?:([+-])(\d\d):?([0-5]\d)?)?"
_DATE = r"(\w+)[-/., ]+(\w+)[-/., ]+(\d+)(?:st|nd|rd|th)?\.?|(\d{4})(\d\d)(\d\d)"
_MONTHS = "january february march april may june july august september october november december"


def matches(value: str, pattern: str) -> str:
    return f"regexp_full_match({value}, {duck.literal(pattern)})"


def tidy(value: str) -> str:
    """Without spaces at either end, and with plain single spaces within."""
    return f"trim({_replace(value, f'[{SPACE}]+', ' ')})"


def is_number(value: str, mark: Mark) -> str:
    group = "[,' \u2019]" if mark == "." else "[.' \u2019]"
    # The second grouping is India's: 12,34,567.
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})"
    digits = rf"({whole}(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?"
    amount = rf"({CURRENCY} ?)?{digits}( ?{CURRENCY})?"
    sign = "[-+\u2212]"
    return matches(value, rf"{sign}?{amount}|{CURRENCY} ?{sign}{digits}|\({amount}\)|{amount}-")


def plain_number(value: str, mark: Mark) -> str:
    """The number with no grouping or currency, and with a point for its decimal mark."""
    signed = _replace(_replace("v", r"^\((.*)\)$|^(.*)-$", r"-\1\2"), "\u2212", "-")
    bare = f"replace({_replace(signed, f'[^-+0-9eE{mark}]', '')}, ',', '.')"
    return let("v", value, f"CASE WHEN {is_number('v', mark)} THEN {bare} END")


def needs_order(value: str) -> str:
    return matches(value, _NUMERIC_DATE + r"\d\d(\d\d)?(\D.*)?")


def needs_century(value: str) -> str:
    named = rf"(?i){_WEEKDAY}(\d\d?[-/. ]+[a-z]+|[a-z]+[-/. ]+\d\d?)[-/., ]+"
    return matches(value, rf"({_NUMERIC_DATE}|{named})\d\d([^\d:].*)?")


def moment(value: str, order: Order | None, first_year: int | None, *, zoned: bool = True) -> str:
    """A TIMESTAMP. If `zoned`, a time with an offset is moved to UTC."""
    pattern = rf"{_WEEKDAY}(?:{_DATE})(?:(?:t|,? |,? at ){_TIME}{_ZONE})?"
    parts = _extract(value, pattern, "a b c y m d hour minute second half sign zh zm")
    month, day = {"mdy": ("p.a", "p.b"), "dmy": ("p.b", "p.a"), None: ("NULL", "NULL")}[order]
    year = f"CASE length(p.c) WHEN 4 THEN {_int('p.c')}"
    if first_year:
        year += f" WHEN 2 THEN {first_year} + ({_int('p.c')} + 10000 - {first_year}) % 100"
    year += " END"
    date = f"""CASE
        WHEN p.y <> '' THEN {_date(_int("p.y"), _int("p.m"), "p.d")}
        WHEN {matches("p.a", "[0-9]{4}")}
            THEN {_date(_int("p.a"), f"coalesce({_month('p.b')}, {_int('p.b')})", "p.c")}
        WHEN p.a >= 'a' THEN {_date(year, _month("p.a"), "p.b")}
        WHEN p.b >= 'a' THEN {_date(year, _month("p.b"), "p.a")}
        ELSE {_date(year, _int(month), day)} END"""
    result = f"{date} + CASE WHEN p.hour = '' THEN TIME '00:00' ELSE {_clock()} END"
    if zoned:
        minutes = f"60 * coalesce({_int('p.zh')}, 0) + coalesce({_int('p.zm')}, 0)"
        result += f" - to_minutes(if(p.sign = '-', -1, 1) * ({minutes}))"
    return let("p", parts, result)


def moment_like(example: str, value: str, order: Order | None) -> str:
    """A TIMESTAMP for values in the example's layout, if a common one: ten times as quick."""
    fields = {"mdy": ("%m", "%d", "%Y"), "dmy": ("%d", "%m", "%Y"), None: ()}[order]
    times = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    for layout in (mark.join(fields) + time for mark in "/.-" for time in times if fields):
        with contextlib.suppress(ValueError):
            datetime.strptime(example, layout)
            # DuckDB's %Y would also take a year of two digits.
            sound = matches(value, r"\d\d?.\d\d?.\d{4}( \d\d?:\d\d.*)?")
            return f"CASE WHEN {sound} THEN try_strptime({value}, '{layout}') END"
    return "NULL"


def time(value: str) -> str:
    return let("p", _extract(value, _TIME, "hour minute second half"), _clock())


def let(name: str, value: str, body: str) -> str:
    """`body` with `name` bound to `value`, which is worked out once."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"


def _clock() -> str:
    hour = f"""CASE
        WHEN p.half = '' THEN if(p.minute = '', NULL, {_int("p.hour")})
        WHEN {_int("p.hour")} <= 12 THEN {_int("p.hour")} % 12 + if(p.half = 'p', 12, 0) END"""
    minute, second = "if(p.minute = '', '00', p.minute)", "if(p.second = '', '00', p.second)"
    return f"TRY_CAST({hour} || ':' || {minute} || ':' || replace({second}, ',', '.') AS TIME)"


def _date(year: str, month: str, day: str) -> str:
    digits = f"regexp_extract({day}, '^(\\d\\d?)(st|nd|rd|th)?$', 1)"
    return f"TRY_CAST(lpad(({year})::VARCHAR, 4, '0') || '-' || {month} || '-' || {digits} AS DATE)"


def _month(word: str) -> str:
    months = duck.literal(_MONTHS.split())
    short = duck.literal([month[:3] for month in _MONTHS.split()])
    return (
        f"coalesce(list_position({short}, {word}), list_position({months}, {word}), "
        f"if({word} = 'sept', 9, NULL))"
    )


def _int(value: str) -> str:
    return f"TRY_CAST({value} AS INTEGER)"


def _extract(value: str, pattern: str, names: str) -> str:
    whole = duck.literal(f"^{pattern}$")
    return f"regexp_extract(lower({value}), {whole}, {duck.literal(names.split())})"


def _replace(value: str, pattern: str, replacement: str) -> str:
    return f"regexp_replace({value}, {duck.literal(pattern)}, {duck.literal(replacement)}, 'g')"
