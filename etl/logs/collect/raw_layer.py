"""How a log is stored in the raw layer.

A *stream* is everything that was written to one file, whatever names rotation has given that file
since. A log has one stream for each file that it ever had. Each batch holds the next bytes of one
stream, compressed with Zstandard.
"""

import contextlib
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import etl

T = TypeVar("T")
R = TypeVar("R")

FORMAT = 2
# A file is recognised by two samples of this size: its first bytes, and the last that were stored.
SAMPLE_BYTES = 4096
# The parser's patterns are compiled anew for each block, so small blocks would be slow.
_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class Stream:
    """The stored part of a stream, up to one batch. That batch keeps these fields as its cursor."""

    number: int
    place: str
    log: str
    # The file's name when it was first read, and its inode while it was the live file.
    filename: str
    inode: int | None = None
    # The number of bytes and of line breaks before this batch, and then up to its end.
    start: int = 0
    start_line: int = 0
    length: int = 0
    lines: int = 0
    # The stream's first few bytes as Latin-1, and the digests of its two samples.
    opening: str = ""
    head: str = ""
    tail: str = ""
    # The numbers of this batch and of the stream's previous one. Zero for none.
    batch: int = 0
    previous: int = 0
    # If the file was moved or copied from another log, the identity of the original stream.
    origin: str = ""
    # The file's date when this batch was read. Format 1 does not have it.
    modified: float = 0
    # The encoding that a byte order mark gave. It overrides logs.encoding.
    encoding: str = ""

    @classmethod
    def from_batch(cls, batch: etl.Batch) -> Self:
        return cls(**batch.cursor)

    def identity(self, log: etl.Batches) -> str:
        """Return an id that is unique among all logs. Each event's id starts with it."""
        return f"{etl.digest(log.key)[:12]}-{self.number}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def compress(blocks: Iterable[bytes], path: Path) -> tuple[int, int, bytes]:
    """Write a batch file. Return the number of bytes and of line breaks, and the last bytes."""
    import numpy
    import pyarrow

    def pack(block: bytes) -> tuple[bytes, Any, int]:
        breaks = numpy.count_nonzero(numpy.frombuffer(block, numpy.uint8) == ord("\n"))
        return block, pyarrow.Codec("zstd", 1).compress(block), int(breaks)

    length, lines, tail = 0, 0, b""
    with path.open("wb") as file:
        for block, frame, breaks in map_in_threads(pack, blocks, threads=2, ahead=16):
            file.write(frame)
            length, lines = length + len(block), lines + breaks
            tail = (tail + block[-SAMPLE_BYTES:])[-SAMPLE_BYTES:]
    return length, lines, tail


def blocks_of(batch: etl.Batch) -> Iterator[bytes]:
    """Yield the batch's uncompressed bytes in blocks."""
    import pyarrow

    stream = Stream.from_batch(batch)
    length = stream.length - stream.start
    sizes = [min(_READ_BYTES, length - start) for start in range(0, length, _READ_BYTES)]
    with contextlib.suppress(OSError), pyarrow.input_stream(batch.path, "zstd") as file:
        for block in map_in_threads(file.read, sizes):
            length -= len(block)
            yield block
    if length:
        raise etl.EtlError(f"The batch {batch.path} is damaged. Restore it from a backup.")


def map_in_threads(
    work: Callable[[T], R], items: Iterable[T], threads: int = 1, ahead: int = 1
) -> Iterator[R]:
    """Like `map`, but work a few items ahead in threads. Zstandard and RE2 release the GIL."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read(batches: etl.Batches, stream: Stream, start: int, end: int) -> bytes:
    """Return the stream's bytes between two offsets."""
    pieces: list[bytes] = []
    number = stream.batch
    while number:
        part = Stream.from_batch(batch := batches[number])
        if part.start < end:
            pieces.insert(
                0, b"".join(_between(blocks_of(batch), start - part.start, end - part.start))
            )
        number = part.previous if part.start > start else 0
    return b"".join(pieces)


def _between(blocks: Iterable[bytes], start: int, end: int) -> Iterator[bytes]:
    for block in blocks:
        if start < len(block):
            yield block[max(start, 0) : end]
        start, end = start - len(block), end - len(block)
        if end <= 0:
            return


def all_logs() -> list[etl.Batches]:
    """Return every log in the raw layer, including those that are gone from their source."""
    root = etl.data_dir()
    folders = sorted(root.glob("raw/logs/*/bytes"))
    return [etl.Batches(folder.relative_to(root).as_posix(), ".zst", FORMAT) for folder in folders]
