"""Makes sure that a log's layout is known, so that an unread log never passes for a clean one."""

import re

import etl
from etl.logs import events, grouping, streams
from etl.logs.layouts import ERROR_LEVELS, LEVELS, read_record
from etl.logs.rotation import Follower
from etl.logs.settings import LogSettings
from etl.logs.streams import Stream

_SAMPLE, _LARGE_SAMPLE = 1 << 16, 1 << 24
_HEADERS_TRIED = 1000
_ONLY_CR = "\r"
_LOOKS_LIKE_AN_ERROR = re.compile(
    rf"^(?=\S.{{0,60}}\d\d:\d\d:\d\d).{{0,120}}\b(?:{'|'.join(ERROR_LEVELS)})\b.*", re.MULTILINE
)
# Python's and logback's defaults.
_UNDATED = re.compile(rf"(?:{'|'.join(LEVELS)}):|\[?\d\d:\d\d:\d\d")
_REST_OF_TRACE = re.compile(r'^(?:\t?at [\w$.]++\(| {0,2}File ")', re.MULTILINE)


def unknown_layouts(follower: Follower, batches: etl.Batches, settings: LogSettings) -> list[str]:
    """A message for each file that holds text from which no event can be read."""
    parser, parsing = events.Parser(settings), etl.digest(settings.parsing())
    faults = []
    for name, seen in follower.seen.items():
        if stream := follower.streams.get(seen.stream):
            version = f"{parsing[:8]} {stream.length}"
            if follower.recognised.get(stream.number) == version:
                continue
            text = _unread_text(parser, batches, stream)
            if not text:
                follower.recognised[stream.number] = version
            elif not (seen.is_fresh and _is_begun(text)) and not (
                # A rotation may fall in the middle of a trace.
                follower.recognised and _REST_OF_TRACE.search(text)
            ):
                faults.append(_explained(name, text))
    return faults


def _unread_text(parser: events.Parser, batches: etl.Batches, stream: Stream) -> str:
    """Both ends are sampled, since a restart can bring another layout."""
    end = stream.length
    spans = dict.fromkeys([(0, min(end, _SAMPLE)), (max(end - _SAMPLE, 0), end)])
    samples = [streams.stored(batches, stream, *span) for span in spans]
    if b"\n" not in samples[0] and _has_event(parser, _after_first_cr(samples[0])):
        return _ONLY_CR
    # The first record of a JSON array shares its line with the bracket, and would be lost.
    if samples[0].startswith(b'[{"'):
        return events.decode(samples[0])
    # Lines before a file's first event belong to none, and have no time to go by.
    bounds, starts, _ = parser.find(samples[0])
    if len(starts):
        preamble = samples[0][: bounds[starts[0]]]
        if unplaced := next(parser.errors(b"\n" + preamble, -1, 0), None):
            return events.decode(preamble[unplaced.offset :])
    eventless = [events.decode(sample) for sample in samples if not _has_event(parser, sample)]
    for text in eventless:
        # The first line of a sample may have lost its start.
        if missed := _LOOKS_LIKE_AN_ERROR.search(text, text.find("\n") + 1):
            return missed[0] + "\n"
    # A long banner, a huge line or a long trace may fill a sample.
    if len(eventless) < len(samples) or _has_event(
        parser, streams.stored(batches, stream, end - _LARGE_SAMPLE, end)
    ):
        return ""
    return eventless[0].lstrip()


def _after_first_cr(sample: bytes) -> bytes:
    return sample.partition(b"\r")[2].replace(b"\r", b"\n")


def _has_event(parser: events.Parser, sample: bytes) -> bool:
    bounds, starts, _ = parser.find(sample)
    for line in starts[:_HEADERS_TRIED]:
        header = parser.header(events.decode(sample[bounds[line] : bounds[line + 1]]))
        if header and parser.time(header):
            return True
    return False


def _is_begun(text: str) -> bool:
    """Whether this could be a first event's first line, caught half written."""
    return "\n" not in text and bool(re.fullmatch(r"[\d\[{](?:.{0,400}[^}])?", text))


def _explained(name: str, text: str) -> str:
    if text == _ONLY_CR:
        return (
            f"The lines of {name} end in CR alone. Convert them to LF, or add it to logs.exclude."
        )
    line = grouping.without_sessions(text.partition("\n")[0][:200])
    record = read_record(text.partition("\n")[0])
    if _UNDATED.match(line) or (record and not record.time):
        return (
            f"The lines of {name} have no date, so its errors have no day:\n    {line}\n  Add one "
            "to the logger's format (%(asctime)s in Python, %d in logback and log4j), "
            "or add the file to logs.exclude."
        )
    return (
        f"The layout of {name} is unknown: a date, a time and a level cannot be read from "
        f"its lines, such as:\n    {line}\n  Describe it in logs.patterns and logs.time_formats "
        "(docs/logs.md shows how), or add it to logs.exclude."
    )
