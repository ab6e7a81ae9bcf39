"""Checks that each file's layout is known, so that an unreadable log never looks free of errors."""

import itertools
import re
from collections.abc import Iterator
from datetime import UTC, datetime

import etl
from etl.logs.collect import raw_layer
from etl.logs.collect.raw_layer import Stream
from etl.logs.collect.rotation import Collector
from etl.logs.formats import envelopes, stack_traces
from etl.logs.formats.levels import ERROR_LEVELS, LEVELS
from etl.logs.parse import fingerprints
from etl.logs.parse.line_parser import LineParser
from etl.logs.settings import LogSettings

_SAMPLE, _LARGE_SAMPLE = 1 << 16, 1 << 24
_LINES_TRIED = 10_000
_ONLY_CR = "\r"
# Python's and logback's defaults.
_UNDATED = re.compile(rf"(?:{'|'.join(LEVELS)}):|\[?\d\d:\d\d:\d\d")
_REST_OF_TRACE = re.compile(r'^(?:\t?at [\w$.]++\(| {0,2}File ")', re.MULTILINE)
_UNINDENTED = re.compile(r"^ {0,3}\S.*", re.MULTILINE)


def unknown_layouts(collector: Collector, batches: etl.Batches, settings: LogSettings) -> list[str]:
    """Return a message for each file that has text but no readable event."""
    parser, settings_digest = LineParser(settings), etl.digest(settings.parsing())
    faults = []
    for name, file in collector.seen.items():
        stream = collector.streams.get(file.stream)
        if not stream:
            continue
        version = f"{settings_digest[:8]} {stream.length}"
        if collector.recognised.get(stream.number) == version:
            continue
        text = _unreadable_text(parser, batches, stream)
        if not text:
            collector.recognised[stream.number] = version
            continue
        is_half_written = file.is_recent and _may_be_half_written(text)
        # A rotation may fall in the middle of a trace.
        is_rest_of_trace = collector.recognised and _REST_OF_TRACE.search(text)
        if not (is_half_written or is_rest_of_trace):
            faults.append(_message(parser, name, text))
    return faults


def _unreadable_text(parser: LineParser, batches: etl.Batches, stream: Stream) -> str:
    """Return the start of a file that cannot be read, or "". The load counts single bad lines."""

    def sample(start: int, end: int) -> str:
        return raw_layer.read(batches, stream, start, end).decode(
            stream.encoding or parser.encoding, "replace"
        )

    opening = sample(0, _SAMPLE)
    if "\n" not in opening and _has_event(parser, opening.partition("\r")[2].replace("\r", "\n")):
        return _ONLY_CR
    opening = envelopes.clean(opening)
    # The first record of a JSON array shares its line with the bracket, and would be lost.
    if opening.startswith('[{"'):
        return opening
    for line in _lines(opening):
        entry = parser.unwrap(line)
        found = parser.headers(entry.text)
        if entry.time or (found and found[0].time):
            break
        if found and found[0].level in ERROR_LEVELS:
            return f"{line}\n"
    # A long banner, a huge line or a long trace may fill a sample.
    ends = (sample(stream.length - size, stream.length) for size in (_SAMPLE, _LARGE_SAMPLE))
    if any(_has_event(parser, text) for text in itertools.chain([opening], ends)):
        return ""
    # A program that dies as it starts writes nothing else.
    first = opening.lstrip().partition("\n")[0]
    return (
        ""
        if stack_traces.begins_traceback(first) or stack_traces.begins_crash(first)
        else opening.lstrip()
    )


def _lines(text: str) -> Iterator[str]:
    found = itertools.islice(_UNINDENTED.finditer(text), _LINES_TRIED)
    return (envelopes.clean(line[0]) for line in found)


def _has_event(parser: LineParser, text: str) -> bool:
    """Whether the text has a line with a level, and a time in that line or in the one before."""
    now, time = datetime.now(UTC), ""
    for entry in map(parser.unwrap, _lines(text)):
        found = parser.headers(entry.text)
        time = (found[0].time or entry.time or time) if found else entry.time
        if (entry.time or (found and found[0].level)) and parser.time(time, now):
            return True
    return False


def _may_be_half_written(text: str) -> bool:
    """Whether this could be the first half of the file's first line."""
    return "\n" not in text and bool(re.fullmatch(r"[\d\[{](?:.{0,400}[^}])?", text))


def _message(parser: LineParser, name: str, text: str) -> str:
    if text == _ONLY_CR:
        return (
            f"The lines of {name} end in CR alone. Convert them to LF, or add it to logs.exclude."
        )
    first = text.partition("\n")[0]
    line = fingerprints.without_sessions(first[:200])
    found = parser.headers(parser.unwrap(first).text)
    if _UNDATED.match(line) or (found and not found[0].time):
        return (
            f"The lines of {name} have no date, so its errors have no day:\n    {line}\n  Add one "
            "to the logger's format (%(asctime)s in Python, %d in logback and log4j), "
            "or add the file to logs.exclude."
        )
    return (
        f"The layout of {name} is unknown: a date, a time and a level cannot be read from "
        f"its lines, such as:\n    {line}\n  Describe it in logs.patterns, logs.levels and "
        "logs.time_formats (docs/logs.md shows how), or add it to logs.exclude. "
        f"It was read as {parser.encoding}: for another encoding, set logs.encoding."
    )
