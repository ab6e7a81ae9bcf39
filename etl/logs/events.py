"""Cuts a stream into events, and keeps the errors.

RE2 finds the lines that begin an event, and those among them that could be errors. Only these
reach Python. The result does not depend on where the stream was cut into blocks.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from etl.logs import grouping, layouts
from etl.logs.layouts import ERROR_LEVELS, FIELD_LEVELS, LEVELS, Header
from etl.logs.settings import LogSettings

# The rest of a longer event is only in the raw layer.
MAX_EVENT_BYTES = 1 << 20
MAX_ERROR_CHARS = 4000
_MAX_FIELD_CHARS = 250

_COLOUR = r"\x1b\[[0-9;]{0,20}m"
_UNWANTED = re.compile(rf"{_COLOUR}|[\0\r\ufeff]")
# Arrow reads bytes as Latin-1, which makes this a byte order mark.
_NOISE = rf"(?:\xef\xbb\xbf|\x00|{_COLOUR})*"
_STRAY = f"{_NOISE}(?:{layouts.STRAY_START})"
_BEFORE_STRAY = re.compile(rf"\n(?={_STRAY})".encode())


class Event(NamedTuple):
    offset: int
    line: int
    occurred_at: datetime | None
    level: str
    app: str | None
    module: str | None
    session_id: str | None
    error: str
    exception: str | None
    trace: str | None
    fingerprint: str


class Parser:
    def __init__(self, settings: LogSettings) -> None:
        self._settings = settings
        self._zone = ZoneInfo(settings.timezone)
        self._levels = {*ERROR_LEVELS, *settings.exception_levels}
        self._start = f"^{_NOISE}(?:{layouts.START})"
        words = [word for word, level in LEVELS.items() if level in self._levels]
        values = [value for value, level in FIELD_LEVELS.items() if level in self._levels]
        self._wanted = f"(?i){'|'.join(words)}|{layouts.LEVEL_FIELD}(?:{'|'.join(values)})"
        # Most lines show at once that they begin an event of no interest, and are read no further.
        others = "|".join(sorted(LEVELS.keys() - words))
        self._dull = rf"^{layouts.DULL_START}(?:{others})[ \]:]"

    def find(self, data: bytes) -> tuple[Any, Any, Any]:
        """Each line's offset, the lines that begin events, and which of those could be errors."""
        import numpy
        import pyarrow

        bounds, lines = _split(data)
        if self._settings.patterns:
            text = _split(decode(data).encode())[1].view(pyarrow.string())
            is_start, is_wanted = _matching(lines, self._start), _matching(lines, self._wanted)
            for pattern in self._settings.patterns:
                is_start |= _matching(text, rf"(?m)\A(?:{pattern})")
        else:
            is_start, is_wanted = _matching(lines, self._dull), numpy.zeros(len(lines), bool)
            others = numpy.flatnonzero(~is_start)
            unread = lines.take(_as_arrow(others))
            is_start[others] = _matching(unread, self._start)
            is_wanted[others] = _matching(unread, self._wanted)
        starts = numpy.flatnonzero(is_start)
        is_candidate = is_wanted[starts]
        if len(within := numpy.flatnonzero(is_wanted & ~is_start)):
            strays = within[_matching(lines.take(_as_arrow(within)), f"^{_STRAY}")]
            hosts = numpy.searchsorted(starts, strays) - 1
            is_candidate[hosts[hosts >= 0]] = True
        return bounds, starts, numpy.flatnonzero(is_candidate)

    def header(self, text: str) -> Header | None:
        line = text.partition("\n")[0]
        for pattern in self._settings.patterns:
            if groups := _groups(pattern, line):
                return layouts.read_own(groups, line)
        return layouts.read_record(text) or layouts.read_text(line)

    def time(self, header: Header) -> datetime | None:
        """On the clock of the time zone that decides the day."""
        moment = layouts.read_time(header.time, self._settings.time_formats)
        if moment is None or not 1900 < moment.year < 3000:
            return None
        return moment.astimezone(self._zone).replace(tzinfo=None) if moment.tzinfo else moment

    def errors(self, data: bytes, offset: int, line: int) -> Iterator[Event]:
        """The errors from one dated line up to the next: its own, and those of stray lines."""
        for start, lines, header, text in self._parts(data):
            if header and (event := self._event(header, text, offset + start, line + lines)):
                yield event

    def _parts(self, data: bytes) -> Iterator[tuple[int, int, Header | None, str]]:
        """Each event's offset, the lines before it, its header and its text."""
        first, *pieces = _BEFORE_STRAY.split(data)
        texts = [decode(first)]
        header = self.header(texts[0])
        time = header.time if header else layouts.time_of(texts[0])
        dated, start, lines = header, 0, 0
        reached, passed = len(first) + 1, first.count(b"\n") + 1
        for piece in pieces:
            text = decode(piece)
            stray = layouts.read_stray(text.partition("\n")[0], time)
            # A logger with two handlers writes each event twice, once in each layout.
            if stray and not (dated and header is dated and _repeats(stray, dated)):
                yield start, lines, header, "\n".join(texts)
                header, start, lines, texts = stray, reached, passed, []
            texts.append(text)
            reached, passed = reached + len(piece) + 1, passed + piece.count(b"\n") + 1
        yield start, lines, header, "\n".join(texts)

    def _event(self, header: Header, text: str, offset: int, line: int) -> Event | None:
        if header.level not in self._levels:
            return None
        message, trace = header.message, header.trace
        if not text.startswith("{") and (rest := text.partition("\n")[2].strip("\n")):
            if grouping.is_trace(rest):
                trace = rest
            else:
                message = f"{message}\n{rest}"
        message = message.strip() or (trace or "").partition("\n")[0]
        message = message[:MAX_ERROR_CHARS]
        first_line = message.partition("\n")[0]
        exception = header.exception or grouping.exception_type(first_line, trace)
        if header.level not in ERROR_LEVELS and not (trace or exception):
            return None
        app, module, session_id, exception = (
            field and field[:_MAX_FIELD_CHARS]
            for field in (header.app, header.module, header.session_id, exception)
        )
        group = grouping.fingerprint(
            exception, first_line.replace(session_id, "0") if session_id else first_line
        )
        time = self.time(header)
        return Event(
            offset, line, time, header.level, app, module, session_id, message, exception, trace,
            group,
        )  # fmt: skip


