"""Cuts a stream into lines, and has those that matter put together into events.

The result does not depend on where the stream was cut into blocks.
"""

from collections.abc import Iterator
from datetime import UTC, datetime

from etl.logs.parse.events import Event
from etl.logs.parse.line_parser import Parser
from etl.logs.parse.look_back import FileDates
from etl.logs.parse.multiline import Assembler, Unread
from etl.logs.parse.prefilter import Skimmed, Skimmer

# The rest of a longer line or event is only in the raw layer.
MAX_EVENT_BYTES = 1 << 20
_TAB = ord("\t")


class Scanner:
    """Takes a stream's bytes in blocks. The last events stay open, as they may grow."""

    def __init__(
        self,
        parser: Parser,
        offset: int = 0,
        line: int = 1,
        *,
        mid_line: bool = False,
        encoding: str = "",
    ) -> None:
        encoding = encoding or parser.encoding
        self._skimmer = Skimmer(parser, encoding)
        self._assembler = Assembler(parser, encoding, MAX_EVENT_BYTES)
        # Those of the file when the next blocks were fetched.
        self.dates = FileDates(now := datetime.now(UTC), now)
        # The latest bytes, to look back at, and the offset of their first.
        self._held, self._base = b"", offset
        # Where in them the unfinished line begins, and its number.
        self._next, self._line = 0, line
        # Set while the rest of a line goes by that is overlong, or whose start was not given.
        self._skipping = mid_line

    def feed(self, block: bytes) -> Iterator[Event]:
        """The errors that no later bytes can change.

        Read them all. That may be done while the next block is fed, in another thread.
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
        skimmed = self._skimmer.skim(memoryview(data)[start:end])
        self._line += len(skimmed.is_dull) - is_overlong
        dropped = max(end - MAX_EVENT_BYTES - 1, 0)
        self._held, self._base, self._next = data[dropped:], base + dropped, end - dropped
        return self._read(data, base, start, first, skimmed, self.dates)

    def _read(
        self, data: bytes, base: int, start: int, first: int, skimmed: Skimmed, dates: FileDates
    ) -> Iterator[Event]:
        assembler, (bounds, is_dull, candidates) = self._assembler, skimmed
        assembler.context.see(data, base, dates)
        count, index = len(is_dull), 0
        for candidate in [*candidates, count]:
            while index <= candidate and index < count:
                if index < candidate and not assembler.is_busy:
                    index = candidate
                    continue
                at = start + bounds[index]
                if data[at] == _TAB and (
                    frames := assembler.take_frames(
                        base + at, base + start + bounds[-1], first + index
                    )
                ):
                    index += frames
                    continue
                raw = data[at : min(start + bounds[index + 1], at + MAX_EVENT_BYTES)]
                if is_dull[index]:
                    assembler.take_dull(raw, first + index)
                else:
                    assembler.take(raw, base + at, first + index)
                index += 1
            if assembler.events:
                yield from assembler.events
                assembler.events.clear()

    def is_in_step(self) -> bool:
        """Whether it has seen enough that no bytes before its first could matter any more."""
        self._assembler.context.see(self._held, self._base, self.dates)
        return self._assembler.context.is_enough(self._base + self._next)

    def take_unread(self) -> list[Unread]:
        """The lines not understood since the last call, which no later bytes can change."""
        unread, self._assembler.unread = self._assembler.unread, []
        return unread

    def open_end(self) -> tuple[list[Event], list[Unread]]:
        """The errors at the very end as they stand, and what is not understood there."""
        self._assembler.context.see(self._held, self._base, self.dates)
        unfinished = b"" if self._skipping else self._held[self._next :]
        ended = self._assembler.ended(unfinished, self._base + self._next, self._line)
        return ended.events, ended.unread

    def open_events(self) -> list[Event]:
        return self.open_end()[0]
