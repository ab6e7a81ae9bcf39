"""Compares a file with a stored stream, also if the file's start was cut off, as by `tail`."""

import itertools
import re
from collections.abc import Iterator

import etl
from etl.logs.collect import raw_layer
from etl.logs.collect.raw_layer import SAMPLE_BYTES, Stream, digest
from etl.logs.collect.unpacking import Content
from etl.sources.folders import OpenFile

_MAX_OFFSETS = 20
_LINE_WITH_TIME = re.compile(rb"^.*?(?:\d\d:\d\d|\d{6}).*", re.MULTILINE)


def continues(text: Content, stream: Stream) -> bool:
    """Whether the file starts with the whole stream, judged by the stream's two samples."""
    return (
        text.size >= stream.length
        and digest(text.opening[: stream.length]) == stream.head
        and digest(text.before(stream.length)) == stream.tail
    )


def agrees(batches: etl.Batches, stream: Stream, text: Content) -> bool:
    """Whether the shorter of the file and the stream is a prefix of the other."""
    if text.size >= stream.length:
        return continues(text, stream)
    head = text.opening
    if len(head) == SAMPLE_BYTES and digest(head) != stream.head:
        return False
    # A copy that was made before the stream's last bytes were read, or is still being made.
    if text.size < SAMPLE_BYTES and not head.startswith(
        stream.opening.encode("latin-1")[: text.size]
    ):
        return False
    return text.before(text.size) == raw_layer.read(
        batches, stream, text.size - SAMPLE_BYTES, text.size
    )


def with_start_restored(batches: etl.Batches, stream: Stream, cut: int, text: Content) -> Content:
    """Return the file with the stream's first `cut` bytes put back in front of it."""

    def blocks(start: int, end: int) -> Iterator[bytes]:
        if start < cut:
            yield raw_layer.read(batches, stream, start, min(end, cut))
        if end > cut:
            yield from text.blocks(max(start - cut, 0), end - cut)

    return Content(OpenFile(text.file.status._replace(size=cut + text.size), blocks), 0)


def find_trim_offset(
    batches: etl.Batches, stream: Stream, text: Content, min_lines: int = 1
) -> int:
    """Return the offset in the stream at which the file starts, or 0 if it is not found there.

    The two must share `min_lines` different lines that have a time, because other text may repeat.
    """
    for cut in itertools.islice(_candidate_offsets(batches, stream, text.opening), _MAX_OFFSETS):
        shared = text.opening[: stream.length - cut]
        dated_lines = set(_LINE_WITH_TIME.findall(shared))
        is_enough = len(dated_lines) >= min_lines or (
            len(shared) == SAMPLE_BYTES and min_lines == 1
        )
        if is_enough and agrees(batches, stream, with_start_restored(batches, stream, cut, text)):
            return cut
    return 0


def _candidate_offsets(batches: etl.Batches, stream: Stream, opening: bytes) -> Iterator[int]:
    """Yield each offset at which the stream has `opening`, or ends in the first bytes of it."""
    number, after = stream.batch, b""
    while number:
        part = Stream.from_batch(batch := batches[number])
        window, offset, first = b"", part.start, b""
        # A match may run on into the batch after this one.
        for block in itertools.chain(raw_layer.blocks_of(batch), [after]):
            kept = window[max(len(window) - len(opening) + 1, 0) :]
            offset += len(window) - len(kept)
            window = kept + block
            first = (first + block[:SAMPLE_BYTES])[:SAMPLE_BYTES]
            at = -1
            while (at := window.find(opening, at + 1)) >= 0:
                if 0 < offset + at < part.length:
                    yield offset + at
        after, number = first, part.previous
    ending = raw_layer.read(batches, stream, stream.length - len(opening) + 1, stream.length)
    for at in range(len(ending)):
        if opening.startswith(ending[at:]) and (cut := stream.length - len(ending) + at):
            yield cut
