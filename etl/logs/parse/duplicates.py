"""Finds the bytes of a log that another log had first, so that a copy or a move counts once.

This is worked out from the raw layer alone, and gives the same answer at any later time.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import etl
from etl.logs.collect import raw_layer, rotation
from etl.logs.collect.raw_layer import PROBE, Stream

# Two programs may write a few equal lines in the same instant, but not this many.
LINES_OF_A_COPY = 10


@dataclass(frozen=True)
class Part:
    """A batch of a log."""

    log: etl.Batches
    batch: etl.Batch

    @functools.cached_property
    def stream(self) -> Stream:
        return Stream.after(self.batch)

    @functools.cached_property
    def identity(self) -> str:
        return self.stream.identity(self.log)

    @property
    def key(self) -> tuple[str, int]:
        return self.log.key, self.batch.number

    @property
    def arrival(self) -> tuple[datetime, str]:
        return self.batch.added_at, self.log.key

    def and_earlier(self) -> Iterator["Part"]:
        """The batches of its stream, from this one back."""
        part = self
        yield part
        while part.stream.previous:
            yield (part := Part(self.log, self.log[part.stream.previous]))

    def before(self, offset: int) -> bytes:
        return raw_layer.stored(self.log, self.stream, offset - PROBE, offset)


class Copies:
    """Whichever log stores some bytes first owns the errors in them."""

    def __init__(self, logs: list[etl.Batches]) -> None:
        self._alike: dict[str, list[tuple[etl.Batches, Stream]]] = defaultdict(list)
        for log in logs if len(logs) > 1 else ():
            for stream in rotation.streams_of(log):
                self._alike[stream.opening[:20]].append((log, stream))
        self._found: dict[tuple[str, int], tuple[int, Part | None]] = {}
        self._chains: dict[tuple[str, int], list[Part]] = {}
        self._line_ends: dict[tuple[str, int], int] = {}

    def shared(self, part: Part) -> int:
        """How many of its stream's bytes, to the end of this batch, another log had before it."""
        return self._original(part)[0]

    def owner(self, part: Part, offset: int) -> Part:
        """A batch of the stream that first had the byte at an offset of this one's."""
        if (key := part.key) not in self._chains:
            self._chains[key] = list(part.and_earlier())
        holder = next(earlier for earlier in self._chains[key] if earlier.stream.start <= offset)
        shared, original = self._original(holder)
        if not original or offset >= shared:
            return part
        # Two files may have the same half of a line, and then go different ways.
        if offset >= self._whole_lines(holder, shared):
            versions = (
                other for other in self._earlier(part) if other.identity == original.identity
            )
            if not any(self._agreed(part, other) for other in versions):
                return part
        return self.owner(original, offset)

    def is_alone(self, part: Part) -> bool:
        return not any(self._others(part))

    def _others(self, part: Part) -> Iterator[tuple[etl.Batches, Stream]]:
        ours = part.stream
        for log, stream in self._alike.get(ours.opening[:20], ()):
            has_other_head = min(stream.length, ours.length) >= PROBE and stream.head != ours.head
            if log.key != part.log.key and not has_other_head:
                yield log, stream

    def _original(self, part: Part) -> tuple[int, Part | None]:
        if (key := part.key) not in self._found:
            rivals = (o for o in self._earlier(part) if o.stream.length > part.stream.start)
            found = [(self._agreed(part, other), other) for other in rivals]
            self._found[key] = max(found, key=lambda pair: pair[0], default=(0, None))
        return self._found[key]

    def _whole_lines(self, part: Part, length: int) -> int:
        if (key := part.key) not in self._line_ends:
            self._line_ends[key] = length - len(part.before(length).rpartition(b"\n")[2])
        return self._line_ends[key]

    def _earlier(self, part: Part) -> Iterator[Part]:
        """The streams that begin alike, as they were when this batch arrived."""
        for log, stream in self._others(part):
            versions = Part(log, log[stream.batch]).and_earlier()
            if then := next((other for other in versions if other.arrival < part.arrival), None):
                yield then

    def _agreed(self, part: Part, other: Part) -> int:
        ours, theirs = part.stream, other.stream
        length = min(ours.length, theirs.length)
        are_related = {part.identity, ours.origin} & {other.identity, theirs.origin} - {""}
        if not are_related and min(ours.lines, theirs.lines) < LINES_OF_A_COPY:
            return 0
        ends = {min(length, PROBE), length}
        return length if all(part.before(end) == other.before(end) for end in ends) else 0
