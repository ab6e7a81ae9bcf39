"""Reads a stream's bytes in blocks, and yields its errors.

Each block goes through the prefilter, and the lines that remain go to the assembler. The result
does not depend on where the stream was cut into blocks.
"""

from collections.abc import Iterator
from datetime import UTC, datetime

from etl.logs.parse.events import Event
from etl.logs.parse.line_parser import LineParser
from etl.logs.parse.look_back import FileDates
from etl.logs.parse.multiline import Assembler, UnreadLine
from etl.logs.parse.prefilter import FilteredBlock, Prefilter

# The rest of a longer line or event is only in the raw layer.
MAX_EVENT_BYTES = 1 << 20
_TAB = ord("\t")


class Scanner:
    """Scans one stream from `offset` on. The last events stay open, since they may still grow."""

    def __init__(
        self,
        parser: LineParser,
        offset: int = 0,
        line: int = 1,
        *,
        mid_line: bool = False,
        encoding: str = "",
    ) -> None:
        encoding = encoding or parser.encoding
        self._prefilter = Prefilter(parser, encoding)
        self._assembler = Assembler(parser, encoding, MAX_EVENT_BYTES)
        # The file's dates when the next blocks were fetched.
        self.dates = FileDates(datetime.now(UTC), datetime.now(UTC))
        # The latest bytes, kept for looking back, and their offset in the stream.
        self._held, self._base = b"", offset
        # The index in those bytes at which the unfinished line begins, and that line's number.
        self._next, self._line = 0, line
        # Whether it is skipping the rest of a line that is too long, or that began before `offset`.
        self._skipping = mid_line

    def feed(self, block: bytes) -> Iterator[Event]:
        """Filter the next block now, and return an iterator of the errors that are finished.

        Exhaust each iterator, in order. Another thread may feed the next block meanwhile.
        """
        data, base, start = self._held + block, self._base, self._next
        if self._skipping:
            start = data.find(b"\n", start) + 1 or len(data)
            if start > self._next and data[start - 1] == ord("\n"):
                self._line, self._skipping = self._line + 1, False
        end, first = data.rfind(b"\n", start) + 1 or start, self._line
        is_overlong = len(data) - end > MAX_EVENT_BYTES
        if is_overlong:
            end, self._skipping = len(data), True
        filtered = self._prefilter.apply(memoryview(data)[start:end])
        # A line that is too long has not ended yet.
        self._line += len(filtered.is_skippable) - (1 if is_overlong else 0)
        dropped = max(end - MAX_EVENT_BYTES - 1, 0)
        self._held, self._base, self._next = data[dropped:], base + dropped, end - dropped
        return self._read(data, base, start, first, filtered, self.dates)

    def _read(
        self,
        data: bytes,
        base: int,
        start: int,
        first: int,
        filtered: FilteredBlock,
        dates: FileDates,
    ) -> Iterator[Event]:
        assembler = self._assembler
        bounds, is_skippable, candidates = filtered
        assembler.look_back.set_block(data, base, dates)
        count, index = len(is_skippable), 0
        for candidate in [*candidates, count]:
            while index <= candidate and index < count:
                if index < candidate and not assembler.has_open_lines:
                    index = candidate
                    continue
                at = start + bounds[index]
                if data[at] == _TAB:
                    frames = assembler.add_frames(
                        base + at, base + start + bounds[-1], first + index
                    )
                    if frames:
                        index += frames
                        continue
                raw = data[at : min(start + bounds[index + 1], at + MAX_EVENT_BYTES)]
                if is_skippable[index]:
                    assembler.add_skippable_line(raw, first + index)
                else:
                    assembler.add_line(raw, base + at, first + index)
                index += 1
            if assembler.events:
                yield from assembler.events
                assembler.events.clear()

    def has_enough_history(self) -> bool:
        """Whether it has read enough that earlier bytes could not change what follows."""
        self._assembler.look_back.set_block(self._held, self._base, self.dates)
        return self._assembler.look_back.has_enough_history(self._base + self._next)

    def take_unread(self) -> list[UnreadLine]:
        """Return the lines that were not understood since the last call."""
        unread, self._assembler.unread = self._assembler.unread, []
        return unread

    def open_end(self) -> tuple[list[Event], list[UnreadLine]]:
        """Return the errors and the unread lines that are still open, as if the file ended here."""
        self._assembler.look_back.set_block(self._held, self._base, self.dates)
        unfinished = b"" if self._skipping else self._held[self._next :]
        ended = self._assembler.at_end_of_file(unfinished, self._base + self._next, self._line)
        return ended.events, ended.unread
