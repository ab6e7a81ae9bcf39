"""Reads the first line of an event in a text log: its time, level, logger and message."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etl.logs.formats import text_layouts
from etl.logs.formats.levels import LEVELS, level_of
from etl.logs.formats.text_layouts import Layout
from etl.logs.formats.times import CLOCK, STAMP

# The time and the level lie within this many characters.
_HEADER_CHARS = 1000
_MAX_FIELDS = 10
_PREFIXED_CLOCK_CHARS = 80

_LEVEL = "|".join(LEVELS)
_LEVEL_FIRST = rf"\[?(?P<level>{_LEVEL}) *\]?[ :|-]{{1,5}}(?:\[[^\]]*\] )?"
_LEAD = rf"(?:\[\[\]\] |{_LEVEL_FIRST}|time=\x22?| {{1,3}})?\[?"
# Another program's prefix, or a date that is not known, before the time.
_PREFIX = r"(?:[^\s:{][^\t:{]{0,40}?)??"
# A shortcut for the most common start. Such a line has no envelope and no fixed layout.
USUAL_START = re.compile(
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?(?:Z|[+-]\d\d:\d\d)?) ++"
    r"(ERROR|FATAL|WARN|INFO|DEBUG)(?= )",
    re.ASCII,
)
_CLOCK = re.compile(r":\d\d:\d\d")
_FIELD = re.compile(
    r"[\]\x22\s:|,-]*+(?:\[ *+(?P<bracketed>(?:[^\[\]]++|\[[^\[\]]*+\])*+)\]|\([^()]*+\)"
    r"|(?:level=\x22?)?(?P<word>[^\s\[\]|:,\x22]++))"
)
_DELIMITER = re.compile(r"[\]\t|\x22]| ++[-|] |  |$")
_AFTER_A_LEVEL = re.compile(r":| \[| [\w.$]++:(?: |$)")
_LOGGER = re.compile(r"[ \]|-]++(?:\[[^\]]*+\] )?(\w++(?:\.\w++)*+)[ |.-]++$")
_USUAL = ("ERROR", "WARN", "WARNING", "INFO", "DEBUG")


class Header(NamedTuple):
    """The fields of an event's first line, or of a JSON or logfmt record."""

    # The time as it was written. Empty if the line has no date.
    time: str
    # None if the line has a date and no level.
    level: str | None
    message: str
    app: str | None = None
    module: str | None = None
    session_id: str | None = None
    exception: str | None = None
    trace: str | None = None
    # Whether this is a complete JSON object, so that no later line belongs to it.
    is_whole: bool = False
    # Whether the level's field holds a word that is no known level.
    has_unknown_level: bool = False


def read_text(
    line: str, custom_levels: Mapping[str, str], *, is_enveloped: bool = False
) -> Header | None:
    """Return the line's header, or None if the line does not begin an event."""
    if usual := USUAL_START.match(line):
        return _read_after_level(
            line, usual.end(), usual[1], custom_levels.get(usual[2]) or LEVELS[usual[2]]
        )
    # With an empty message, the spaces that a layout ends in may have been dropped.
    line += "  "
    if header := _by_layout(text_layouts.FIXED, line, custom_levels):
        return header
    if timed := _pattern(f"{_LEAD}(?P<time>{STAMP})").match(line):
        return _read_common(line, timed.end(), timed["time"], custom_levels, timed["level"])
    undated = (
        [*text_layouts.UNDATED, *text_layouts.ENVELOPED] if is_enveloped else text_layouts.UNDATED
    )
    if header := _by_layout(undated, line, custom_levels):
        return header
    if not _CLOCK.search(line, 0, _PREFIXED_CLOCK_CHARS):
        return None
    if timed := _pattern(f"{_PREFIX}(?:(?P<time>{STAMP})|{CLOCK})").match(line):
        header = _read_common(line, timed.end(), timed["time"] or "", custom_levels)
        return header if header.level else None
    return None


@functools.cache
def _pattern(pattern: str) -> re.Pattern[str]:
    """Compile on first use, since a run with nothing new parses nothing."""
    return re.compile(pattern, re.ASCII)


def _by_layout(
    candidates: Sequence[Layout], line: str, custom_levels: Mapping[str, str]
) -> Header | None:
    for layout in candidates:
        if not (found := layout.regex.match(line)):
            continue
        fields: dict[str, Any] = found.groupdict()
        word, time = fields.pop("level", ""), fields.pop("time", None) or ""
        if (level := level_of(word, custom_levels, layout.levels)) or not word:
            message = fields.pop("message", line[found.end() :]).strip()
            return Header(time, level, message, **fields)
    return None


def _read_common(
    line: str, start: int, time: str, custom_levels: Mapping[str, str], word: str | None = None
) -> Header:
    """Read a line whose time ends at `start`. `word` is its level, if that came first."""
    module, end = None, start
    if not word:
        if not (span := _level_field(line, start, custom_levels)):
            return Header(time, None, line[start:].lstrip("] ").rstrip())
        word, end = line[span[0] : span[1]], span[1]
        if logger := _LOGGER.match(line, start, span[0]):
            module = logger[1]
    return _read_after_level(line, end, time, level_of(word, custom_levels), module)


def _read_after_level(
    line: str, start: int, time: str, level: str | None, module: str | None = None
) -> Header:
    """Read the logger and the message of a line whose level ends at `start`."""
    for layout in text_layouts.COMMON:
        if origin := layout.regex.match(line, start, _HEADER_CHARS):
            break
    assert origin
    fields = origin.groupdict()
    message = line[origin.end() :].strip()
    return Header(time, level, message, fields.get("app"), fields.get("module", module))


def _level_field(
    line: str, position: int, custom_levels: Mapping[str, str]
) -> tuple[int, int] | None:
    """Return the span of the level among the fields after the time.

    A level in capitals is taken at once. One in lower case must be set off by a delimiter, and
    gives way to a level in the next field. The search ends at the second plain word, which belongs
    to the message.
    """
    likely: tuple[int, int] | None = None
    words = 0
    for _ in range(_MAX_FIELDS):
        if not (field := _FIELD.match(line, position, _HEADER_CHARS)):
            break
        position, kind = field.end(), field.lastgroup
        text = field[kind].rstrip() if kind else ""
        name = text.upper()
        is_level = (
            name in LEVELS or name in custom_levels or (kind == "bracketed" and name == "ALERT")
        )
        span = field.start(kind or 0), field.start(kind or 0) + len(text)
        if is_level and text == name and not likely:
            return span
        channel, _, last = text.rpartition(".")
        if channel and last in LEVELS and line.startswith(":", position) and not likely:
            # Monolog's `channel.LEVEL:`, after a time of another form.
            return position - len(last), position
        is_delimited = kind != "word" or bool(_DELIMITER.match(line, position))
        if likely:
            # A logger may be called `config` or `error`, with the level after it.
            is_unusual = line[likely[0] : likely[1]].upper() not in _USUAL
            return span if is_level and text == name and (is_delimited or is_unusual) else likely
        if is_level and (is_delimited or (not words and _AFTER_A_LEVEL.match(line, position))):
            likely = span
        elif not is_delimited and text.isalpha():
            words += 1
            if words > 1:
                break
    return likely
