"""The raw layer of one log.

A stream is what was written to one file from its first byte, whatever names the file has had
since. Each batch holds the next bytes of one stream, compressed with Zstandard.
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
# A file is recognised by this many bytes at its start, and as many before the offset reached.
PROBE = 4096
# The parser's patterns are compiled anew for each block, so small blocks would be slow.
_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class Stream:
    """A stream as far as it has been stored. This is the cursor of its latest batch."""

    number: int
    place: str
    log: str
    # What the file was called when it was first read, and its inode while it was the live one.
    filename: str
    inode: int | None = None
    # Where the batch begins in the stream: a byte offset, and the line breaks before it.
    start: int = 0
    start_line: int = 0
    length: int = 0
    lines: int = 0
    # Its first few bytes as Latin-1, and digests of its first and last PROBE bytes.
    opening: str = ""
    head: str = ""
    tail: str = ""
    # The numbers of this batch and of the stream's previous one. Zero for none.
    batch: int = 0
    previous: int = 0
    # The identity of another log's stream, of which this file was seen to be a move or a copy.
    origin: str = ""
    # The file's date when this batch was read. Format 1 does not have it.
    modified: float = 0
    # Set where the file itself told its encoding, which then overrides logs.encoding.
    encoding: str = ""

    @classmethod
    def after(cls, batch: etl.Batch) -> Self:
        return cls(**batch.cursor)

    def identity(self, log: etl.Batches) -> str:
        """Begins the id of each of its events."""
        return f"{etl.digest(log.key)[:12]}-{self.number}"


def mark(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def compress(blocks: Iterable[bytes], path: Path) -> tuple[int, int, bytes]:
    """Write a batch, a frame for each block. Returns its length, line breaks and last bytes."""
    import numpy
    import pyarrow

    def pack(block: bytes) -> tuple[bytes, Any, int]:
        breaks = numpy.count_nonzero(numpy.frombuffer(block, numpy.uint8) == ord("\n"))
        return block, pyarrow.Codec("zstd", 1).compress(block), int(breaks)

    length, lines, tail = 0, 0, b""
    with path.open("wb") as file:
        for block, frame, breaks in in_background(pack, blocks, threads=2, ahead=16):
            file.write(frame)
            length, lines = length + len(block), lines + breaks
            tail = (tail + block[-PROBE:])[-PROBE:]
    return length, lines, tail


def blocks_of(batch: etl.Batch) -> Iterator[bytes]:
    import pyarrow

    stream = Stream.after(batch)
    length = stream.length - stream.start
    sizes = [min(_READ_BYTES, length - start) for start in range(0, length, _READ_BYTES)]
    with contextlib.suppress(OSError), pyarrow.input_stream(batch.path, "zstd") as file:
        for block in in_background(file.read, sizes):
            length -= len(block)
            yield block
    if length:
        raise etl.EtlError(f"The batch {batch.path} is damaged. Restore it from a backup.")


def in_background(
    work: Callable[[T], R], items: Iterable[T], threads: int = 1, ahead: int = 1
) -> Iterator[R]:
    """As `map`, but a few items ahead of the caller. Zstandard and RE2 run without the GIL."""
    with ThreadPoolExecutor(threads) as pool:
        under_way: deque[Future[R]] = deque()
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > ahead:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


def stored(batches: etl.Batches, stream: Stream, start: int, end: int) -> bytes:
    """A stream's bytes between two offsets."""
    pieces: list[bytes] = []
    number = stream.batch
    while number:
        part = Stream.after(batch := batches[number])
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


def every_log() -> list[etl.Batches]:
    """The logs in the raw layer, also those that their source no longer has."""
    root = etl.data_dir()
    folders = sorted(root.glob("raw/logs/*/bytes"))
    return [etl.Batches(folder.relative_to(root).as_posix(), ".zst", FORMAT) for folder in folders]
