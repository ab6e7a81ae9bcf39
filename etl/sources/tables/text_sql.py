"""Builds SQL that parses numbers, dates and times as people write them.

Each function takes and returns a SQL expression. A value that does not fit gives NULL.
"""

import contextlib
from datetime import datetime

from etl.core import duck
from etl.sources.tables.spelling import Mark, Order

SPACE = r"\s\x{a0}\x{2009}\x{202f}"
CURRENCY = r"\p{Sc}"

# The plain forms, which DuckDB's own cast reads correctly. It cannot be trusted with others: it
# rounds 1.5 to an integer, and reads 1/2/3 as a date.
PLAIN_INTEGER = r"-?\d+(\.00?)?"
PLAIN_NUMBER = r"-?\d*\.?\d+"
PLAIN_TIMESTAMP = r"[12]\d{3}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?)?"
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
    """The text without spaces at either end, and with single plain spaces within."""
    return f"trim({_replace(value, f'[{SPACE}]+', ' ')})"


def is_number(value: str, mark: Mark) -> str:
    """Whether the text is a number with this decimal mark, perhaps grouped or with a currency."""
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
    """Whether the text is a date that starts with a day and a month in digits."""
    return matches(value, _NUMERIC_DATE + r"\d\d(\d\d)?(\D.*)?")


def needs_century(value: str) -> str:
    """Whether the text is a date with a two-digit year."""
    named = rf"(?i){_WEEKDAY}(\d\d?[-/. ]+[a-z]+|[a-z]+[-/. ]+\d\d?)[-/., ]+"
    return matches(value, rf"({_NUMERIC_DATE}|{named})\d\d([^\d:].*)?")


def timestamp(value: str, order: Order, first_year: int | None, *, zoned: bool = True) -> str:
    """A TIMESTAMP. If `zoned`, a time with an offset is moved to UTC."""
    pattern = rf"{_WEEKDAY}(?:{_DATE})(?:(?:t|,? |,? at ){_TIME}{_ZONE})?"
    # A date has the three parts a, b and c, or is written without separators as y, m and d.
    parts = _extract(value, pattern, "a b c y m d hour minute second half sign zh zm")
    month, day = ("p.a", "p.b") if order == "mdy" else ("p.b", "p.a")
    year = f"CASE length(p.c) WHEN 4 THEN {_int('p.c')}"
    if first_year:
        year += f" WHEN 2 THEN {first_year} + ({_int('p.c')} + 10000 - {first_year}) % 100"
    year += " END"
    # The cases are 20240213, 2024-02-13, Feb 13 2024, 13 Feb 2024 and 13/02/2024.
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


def timestamp_like(example: str, value: str, order: Order) -> str:
    """Like `timestamp()` and ten times as quick, but only for values in the example's format.

    It gives NULL for all values if that format is not a common one.
    """
    fields = ("%m", "%d", "%Y") if order == "mdy" else ("%d", "%m", "%Y")
    times = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    for layout in (mark.join(fields) + time for mark in "/.-" for time in times):
        with contextlib.suppress(ValueError):
            datetime.strptime(example, layout)
            # DuckDB's %Y would also take a year of two digits.
            has_full_year = matches(value, r"\d\d?.\d\d?.\d{4}( \d\d?:\d\d.*)?")
            return f"CASE WHEN {has_full_year} THEN try_strptime({value}, '{layout}') END"
    return "NULL"


def time(value: str) -> str:
    """A TIME."""
    return let("p", _extract(value, _TIME, "hour minute second half"), _clock())


def let(name: str, value: str, body: str) -> str:
    """`body` with `name` bound to `value`, which is then computed only once."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"


def _clock() -> str:
    """The TIME in the extracted parts `p`, whose `half` is "a" for AM or "p" for PM."""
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
