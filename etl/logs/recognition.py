"""Makes sure that a log's layout is known, so that an unread log never passes for a clean one."""

import codecs
import re

import etl
from etl.core.receipt import digest
from etl.logs import events, grouping, streams
from etl.logs.rotation import Follower
from etl.logs.settings import LogSettings
from etl.logs.streams import Stream

_FIRST_SAMPLE = 1 << 16
_LAST_SAMPLE = 1 << 24
_HEADERS_TRIED = 1000


def unknown_layouts(follower: Follower, batches: etl.Batches, settings: LogSettings) -> list[str]:
    """A message for each file that holds text, and no event that can be read."""
    parser, known_under = events.Parser(settings), digest(settings.parsing())
    faults = []
    for name, seen in follower.seen.items():
        if not seen.stream or follower.recognised.get(seen.stream) == known_under:
            continue
        stream = follower.streams[seen.stream]
        sample = streams.stored(batches, stream, 0, _FIRST_SAMPLE)
        if _has_event(parser, sample) or _ends_in_events(parser, batches, stream):
            follower.recognised[seen.stream] = known_under
        elif (text := events.decode(sample).lstrip()) and not (seen.is_fresh and _is_begun(text)):
            faults.append(_explained(name, sample, text))
    return faults


def _has_event(parser: events.Parser, sample: bytes) -> bool:
    bounds, lines = events.split_lines(sample)
    for line in parser.starts(lines)[:_HEADERS_TRIED]:
        header = parser.header(events.decode(sample[bounds[line] : bounds[line + 1]]))
        if header and parser.time(header):
            return True
    return False


def _ends_in_events(parser: events.Parser, batches: etl.Batches, stream: Stream) -> bool:
    """A file may begin with a long banner, a huge line or the rest of a trace."""
    return stream.length > _FIRST_SAMPLE and _has_event(
        parser, streams.stored(batches, stream, stream.length - _LAST_SAMPLE, stream.length)
    )


def _is_begun(text: str) -> bool:
    """Whether this could be a first event's first line, caught half written."""
    return "\n" not in text and bool(re.fullmatch(r"[\d\[{](?:.{0,400}[^}])?", text))


def _explained(name: str, sample: bytes, text: str) -> str:
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{name} is in UTF-16. Have it written in UTF-8, or add it to logs.exclude."
    line = grouping.without_sessions(text.partition("\n")[0][:200])
    return (
        f"The layout of {name} is unknown: no line has a date, a time and a level that can be "
        f"read. It begins:\n    {line}\n  Describe it in logs.patterns and logs.time_formats "
        "(docs/logs.md shows how), or add it to logs.exclude."
    )
