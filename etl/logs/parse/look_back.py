"""Searches the lines before the current one, for a date or for the event that it belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from etl.logs.formats import envelopes
from etl.logs.formats.envelopes import Entry
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import ERROR_LEVELS
from etl.logs.formats.times import LEEWAY
from etl.logs.parse.events import OpenEvent
from etl.logs.parse.line_parser import LineParser

# An event ends after this many lines from other writers, or this long by the envelopes' times.
MAX_LINES_BETWEEN = 50
_MAX_TIME_BETWEEN = timedelta(seconds=2)


class FileDates(NamedTuple):
    modified: datetime
    fetched: datetime


@dataclass(slots=True)
class Line:
    entry: Entry
    offset: int
    number: int
    has_bad_bytes: bool = False


class LookBack:
    """Reads earlier lines on demand, since the prefilter has skipped most of them."""

    def __init__(self, parser: LineParser, encoding: str, max_bytes: int) -> None:
        """No search goes further back than `max_bytes`."""
        self._parser, self._encoding, self._max_bytes = parser, encoding, max_bytes
        # The offset of the current line.
        self.at = 0
        # The last dated line before the offset `_searched`, with its own offset.
        self._dated: tuple[int, Header] | None = None
        self._searched = 0

    def set_block(self, data: bytes, base: int, dates: FileDates) -> None:
        """Set the bytes that hold the next lines. `base` is their offset in the stream."""
        self.data, self.base, self.dates = data, base, dates
        # Any later time is a wrong one.
        self.latest_time = (max(dates) + LEEWAY).replace(tzinfo=None)

    def is_near(self, event: OpenEvent, line: Line) -> bool:
        """Whether a line is close enough to an event, in bytes and in time, to belong to it."""
        if line.offset - event.offset >= self._max_bytes:
            return False
        times = (event.envelope_time, line.entry.time)
        if not all(times) or times[0][:19] == times[1][:19]:
            return True
        then, now = (self._parser.time(time, self.dates.modified) for time in times)
        return not (then and now) or abs(now - then) <= _MAX_TIME_BETWEEN

    def parse(self, raw: bytes) -> tuple[Entry, list[Header]]:
        text = envelopes.clean(raw.decode(self._encoding, "replace").removesuffix("\n"))
        entry = self._parser.unwrap(text)
        return entry, self._parser.headers_in(entry._replace(text=entry.text.partition("\n")[0]))

    def _lines_before(self, earliest: int) -> Iterator[tuple[int, Entry, list[Header]]]:
        """Yield the lines before the current one, last first, back to the offset `earliest`."""
        end = self.at - self.base
        limit = max(earliest, self.at - self._max_bytes + 1) - self.base
        while end > 0 and (start := self.data.rfind(b"\n", 0, end - 1) + 1) >= limit:
            if not start and self.base:
                return
            yield self.base + start, *self.parse(self.data[start:end])
            end = start

    def dated_before(self, line: Line) -> Header | None:
        """Return the header of the last dated line before this one."""
        for offset, entry, found in self._lines_before(self._searched):
            header = found[0] if found else Header("", None, "")
            if time := header.time or entry.time:
                self._dated = offset, header._replace(time=time)
                break
        self._searched = self.at
        if self._dated and line.offset - self._dated[0] < self._max_bytes:
            return self._dated[1]
        return None

    def has_enough_history(self, offset: int) -> bool:
        """Whether the lines before an offset hold a dated event, or span a pause in time."""
        self.at, last = offset, None
        for at, entry, found in self._lines_before(0):
            if not (entry.writer or entry.time) and found and found[0].time and found[0].level:
                return True
            if entry.time:
                last = last or Line(entry, at, 0)
                if not self.is_near(OpenEvent(at, 0, None, envelope_time=entry.time), last):
                    return True
        return False

    def event_above(self, line: Line) -> OpenEvent:
        """Return the non-error event that a line belongs to, or an event with no header if none."""
        writer, between = line.entry.writer, 0
        for offset, entry, found in self._lines_before(0):
            between = 0 if entry.writer == writer or not writer else between + 1
            event = OpenEvent(offset, 0, found[0] if found else None, envelope_time=entry.time)
            if between >= MAX_LINES_BETWEEN or not self.is_near(event, line):
                break
            if found and not between:
                is_owner = found[0].level and found[0].level not in ERROR_LEVELS
                if is_owner and not found[0].is_whole:
                    return event
                break
        return OpenEvent(line.offset, line.number, None)
