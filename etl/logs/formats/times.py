"""Reads the timestamps that loggers write."""

import contextlib
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

# A time may be ahead of its file's date by this much, as the two can be in different zones.
LEEWAY = timedelta(days=2)

_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
# Names with several meanings, such as CST and IST, are left out.
_ZONE_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "BST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "MSK": 3,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
    "EDT": -4,
    "EST": -5,
    "MDT": -6,
    "MST": -7,
    "PDT": -7,
    "PST": -8,
}

# These patterns suit both Python and RE2.
MONTH = f"(?:{'|'.join(_MONTHS)})"
CLOCK = r"[012 ]?\d:[0-5]\d:[0-6]\d(?:[.,:]\d{1,9})?(?: [AP]M\b)?"
_ZONE = rf"(?:Z| ?[+-][01]\d:?[03-4][05]| (?:{'|'.join(_ZONE_HOURS)})\b)?"
STAMP = (
    rf"(?:(?:\d{{4}}[-/.][01]\d[-/.][0-3]\d[T ]|[0-3]?\d[ /-]{MONTH}[ /-]\d{{4}}[ /:]"
    rf"|\d\d/[01]\d/[0-3]\d |\d\d?[-/.]\d\d?[-/.]\d{{4}},? |{MONTH} [ 0-3]?\d(?:,? \d{{4}})? )"
    rf"{CLOCK}{_ZONE}|\d\d[01]\d[0-3]\d [012]\d[0-5]\d[0-5]\d\b)"
)

_PARTS = re.compile(
    r"(?:(?P<year>\d{4}|\d\d)[-/.]?(?P<month>\d\d)[-/.]?(?P<day>\d\d)"
    r"|(?P<day2>\d\d?)[ /-](?P<month2>[A-Z][a-z]{2})[ /-](?P<year2>\d{4})"
    r"|(?P<month3>[A-Z][a-z]{2}|\d\d)\.? {0,2}(?P<day3>\d\d?)(?:,? (?P<year3>\d{4}))?)"
    r"[T /:] ?(?P<hour>\d\d?):?(?P<minute>\d\d):?(?P<second>\d\d)(?:[.,:](?P<fraction>\d++))?"
    r"(?: (?P<half>[AP])M)?(?: (?P<year4>\d{4}))? ?(?P<zone>[\w/+:-]++)?(?: [A-Z]++)?",
    re.ASCII,
)
_DAY_FIRST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{4}")
_EPOCH = re.compile(r"(\d{10})\.?(\d{0,9})")
_HAS_YEAR = re.compile(r"%[Yycx]")


def read_time(text: str, formats: Sequence[str], written: datetime) -> datetime | None:
    """Return the time, with its offset if it has one, or None if it is invalid or ambiguous.

    `formats` are the user's own, for `strptime`. A time with no year takes it from `written`, the
    file's date.
    """
    for time_format in formats:
        with contextlib.suppress(ValueError, re.error):
            return _by_format(text, time_format, written)
    if text[4:5] == "-":
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text)
    with contextlib.suppress(ValueError, OverflowError):
        if epoch := _EPOCH.fullmatch(text):
            return datetime.fromtimestamp(float(f"{epoch[1]}.{epoch[2]}"), UTC)
        if not _DAY_FIRST.match(text) and (parts := _PARTS.fullmatch(text)):
            return _from_parts(parts, written)
    return None


def _by_format(text: str, time_format: str, written: datetime) -> datetime:
    if _HAS_YEAR.search(time_format):
        return datetime.strptime(text, time_format)
    return _in_latest_year(
        lambda year: datetime.strptime(f"{year} {text}", f"%Y {time_format}"), written
    )


def _from_parts(parts: re.Match[str], written: datetime) -> datetime:
    # A group's name can be used only once in a pattern, hence `day2` and `day3`.
    given = {name.rstrip("234"): text for name, text in parts.groupdict().items() if text}
    month = int(given["month"]) if given["month"].isdigit() else _MONTHS.index(given["month"]) + 1
    day, hour, minute, second = (int(given[name]) for name in ("day", "hour", "minute", "second"))
    if half := given.get("half"):
        hour = hour % 12 + (12 if half == "P" else 0)
    microsecond = int(given.get("fraction", "")[:6].ljust(6, "0"))
    zone = _zone(given.get("zone", ""))

    def in_year(year: int) -> datetime:
        return datetime(year, month, day, hour, minute, second, microsecond, zone)

    year = given.get("year")
    if not year:
        return _in_latest_year(in_year, written)
    return in_year(int(year) if len(year) == 4 else 2000 + int(year))


def _in_latest_year(in_year: Callable[[int], datetime], written: datetime) -> datetime:
    """Choose the latest year that does not put the time after the file's date.

    Five years are tried, to find a leap year for 29 February.
    """
    limit = (written + LEEWAY).replace(tzinfo=None)
    for year in range(limit.year, limit.year - 5, -1):
        with contextlib.suppress(ValueError):
            if (moment := in_year(year)).replace(tzinfo=None) <= limit:
                return moment
    raise ValueError


def _zone(name: str) -> tzinfo | None:
    if name in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[name]))
    if name.startswith(("+", "-")):
        return datetime.fromisoformat(f"2000-01-01T00:00{name}").tzinfo
    with contextlib.suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name) if "/" in name else None
    return None
