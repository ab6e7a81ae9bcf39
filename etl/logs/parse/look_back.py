"""Looks back from a line, for the time and the event that it falls under."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from etl.logs.formats import envelopes
from etl.logs.formats.envelopes import Entry
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import ERROR_LEVELS
from etl.logs.formats.times import LEEWAY
from etl.logs.parse.events import Draft
from etl.logs.parse.line_parser import Parser

# An event ends when this many lines of other writers have gone by, or its envelopes' time has.
MOST_LINES_BETWEEN = 50
_MOST_TIME_BETWEEN = timedelta(seconds=2)


class FileDates(NamedTuple):
    modified: datetime
    fetched: datetime


@dataclass(slots=True)
class Line:
    entry: Entry
    offset: int
    number: int
    has_bad_bytes: bool = False


class Context:
    def __init__(self, parser: Parser, encoding: str, reach: int) -> None:
        """It looks no further back than `reach` bytes."""
        self._parser, self._encoding, self._reach = parser, encoding, reach
        # The offset of the line in hand.
        self.at = 0
        # The last dated line before the offset `_searched`, with its own offset.
        self._dated: tuple[int, Header] | None = None
        self._searched = 0

    def see(self, data: bytes, base: int, dates: FileDates) -> None:
        """Give it the bytes, from the offset `base`, that the next lines are in."""
        self.data, self.base, self.dates = data, base, dates
        # Any later time is a wrong one.
        self.latest_time = (max(dates) + LEEWAY).replace(tzinfo=None)

    def is_near(self, draft: Draft, line: Line) -> bool:
        if line.offset - draft.offset >= self._reach:
            return False
        times = (draft.envelope_time, line.entry.time)
        if not all(times) or times[0][:19] == times[1][:19]:
            return True
        then, now = (self._parser.time(time, self.dates.modified) for time in times)
        return not (then and now) or abs(now - then) <= _MOST_TIME_BETWEEN

    def parse(self, raw: bytes) -> tuple[Entry, list[Header]]:
        text = envelopes.cleaned(raw.decode(self._encoding, "replace").removesuffix("\n"))
        entry = self._parser.unwrap(text)
        return entry, self._parser.headers_in(entry._replace(text=entry.text.partition("\n")[0]))

    def _lines_before(self, earliest: int) -> Iterator[tuple[int, Entry, list[Header]]]:
        """Those before the line in hand that begin at or after an offset, the last first."""
        end = self.at - self.base
        limit = max(earliest, self.at - self._reach + 1) - self.base
        while end > 0 and (start := self.data.rfind(b"\n", 0, end - 1) + 1) >= limit:
            if not start and self.base:
                return
            yield self.base + start, *self.parse(self.data[start:end])
            end = start

    def dated_before(self, line: Line) -> Header | None:
        for offset, entry, found in self._lines_before(self._searched):
            if time := (found and found[0].time) or entry.time:
                self._dated = (
                    offset,
                    (found[0] if found else Header("", None, ""))._replace(time=time),
                )
                break
        self._searched = self.at
        return (
            self._dated[1] if self._dated and line.offset - self._dated[0] < self._reach else None
        )

    def is_enough(self, offset: int) -> bool:
        """Whether the lines before an offset hold a dated event, or span a pause in time."""
        self.at, last = offset, None
        for at, entry, found in self._lines_before(0):
            if not (entry.writer or entry.time) and found and found[0].time and found[0].level:
                return True
            if entry.time:
                last = last or Line(entry, at, 0)
                if not self.is_near(Draft(at, 0, None, envelope_time=entry.time), last):
                    return True
        return False

    def event_above(self, line: Line) -> Draft:
        """The event that a line would belong to. It is no error, or it would have a draft."""
        writer, between = line.entry.writer, 0
        for offset, entry, found in self._lines_before(0):
            between = 0 if entry.writer == writer or not writer else between + 1
            draft = Draft(offset, 0, found[0] if found else None, envelope_time=entry.time)
            if between >= MOST_LINES_BETWEEN or not self.is_near(draft, line):
                break
            if found and not between:
                is_owner = found[0].level and found[0].level not in ERROR_LEVELS
                if is_owner and not found[0].is_whole:
                    return draft
                break
        return Draft(line.offset, line.number, None)
