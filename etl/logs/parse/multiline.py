"""Puts lines together into events, for each writer of a file apart.

It is given every line that could be an error, and every line while it `is_busy`. If it needs to
know what came before a line, it looks back. So lines that it was not given change nothing.
"""

import copy
import re
from dataclasses import replace
from typing import NamedTuple

from etl.logs.formats import envelopes, stack_traces
from etl.logs.formats.envelopes import Entry
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import ERROR_LEVELS
from etl.logs.parse.events import Draft, Event
from etl.logs.parse.line_parser import Parser
from etl.logs.parse.look_back import MOST_LINES_BETWEEN, Context, Line

_INDENTS = (b"\t", b"    ")
_FRAMES = re.compile(rb"(?:\t[^\n]*+\n)++")
_CRASH = Header("", "ERROR", "")
_SAMPLE_CHARS = 300


class Unread(NamedTuple):
    """A line that was not understood, in whole or in part."""

    offset: int
    line: int
    # A key of `unread.REASONS`.
    reason: str
    text: str


class Assembler:
    def __init__(self, parser: Parser, encoding: str, reach: int) -> None:
        """No event is longer than `reach` bytes, and no look back goes further."""
        self._parser, self._encoding, self._reach = parser, encoding, reach
        self.events: list[Event] = []
        self.unread: list[Unread] = []
        self._drafts: dict[str, Draft] = {}
        self._partial: dict[str, Line] = {}
        # The error that took the line before.
        self._last: Draft | None = None
        self.context = Context(parser, encoding, reach)

    @property
    def is_busy(self) -> bool:
        return bool(self._drafts or self._partial)

    def take(self, raw: bytes, offset: int, number: int) -> None:
        try:
            text, has_bad_bytes = raw.decode(self._encoding), False
        except UnicodeDecodeError:
            text, has_bad_bytes = raw.decode(self._encoding, "replace"), True
        text = envelopes.cleaned(text.removesuffix("\n"))
        last = self._last
        is_frame = raw.startswith(_INDENTS) or not text.strip()
        if last and is_frame and offset - last.offset < self._reach:
            # Most lines that get here are the frames of a trace.
            last.rest.append(text)
            last.last_line = number
            return
        self.context.at = offset
        if self._drafts or self._partial:
            self._expire(number)
        line = Line(self._parser.unwrap(text), offset, number, has_bad_bytes)
        if begun := self._partial.pop(line.entry.writer, None):
            whole = (begun.entry.text + line.entry.text)[: self._reach]
            entry = begun.entry._replace(text=whole, is_partial=line.entry.is_partial)
            line = Line(entry, begun.offset, begun.number, has_bad_bytes or begun.has_bad_bytes)
        if line.entry.is_partial and offset - line.offset < self._reach:
            self._partial[line.entry.writer] = line
        else:
            self._read(line)

    def take_frames(self, offset: int, end: int, number: int) -> int:
        """Take at once the indented lines at an offset, if an error is open. Says how many."""
        last, base = self._last, self.context.base
        limit = min(end, last.offset + self._reach) if last else offset
        if not (last and (found := _FRAMES.match(self.context.data, offset - base, limit - base))):
            return 0
        last.rest.append(envelopes.cleaned(found[0][:-1].decode(self._encoding, "replace")))
        count = found[0].count(b"\n")
        last.last_line = number + count - 1
        return count

    def take_dull(self, raw: bytes, number: int) -> None:
        """A dated line with no envelope, which begins an event of no interest."""
        if (draft := self._drafts.get("")) and not draft.time and draft.is_crash:
            draft.time = self.context.parse(raw)[1][0].time
        self._close("")
        if self._drafts or self._partial:
            self._expire(number)
        self._last = None

    def ended(self, raw: bytes, offset: int, number: int) -> "Assembler":
        """A copy, as it would be if the file ended with this unfinished line."""
        twin = copy.copy(self)
        twin.events, twin.unread, twin.context = [], [], copy.copy(self.context)
        twin._drafts, twin._last = copy.deepcopy((self._drafts, self._last))
        twin._partial = dict(self._partial)
        if raw:
            twin.take(raw, offset, number)
        for line in twin._partial.values():
            twin._read(line)
        for writer in list(twin._drafts):
            twin._close(writer)
        return twin

    # One line

    def _read(self, line: Line) -> None:
        """An envelope may hold several lines."""
        if "\n" not in line.entry.text and not line.entry.text.endswith(" "):
            self._read_one(line)
            return
        for place, text in enumerate(line.entry.text.split("\n")):
            entry = line.entry._replace(
                text=text.rstrip(), level=None if place else line.entry.level
            )
            part = Line(entry, line.offset + place, line.number, line.has_bad_bytes)
            self._read_one(part, is_in_message=place > 0)

    def _read_one(self, line: Line, *, is_in_message: bool = False) -> None:
        """A writer that was killed may have left a line unfinished, with the next written on."""
        text, found = line.entry.text, self._parser.headers_in(line.entry)
        header = found[0] if found else None
        glued = 0 if stack_traces.goes_on(text) else self._parser.error_within(text, header)
        if glued and (text[0] == "{" or text[glued - 1] not in " \t\"'=:([<>"):
            for start, part in [(0, text[:glued]), (glued, text[glued:])]:
                entry = line.entry._replace(text=part)
                self._place(
                    Line(entry, line.offset + start, line.number), self._parser.headers_in(entry)
                )
            return
        if glued and header and header.level and header.level not in ERROR_LEVELS:
            # The message may quote an error, or have been cut off by one.
            self._note(line.offset, line.number, "layout", text)
        self._place(line, found, is_in_message=is_in_message)

    def _place(self, line: Line, found: list[Header], *, is_in_message: bool = False) -> None:
        entry = line.entry
        if not (entry.writer or entry.time or found) and self._last:
            # journalctl puts no prefix before a message's further lines.
            entry = entry._replace(
                writer=next(w for w, d in self._drafts.items() if d is self._last)
            )
            line = Line(entry, line.offset, line.number, line.has_bad_bytes)
        draft = self._drafts.get(entry.writer)
        if draft and (draft.header or entry.time) and not self.context.is_near(draft, line):
            self._close(entry.writer)
            draft = None
        self._last = None
        for place, header in enumerate(found):
            self._begin(replace(line, offset=line.offset + place) if place else line, header)
        if found:
            return
        if draft and draft.is_wanted and (is_in_message or self._continues(draft, entry)):
            self._extend(draft, line)
        else:
            if draft and draft.is_wanted:
                self._close(entry.writer)
            self._judge(line)

    def _begin(self, line: Line, header: Header) -> None:
        entry, draft = line.entry, self._drafts.get(line.entry.writer)
        if draft and draft.is_crash and not draft.time:
            draft.time = header.time
        if draft:
            self._close(entry.writer)
        if entry.writer and (bare := self._drafts.get("")) and not bare.is_wanted:
            self._close("")
        if not header.level and entry.level in ERROR_LEVELS:
            header = header._replace(level=entry.level)
        if draft and draft.is_wanted and _echoes(header, draft.header):
            # A logger with two handlers writes each event twice, with its trace.
            self._keep(line, Draft(line.offset, line.number, header))
        elif header.level in self._parser.wanted:
            self._open(line, header)
        elif header.level or _is_first_of_two(header):
            return
        elif header.has_unknown_level or stack_traces.mentions_error(entry.text):
            self._note(line.offset, line.number, "layout", entry.text)

    def _continues(self, draft: Draft, entry: Entry) -> bool:
        """Whether a line that begins no event belongs to the error before it."""
        text = entry.text
        if stack_traces.begins_traceback(text):
            before = next((line for line in reversed(draft.rest) if line.strip()), "")
            return not draft.has_trace or stack_traces.links_tracebacks(before)
        if stack_traces.begins_crash(text):
            return bool(draft.header and not draft.header.message and not draft.is_crash) or (
                stack_traces.is_trace(f"\n{text}") and bool(draft.rest or draft.is_crash)
            )
        if not entry.time or draft.has_trace or draft.is_crash:
            return True
        # In syslog most lines are events of their own, with no layout.
        is_bare = bool(draft.header and not draft.header.time and draft.header.message)
        return not is_bare or stack_traces.goes_on(text) or stack_traces.names_exception(text)

    def _extend(self, draft: Draft, line: Line) -> None:
        text = line.entry.text
        if stack_traces.begins_traceback(text):
            draft.has_trace = True
        elif not stack_traces.goes_on(text) and not draft.first.startswith("{"):
            is_unlikely = draft.may_be_logged or stack_traces.looks_like_an_event(text)
            if (
                is_unlikely
                and stack_traces.has_error_level(text)
                and not stack_traces.names_exception(text)
            ):
                self._note(line.offset, line.number, "layout", text)
        draft.rest.append(text)
        draft.last_line, self._last = line.number, draft
        draft.has_bad_bytes |= line.has_bad_bytes

    def _judge(self, line: Line) -> None:
        """A line that neither begins an event nor belongs to an error."""
        entry, text = line.entry, line.entry.text
        is_traceback = stack_traces.begins_traceback(text)
        if stack_traces.begins_crash(text) or stack_traces.is_rails_exception(text):
            self._open(line, _CRASH)
        elif entry.level in self._parser.wanted and not is_traceback and text.strip():
            self._open(line, Header("", entry.level, text.strip()))
        elif (
            is_traceback or stack_traces.mentions_error(text) or stack_traces.has_error_level(text)
        ):
            above = self._drafts.get(entry.writer) or self._keep(
                line, self.context.event_above(line)
            )
            above.last_line = line.number
            header = above.header
            is_logged = bool(header and stack_traces.may_have_trace(header.level, header.message))
            if not is_traceback:
                if _is_unexplained(text, above, may_have_trace=is_logged):
                    self._note(line.offset, line.number, "layout", text)
            elif header and header.level in ERROR_LEVELS and not above.has_trace:
                self._open(line, _CRASH, is_echo=True)
            else:
                self._open(line, _CRASH, may_be_logged=is_logged and not above.has_trace)
        elif draft := self._drafts.get(entry.writer):
            draft.last_line = line.number

    # Drafts

    def _open(
        self, line: Line, header: Header, *, may_be_logged: bool = False, is_echo: bool = False
    ) -> None:
        entry, is_crash = line.entry, header is _CRASH
        time = header.time or entry.time
        if not header.time and (before := self.context.dated_before(line)):
            time = time or before.time
            if _is_first_of_two(before) and not header.module:
                header = header._replace(module=before.module)
        if not (time or is_crash):
            self._note(line.offset, line.number, "undated", entry.text)
            return
        if entry.app and not header.app:
            header = header._replace(app=entry.app)
        draft = Draft(line.offset, line.number, header, True, time, first=entry.text)
        draft.is_crash, draft.may_be_logged, draft.is_echo = is_crash, may_be_logged, is_echo
        draft.has_trace = is_crash and stack_traces.begins_traceback(entry.text)
        draft.has_bad_bytes = line.has_bad_bytes
        self._last = self._keep(line, draft)
        if header.is_whole:
            self._close(entry.writer)

    def _keep(self, line: Line, draft: Draft) -> Draft:
        draft.last_line = line.number
        draft.envelope_time = draft.envelope_time or line.entry.time
        self._drafts[line.entry.writer] = draft
        return draft

    def _expire(self, number: int) -> None:
        limit = number - MOST_LINES_BETWEEN
        for writer, draft in [*self._drafts.items()]:
            if draft.last_line < limit:
                self._close(writer)
        for writer, line in [*self._partial.items()]:
            if line.number < limit:
                self._read(self._partial.pop(writer))

    def _close(self, writer: str) -> None:
        draft = self._drafts.pop(writer, None)
        if draft is self._last:
            self._last = None
        if not (draft and draft.is_wanted and (header := draft.header)) or draft.is_echo:
            return
        if draft.rest and draft.first.startswith("{"):
            whole = self._parser.headers("\n".join([draft.first, *draft.rest]))
            header = whole[0] if whole else header
        modified = self.context.dates.modified
        # A crash may be all that a file holds.
        time = self._parser.time(draft.time or modified.isoformat(), modified)
        if time and time > self.context.latest_time:
            time = None
        if event := draft.event(header, time):
            self.events.append(event)
            if not time:
                self._note(draft.offset, draft.line, "time", draft.first)
            if draft.has_bad_bytes:
                self._note(draft.offset, draft.line, "encoding", draft.first)

    def _note(self, offset: int, number: int, reason: str, text: str) -> None:
        if not any(harmless in text for harmless in self._parser.harmless):
            self.unread.append(Unread(offset, number, reason, text[:_SAMPLE_CHARS]))


def _is_first_of_two(header: Header) -> bool:
    """java.util.logging gives the time and the class, and the level on the next line."""
    return bool(header.module) and not (header.level or header.message)


def _echoes(header: Header, dated: Header | None) -> bool:
    return bool(
        dated
        and dated.time
        and not header.time
        and header.level == dated.level
        and dated.message.endswith(header.message)
    )


def _is_unexplained(text: str, above: Draft, *, may_have_trace: bool) -> bool:
    """Whether a line that mentions an error is no plain part of the lesser event above it."""
    if stack_traces.names_exception(text):
        is_first, above.has_trace = not above.has_trace, True
        return not may_have_trace and (is_first or not above.header)
    if stack_traces.goes_on(text):
        # JSON that is laid out over several lines.
        return not above.header and stack_traces.has_level_field(text)
    if above.has_trace and above.header and not stack_traces.looks_like_an_event(text):
        return False
    return not above.header or stack_traces.has_error_level(text)