class Scanner:
    """Takes a stream's bytes in blocks. The last event stays open, as it may grow."""

    def __init__(
        self, parser: Parser, offset: int = 0, line: int = 1, *, mid_line: bool = False
    ) -> None:
        self._parser = parser
        # The bytes that are not done with, and where they begin.
        self._held, self._offset, self._line = b"", offset, line
        # Set while the rest of a line goes by that is overlong, or whose start was not given.
        self._skipping = mid_line
        # Whether any line has begun an event.
        self.found_start = False

    def feed(self, block: bytes) -> Iterator[Event]:
        """The errors that no later bytes can change. They may be read while the next is fed."""
        if self._skipping:
            skipped = block.find(b"\n") + 1
            self._offset += skipped or len(block)
            if not skipped:
                return iter(())
            self._line, self._skipping, block = self._line + 1, False, block[skipped:]
        data = self._held + block
        bounds, starts, candidates = self._parser.find(data)
        # A half-written line may yet turn out to begin an event, or not to.
        unfinished = len(bounds) - 2
        overlong = len(data) - bounds[unfinished] > MAX_EVENT_BYTES
        sure = starts if overlong else starts[starts < unfinished]
        self.found_start |= bool(len(sure))
        is_open = len(sure) and bounds[unfinished] - bounds[sure[-1]] < MAX_EVENT_BYTES
        keep = int(sure[-1] if is_open and not overlong else unfinished)
        done = candidates if overlong else candidates[starts[candidates] < keep]
        events = self._events(data, bounds, starts, done)
        kept_from = len(data) if overlong else int(bounds[keep])
        self._held, self._skipping = data[kept_from:], bool(overlong)
        self._offset, self._line = self._offset + kept_from, self._line + keep
        return events

    def open_events(self) -> list[Event]:
        """The errors at the very end, as they stand."""
        return list(self._events(self._held, *self._parser.find(self._held)))

    def _events(self, data: bytes, bounds: Any, starts: Any, chosen: Any) -> Iterator[Event]:
        import numpy

        edges = numpy.append(bounds[starts], len(data))
        spans = (edges[chosen].tolist(), edges[chosen + 1].tolist(), starts[chosen].tolist())
        pieces = [
            (
                data[start : min(end, start + MAX_EVENT_BYTES)],
                self._offset + start,
                self._line + line,
            )
            for start, end, line in zip(*spans, strict=True)
        ]
        return (event for piece in pieces for event in self._parser.errors(*piece))


def _repeats(stray: Header, dated: Header) -> bool:
    return stray.level == dated.level and dated.message.endswith(stray.message)


def _split(data: bytes) -> tuple[Any, Any]:
    """The offsets around each line, and the lines in Arrow. The last has no line break."""
    import numpy
    import pyarrow
    import pyarrow.compute as pc

    breaks = numpy.flatnonzero(numpy.frombuffer(data, numpy.uint8) == ord("\n"))
    bounds = numpy.concatenate([[0], breaks + 1, [len(data)]]).astype(numpy.int32)
    buffers = [None, pyarrow.py_buffer(bounds), pyarrow.py_buffer(data)]
    lines = pyarrow.Array.from_buffers(pyarrow.binary(), len(bounds) - 1, buffers)
    if numpy.diff(bounds).max() > MAX_EVENT_BYTES:
        lines = pc.binary_slice(lines, 0, MAX_EVENT_BYTES)
    return bounds, lines


# pyarrow's own conversions from and to NumPy import pandas, which a fetch can do without.


def _as_arrow(indexes: Any) -> Any:
    import pyarrow

    return pyarrow.Array.from_buffers(
        pyarrow.int64(), len(indexes), [None, pyarrow.py_buffer(indexes)]
    )


def _matching(lines: Any, pattern: str) -> Any:
    import numpy
    import pyarrow.compute as pc

    bits = numpy.frombuffer(pc.match_substring_regex(lines, pattern).buffers()[1], numpy.uint8)
    return numpy.unpackbits(bits, count=len(lines), bitorder="little").view(bool)


def decode(data: bytes) -> str:
    text = data.decode(errors="replace")
    if "\x1b" in text or "\0" in text or "\ufeff" in text:
        return _UNWANTED.sub("", text)
    return text.replace("\r", "")


def _groups(pattern: str, line: str) -> dict[str, str] | None:
    import pyarrow.compute as pc

    groups: dict[str, str] | None = pc.extract_regex(line, f"^(?:{pattern})").as_py()
    return groups
