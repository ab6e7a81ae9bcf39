"""Joins lines into events, such as an error and its stack trace.

Several writers may share a file, so each writer has its own open event. The assembler is given
every line that could be an error, and every line while it `has_open_lines`. When it needs an
earlier line, it looks back. So the lines that the prefilter skips never change the result.
"""

import copy
import re
from dataclasses import replace
from typing import NamedTuple

from etl.logs.formats import envelopes, stack_traces
from etl.logs.formats.envelopes import Entry
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import ERROR_LEVELS
from etl.logs.parse.events import Event, OpenEvent
from etl.logs.parse.line_parser import LineParser
from etl.logs.parse.look_back import MAX_LINES_BETWEEN, Line, LookBack

_INDENTS = (b"\t", b"    ")
_FRAMES = re.compile(rb"(?:\t[^\n]*+\n)++")
_CRASH = Header("", "ERROR", "")
_SAMPLE_CHARS = 300


class UnreadLine(NamedTuple):
    """A line that was not understood, in whole or in part."""

    offset: int
    line: int
    # A key of `unread_lines.REASONS`.
    reason: str
    text: str


class Assembler:
    """Takes lines in order, and collects the finished errors in `events`."""

    def __init__(self, parser: LineParser, encoding: str, max_bytes: int) -> None:
        """No event is longer than `max_bytes`, and no search goes further back."""
        self._parser, self._encoding, self._max_bytes = parser, encoding, max_bytes
        self.events: list[Event] = []
        self.unread: list[UnreadLine] = []
        # By writer: its open event, and the start of a line that the runtime has split.
        self._open_events: dict[str, OpenEvent] = {}
        self._partial: dict[str, Line] = {}
        # The open error that the previous line was added to.
        self._last: OpenEvent | None = None
        self.look_back = LookBack(parser, encoding, max_bytes)

    @property
    def has_open_lines(self) -> bool:
        """Whether an event or a split line is open, so that the next line may belong to it."""
        return bool(self._open_events or self._partial)

    def add_line(self, raw: bytes, offset: int, number: int) -> None:
        try:
            text, has_bad_bytes = raw.decode(self._encoding), False
        except UnicodeDecodeError:
            text, has_bad_bytes = raw.decode(self._encoding, "replace"), True
        text = envelopes.clean(text.removesuffix("\n"))
        last = self._last
        is_frame = raw.startswith(_INDENTS) or not text.strip()
        if last and is_frame and offset - last.offset < self._max_bytes:
            # Most lines that get here are the frames of a trace.
            last.rest.append(text)
            last.last_line = number
            return
        self.look_back.at = offset
        if self._open_events or self._partial:
            self._close_expired(number)
        line = Line(self._parser.unwrap(text), offset, number, has_bad_bytes)
        if first_part := self._partial.pop(line.entry.writer, None):
            whole = (first_part.entry.text + line.entry.text)[: self._max_bytes]
            entry = first_part.entry._replace(text=whole, is_partial=line.entry.is_partial)
            has_bad_bytes |= first_part.has_bad_bytes
            line = Line(entry, first_part.offset, first_part.number, has_bad_bytes)
        if line.entry.is_partial and offset - line.offset < self._max_bytes:
            self._partial[line.entry.writer] = line
        else:
            self._read(line)

    def add_frames(self, offset: int, end: int, number: int) -> int:
        """Add a run of tab-indented lines to the open error in one step. Return their number."""
        last, base = self._last, self.look_back.base
        if not last:
            return 0
        limit = min(end, last.offset + self._max_bytes)
        found = _FRAMES.match(self.look_back.data, offset - base, limit - base)
        if not found:
            return 0
        last.rest.append(envelopes.clean(found[0][:-1].decode(self._encoding, "replace")))
        count = found[0].count(b"\n")
        last.last_line = number + count - 1
        return count

    def add_skippable_line(self, raw: bytes, number: int) -> None:
        """Add a dated line that has no envelope and begins a non-error event."""
        event = self._open_events.get("")
        if event and event.is_crash and not event.time:
            # A crash with no date before it takes this line's, if that can be read.
            _, found = self.look_back.parse(raw)
            event.time = found[0].time if found else ""
        self._close("")
        if self._open_events or self._partial:
            self._close_expired(number)
        self._last = None

    def at_end_of_file(self, raw: bytes, offset: int, number: int) -> "Assembler":
        """Return a copy in which the file has ended after `raw`, its unfinished last line."""
        clone = copy.copy(self)
        clone.events, clone.unread, clone.look_back = [], [], copy.copy(self.look_back)
        clone._open_events, clone._last = copy.deepcopy((self._open_events, self._last))
        clone._partial = dict(self._partial)
        if raw:
            clone.add_line(raw, offset, number)
        for line in clone._partial.values():
            clone._read(line)
        for writer in list(clone._open_events):
            clone._close(writer)
        return clone

    # One line

    def _read(self, line: Line) -> None:
        """Read one entry, whose envelope may hold several lines."""
        if "\n" not in line.entry.text and not line.entry.text.endswith(" "):
            self._read_single_line(line)
            return
        for index, text in enumerate(line.entry.text.split("\n")):
            entry = line.entry._replace(
                text=text.rstrip(), level=None if index else line.entry.level
            )
            part = Line(entry, line.offset + index, line.number, line.has_bad_bytes)
            self._read_single_line(part, is_in_message=index > 0)

    def _read_single_line(self, line: Line, *, is_in_message: bool = False) -> None:
        """Read one line, or two if an error was written onto the end of an unfinished line."""
        text, found = line.entry.text, self._parser.headers_in(line.entry)
        header = found[0] if found else None
        embedded_at = 0
        if not stack_traces.is_continuation(text):
            embedded_at = self._parser.find_embedded_error(text, header)
        # After a space, a quote or a bracket, the error is more likely quoted than written on.
        if embedded_at and (text[0] == "{" or text[embedded_at - 1] not in " \t\"'=:([<>"):
            for start, part in [(0, text[:embedded_at]), (embedded_at, text[embedded_at:])]:
                entry = line.entry._replace(text=part)
                self._dispatch(
                    Line(entry, line.offset + start, line.number), self._parser.headers_in(entry)
                )
            return
        if embedded_at and header and header.level and header.level not in ERROR_LEVELS:
            # The message may quote an error, or have been cut off by one.
            self._report_unread(line.offset, line.number, "layout", text)
        self._dispatch(line, found, is_in_message=is_in_message)

    def _dispatch(self, line: Line, found: list[Header], *, is_in_message: bool = False) -> None:
        """Let the line begin events, continue its writer's open error, or else count as stray."""
        entry = line.entry
        if not (entry.writer or entry.time or found) and self._last:
            # journalctl puts no prefix before a message's further lines.
            entry = entry._replace(
                writer=next(w for w, d in self._open_events.items() if d is self._last)
            )
            line = Line(entry, line.offset, line.number, line.has_bad_bytes)
        event = self._open_events.get(entry.writer)
        if event and (event.header or entry.time) and not self.look_back.is_near(event, line):
            self._close(entry.writer)
            event = None
        self._last = None
        for index, header in enumerate(found):
            self._begin(replace(line, offset=line.offset + index) if index else line, header)
        if found:
            return
        if event and event.is_wanted and (is_in_message or self._continues(event, entry)):
            self._extend(event, line)
        else:
            if event and event.is_wanted:
                self._close(entry.writer)
            self._read_stray_line(line)

    def _begin(self, line: Line, header: Header) -> None:
        """Close the writer's open event, and open another if this header's level is wanted."""
        entry, event = line.entry, self._open_events.get(line.entry.writer)
        if event and event.is_crash and not event.time:
            event.time = header.time
        if event:
            self._close(entry.writer)
        if entry.writer and (bare := self._open_events.get("")) and not bare.is_wanted:
            self._close("")
        if not header.level and entry.level in ERROR_LEVELS:
            header = header._replace(level=entry.level)
        if event and event.is_wanted and _repeats(header, event.header):
            # A logger with two handlers writes each event twice, with its trace.
            self._track(line, OpenEvent(line.offset, line.number, header))
        elif header.level in self._parser.wanted_levels:
            self._open(line, header)
        elif header.level or _is_first_of_two(header):
            return
        elif header.has_unknown_level or stack_traces.mentions_error(entry.text):
            self._report_unread(line.offset, line.number, "layout", entry.text)

    def _continues(self, event: OpenEvent, entry: Entry) -> bool:
        """Whether a line that begins no event belongs to the error before it."""
        text = entry.text
        if stack_traces.begins_traceback(text):
            before = next((line for line in reversed(event.rest) if line.strip()), "")
            return not event.has_trace or stack_traces.links_tracebacks(before)
        if stack_traces.begins_crash(text):
            if event.header and not event.header.message and not event.is_crash:
                return True
            return stack_traces.is_trace(f"\n{text}") and bool(event.rest or event.is_crash)
        if not entry.time or event.has_trace or event.is_crash:
            return True
        # In syslog most lines are events of their own, with no layout.
        is_bare = bool(event.header and not event.header.time and event.header.message)
        return (
            not is_bare or stack_traces.is_continuation(text) or stack_traces.names_exception(text)
        )

    def _extend(self, event: OpenEvent, line: Line) -> None:
        text = line.entry.text
        if stack_traces.begins_traceback(text):
            event.has_trace = True
        elif not stack_traces.is_continuation(text) and not event.first.startswith("{"):
            is_unlikely = event.may_be_logged or stack_traces.looks_like_an_event(text)
            if (
                is_unlikely
                and stack_traces.has_error_level(text)
                and not stack_traces.names_exception(text)
            ):
                self._report_unread(line.offset, line.number, "layout", text)
        event.rest.append(text)
        event.last_line, self._last = line.number, event
        event.has_bad_bytes |= line.has_bad_bytes

    def _read_stray_line(self, line: Line) -> None:
        """Read a line that neither begins an event nor belongs to an error. It may be a crash."""
        entry, text = line.entry, line.entry.text
        is_traceback = stack_traces.begins_traceback(text)
        if stack_traces.begins_crash(text) or stack_traces.is_rails_exception(text):
            self._open(line, _CRASH)
        elif entry.level in self._parser.wanted_levels and not is_traceback and text.strip():
            self._open(line, Header("", entry.level, text.strip()))
        elif (
            is_traceback or stack_traces.mentions_error(text) or stack_traces.has_error_level(text)
        ):
            above = self._open_events.get(entry.writer) or self._track(
                line, self.look_back.event_above(line)
            )
            above.last_line = line.number
            header = above.header
            is_logged = bool(header and stack_traces.may_have_trace(header.level, header.message))
            if not is_traceback:
                if _is_unexplained(text, above, may_have_trace=is_logged):
                    self._report_unread(line.offset, line.number, "layout", text)
            elif header and header.level in ERROR_LEVELS and not above.has_trace:
                self._open(line, _CRASH, is_duplicate=True)
            else:
                self._open(line, _CRASH, may_be_logged=is_logged and not above.has_trace)
        elif event := self._open_events.get(entry.writer):
            event.last_line = line.number

    # Open events

    def _open(
        self, line: Line, header: Header, *, may_be_logged: bool = False, is_duplicate: bool = False
    ) -> None:
        entry, is_crash = line.entry, header is _CRASH
        time = header.time or entry.time
        if not header.time and (before := self.look_back.dated_before(line)):
            time = time or before.time
            if _is_first_of_two(before) and not header.module:
                header = header._replace(module=before.module)
        if not (time or is_crash):
            self._report_unread(line.offset, line.number, "undated", entry.text)
            return
        if entry.app and not header.app:
            header = header._replace(app=entry.app)
        event = OpenEvent(line.offset, line.number, header, True, time, first=entry.text)
        event.is_crash, event.may_be_logged, event.is_duplicate = (
            is_crash,
            may_be_logged,
            is_duplicate,
        )
        event.has_trace = is_crash and stack_traces.begins_traceback(entry.text)
        event.has_bad_bytes = line.has_bad_bytes
        self._last = self._track(line, event)
        if header.is_whole:
            self._close(entry.writer)

    def _track(self, line: Line, event: OpenEvent) -> OpenEvent:
        """Make this the open event of the line's writer."""
        event.last_line = line.number
        event.envelope_time = event.envelope_time or line.entry.time
        self._open_events[line.entry.writer] = event
        return event

    def _close_expired(self, number: int) -> None:
        limit = number - MAX_LINES_BETWEEN
        for writer, event in [*self._open_events.items()]:
            if event.last_line < limit:
                self._close(writer)
        for writer, line in [*self._partial.items()]:
            if line.number < limit:
                self._read(self._partial.pop(writer))

    def _close(self, writer: str) -> None:
        """Finish the writer's open event, and add it to `events` if it is an error."""
        event = self._open_events.pop(writer, None)
        if event is self._last:
            self._last = None
        if not (event and event.is_wanted and event.header) or event.is_duplicate:
            return
        header = event.header
        if event.rest and event.first.startswith("{"):
            whole = self._parser.headers("\n".join([event.first, *event.rest]))
            header = whole[0] if whole else header
        modified = self.look_back.dates.modified
        # A crash may be all that a file holds.
        time = self._parser.time(event.time or modified.isoformat(), modified)
        if time and time > self.look_back.latest_time:
            time = None
        if error := event.finish(header, time):
            self.events.append(error)
            if not time:
                self._report_unread(event.offset, event.line, "time", event.first)
            if event.has_bad_bytes:
                self._report_unread(event.offset, event.line, "encoding", event.first)

    def _report_unread(self, offset: int, number: int, reason: str, text: str) -> None:
        if not any(harmless in text for harmless in self._parser.harmless):
            self.unread.append(UnreadLine(offset, number, reason, text[:_SAMPLE_CHARS]))


def _is_first_of_two(header: Header) -> bool:
    """Whether this is java.util.logging's first line, which has the time but not the level."""
    return bool(header.module) and not (header.level or header.message)


def _repeats(header: Header, dated: Header | None) -> bool:
    """Whether an undated header only repeats the dated one before it."""
    return bool(
        dated
        and dated.time
        and not header.time
        and header.level == dated.level
        and dated.message.endswith(header.message)
    )


def _is_unexplained(text: str, above: OpenEvent, *, may_have_trace: bool) -> bool:
    """Whether a line that mentions an error is not simply part of the non-error event above it."""
    if stack_traces.names_exception(text):
        is_first, above.has_trace = not above.has_trace, True
        return not may_have_trace and (is_first or not above.header)
    if stack_traces.is_continuation(text):
        # JSON that is laid out over several lines.
        return not above.header and stack_traces.has_level_field(text)
    if above.has_trace and above.header and not stack_traces.looks_like_an_event(text):
        return False
    return not above.header or stack_traces.has_error_level(text)
