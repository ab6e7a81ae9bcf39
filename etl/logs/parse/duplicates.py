"""Finds the bytes that another log stored first, so that a copied or moved file counts once.

The answer comes from the raw layer alone, so a rebuild gets the same one.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import etl
from etl.logs.collect import raw_layer, rotation
from etl.logs.collect.raw_layer import SAMPLE_BYTES, Stream

# Two programs may write a few equal lines in the same instant, but not this many.
LINES_OF_A_COPY = 10


@dataclass(frozen=True)
class LogBatch:
    """A batch, together with the log that it belongs to."""

    log: etl.Batches
    batch: etl.Batch

    @functools.cached_property
    def stream(self) -> Stream:
        return Stream.from_batch(self.batch)

    @functools.cached_property
    def identity(self) -> str:
        return self.stream.identity(self.log)

    @property
    def key(self) -> tuple[str, int]:
        return self.log.key, self.batch.number

    @property
    def arrival(self) -> tuple[datetime, str]:
        return self.batch.added_at, self.log.key

    def with_earlier(self) -> Iterator["LogBatch"]:
        """Yield this batch and the earlier ones of its stream, newest first."""
        part = self
        yield part
        while part.stream.previous:
            part = LogBatch(self.log, self.log[part.stream.previous])
            yield part

    def before(self, offset: int) -> bytes:
        """Return the stream's sample that ends at this offset."""
        return raw_layer.read(self.log, self.stream, offset - SAMPLE_BYTES, offset)


class Duplicates:
    """Compares streams that start alike. The log that stored some bytes first owns their errors."""

    def __init__(self, logs: list[etl.Batches]) -> None:
        self._by_opening: dict[str, list[tuple[etl.Batches, Stream]]] = defaultdict(list)
        if len(logs) > 1:
            for log in logs:
                for stream in rotation.streams_of(log):
                    self._by_opening[stream.opening[:20]].append((log, stream))
        self._originals: dict[tuple[str, int], tuple[int, LogBatch | None]] = {}
        self._chains: dict[tuple[str, int], list[LogBatch]] = {}
        self._line_ends: dict[tuple[str, int], int] = {}

    def shared(self, part: LogBatch) -> int:
        """Return how many of the stream's bytes, up to this batch's end, another log had first."""
        return self._original(part)[0]

    def owner(self, part: LogBatch, offset: int) -> LogBatch:
        """Return a batch of the stream that first had the byte at this offset."""
        if (key := part.key) not in self._chains:
            self._chains[key] = list(part.with_earlier())
        holder = next(earlier for earlier in self._chains[key] if earlier.stream.start <= offset)
        shared, original = self._original(holder)
        if not original or offset >= shared:
            return part
        # Two files may have the same half of a line, and then go different ways.
        if offset >= self._whole_lines(holder, shared):
            versions = (
                other for other in self._earlier(part) if other.identity == original.identity
            )
            if not any(self._common_length(part, other) for other in versions):
                return part
        return self.owner(original, offset)

    def is_unique(self, part: LogBatch) -> bool:
        """Whether no stream of another log starts like this one."""
        return not any(self._similar_streams(part))

    def _similar_streams(self, part: LogBatch) -> Iterator[tuple[etl.Batches, Stream]]:
        ours = part.stream
        for log, stream in self._by_opening.get(ours.opening[:20], ()):
            has_other_head = (
                min(stream.length, ours.length) >= SAMPLE_BYTES and stream.head != ours.head
            )
            if log.key != part.log.key and not has_other_head:
                yield log, stream

    def _original(self, part: LogBatch) -> tuple[int, LogBatch | None]:
        """Return the longest prefix that an earlier stream shares: its length, and that batch."""
        if (key := part.key) not in self._originals:
            longer_ones = (o for o in self._earlier(part) if o.stream.length > part.stream.start)
            found = [(self._common_length(part, other), other) for other in longer_ones]
            self._originals[key] = max(found, key=lambda pair: pair[0], default=(0, None))
        return self._originals[key]

    def _whole_lines(self, part: LogBatch, length: int) -> int:
        """Return the offset of the last line start within the stream's first `length` bytes."""
        if (key := part.key) not in self._line_ends:
            self._line_ends[key] = length - len(part.before(length).rpartition(b"\n")[2])
        return self._line_ends[key]

    def _earlier(self, part: LogBatch) -> Iterator[LogBatch]:
        """Yield the streams that start alike, as they were when this batch arrived."""
        for log, stream in self._similar_streams(part):
            versions = LogBatch(log, log[stream.batch]).with_earlier()
            if then := next((other for other in versions if other.arrival < part.arrival), None):
                yield then

    def _common_length(self, part: LogBatch, other: LogBatch) -> int:
        """Return the shorter stream's length if it is a copy of the other's start, or else 0."""
        ours, theirs = part.stream, other.stream
        length = min(ours.length, theirs.length)
        are_related = ({part.identity, ours.origin} & {other.identity, theirs.origin}) - {""}
        if not are_related and min(ours.lines, theirs.lines) < LINES_OF_A_COPY:
            return 0
        ends = {min(length, SAMPLE_BYTES), length}
        return length if all(part.before(end) == other.before(end) for end in ends) else 0
