"""Recognises a file whose start was cut off, as by `tail`, and puts that start back."""

import itertools
import re
from collections.abc import Iterator

import etl
from etl.logs.collect import raw_layer
from etl.logs.collect.raw_layer import PROBE, Stream, mark
from etl.logs.collect.unpacking import Content
from etl.sources.folders import OpenFile

_MOST_PLACES = 20
_LINE_WITH_TIME = re.compile(rb"^.*?(?:\d\d:\d\d|\d{6}).*", re.MULTILINE)


def continues(text: Content, stream: Stream) -> bool:
    """Whether a file holds all of a stream, by its first and its last bytes."""
    return (
        text.size >= stream.length
        and mark(text.opening[: stream.length]) == stream.head
        and mark(text.before(stream.length)) == stream.tail
    )


def agrees(batches: etl.Batches, stream: Stream, text: Content) -> bool:
    """Whether a file and a stream are the same as far as the shorter goes."""
    if text.size >= stream.length:
        return continues(text, stream)
    head = text.opening
    if len(head) == PROBE and mark(head) != stream.head:
        return False
    # A copy that was made before the stream's last bytes were read, or is still being made.
    if text.size < PROBE and not head.startswith(stream.opening.encode("latin-1")[: text.size]):
        return False
    return text.before(text.size) == raw_layer.stored(batches, stream, text.size - PROBE, text.size)


def restored(batches: etl.Batches, stream: Stream, cut: int, text: Content) -> Content:
    """The file, after the first `cut` bytes of the stream."""

    def blocks(start: int, end: int) -> Iterator[bytes]:
        if start < cut:
            yield raw_layer.stored(batches, stream, start, min(end, cut))
        if end > cut:
            yield from text.blocks(max(start - cut, 0), end - cut)

    return Content(OpenFile(text.file.status._replace(size=cut + text.size), blocks), 0)


def find_cut(batches: etl.Batches, stream: Stream, text: Content, least_lines: int = 1) -> int:
    """The offset in the stream at which the file begins, or 0 if it is no part of it.

    The two must share `least_lines` different lines with a time: other text may come again.
    """
    for cut in itertools.islice(_places(batches, stream, text.opening), _MOST_PLACES):
        shared = text.opening[: stream.length - cut]
        is_enough = len(shared) == PROBE and least_lines == 1
        is_enough = is_enough or len({*_LINE_WITH_TIME.findall(shared)}) >= least_lines
        if is_enough and agrees(batches, stream, restored(batches, stream, cut, text)):
            return cut
    return 0


def _places(batches: etl.Batches, stream: Stream, opening: bytes) -> Iterator[int]:
    """Offsets at which the stream has these bytes, or ends in the first of them."""
    number, after = stream.batch, b""
    while number:
        part = Stream.after(batch := batches[number])
        window, offset, first = b"", part.start, b""
        for block in itertools.chain(raw_layer.blocks_of(batch), [after]):
            kept = window[max(len(window) - len(opening) + 1, 0) :]
            offset += len(window) - len(kept)
            window, first, at = kept + block, (first + block[:PROBE])[:PROBE], -1
            while (at := window.find(opening, at + 1)) >= 0:
                if 0 < offset + at < part.length:
                    yield offset + at
        after, number = first, part.previous
    ending = raw_layer.stored(batches, stream, stream.length - len(opening) + 1, stream.length)
    for at in range(len(ending)):
        if opening.startswith(ending[at:]) and (cut := stream.length - len(ending) + at):
            yield cut
