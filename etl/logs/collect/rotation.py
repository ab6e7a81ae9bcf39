"""Follows one log through its rotations, and stores each byte of it once.

Names and offsets mean nothing after a rotation, so every file is matched by its content to the
stream that it continues, or is a copy of. A file that matches none begins a new stream.
"""

import codecs
import contextlib
import errno
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import etl
from etl.logs.collect import discovery, matching, raw_layer, unpacking
from etl.logs.collect.discovery import Stamp
from etl.logs.collect.raw_layer import FORMAT, PROBE, Stream, mark
from etl.logs.collect.unpacking import Content
from etl.sources.folders import OpenFile

# A kill costs at most one batch's download.
BATCH_BYTES = 64 << 20
# A file changed less long ago than this may be half written.
PATIENCE_SECONDS = 600
# A file can change unseen within one tick of the server's clock.
_TICK_SECONDS = 2
_ATTEMPTS = 3
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Opener = Callable[[str], contextlib.AbstractContextManager[OpenFile]]


@dataclass(frozen=True)
class Seen:
    """What a look at a file found."""

    stamp: Stamp
    # When it first had this stamp, and whether it has been read a tick later.
    since: float
    settled: bool = False
    stream: int = 0
    size: int = 0
    hole: int = 0
    # The number of the stream's first bytes that the file no longer has.
    cut: int = 0
    # Recognises an archive under a new name.
    signature: str = ""
    fault: str = ""

    @property
    def is_fresh(self) -> bool:
        return time.time() - min(self.stamp.modified, self.since) < PATIENCE_SECONDS


class _Rewritten(Exception):
    """The file was truncated while it was being read."""


class Follower:
    def __init__(
        self,
        batches: etl.Batches,
        place: str,
        log: str,
        scratch: Path,
        progress: Callable[[float, float, str], None] = lambda *_: None,
        origin_of: Callable[[Content], tuple[str, Content]] = lambda text: ("", text),
    ) -> None:
        self._batches, self._place, self._log = batches, place, log
        self._scratch, self._progress, self._origin_of = scratch, progress, origin_of
        self._index = etl.StateFile(batches.location / ".index", FORMAT)
        self.streams: dict[int, Stream] = {}
        # The files of this look, and of the one before.
        self.seen: dict[str, Seen] = {}
        self._before: dict[str, Seen] = {}
        # For each stream whose layout is known, the settings and the length for which it is.
        self.recognised: dict[int, str] = {}
        self.new_bytes = 0
        self._recall()

    def follow(self, files: Mapping[str, Stamp | None], open_file: Opener) -> list[str]:
        """Store what is new in these files. Returns what is wrong with any of them."""
        faults = []
        for name in sorted(files, key=lambda name: self._age_order(name, files[name])):
            try:
                self._visit(name, files[name], open_file)
            except _Rewritten:
                faults.append(f"{name} keeps being rewritten while it is read. Run again.")
            except OSError as error:
                if isinstance(error, ConnectionError | TimeoutError) or error.errno in _DISK_FULL:
                    raise
                # A file that was listed and is gone has been rotated. The next run finds it.
                if files[name] is None or not isinstance(error, FileNotFoundError):
                    faults.append(
                        f"Cannot read {name}: {error.strerror or error}. "
                        "Make it readable, or add it to logs.exclude."
                    )
        faults += [
            f"{name} {seen.fault}. Replace it, or add it to logs.exclude."
            for name, seen in self.seen.items()
            if seen.fault and not (seen.fault == unpacking.CUT_OFF and seen.is_fresh)
        ]
        return faults

    def _age_order(self, name: str, stamp: Stamp | None) -> tuple[bool, float, int]:
        """The live file goes last, to be judged in the light of the rotated ones."""
        return name == self._log, stamp.modified if stamp else 0, -len(name)

    def _visit(self, name: str, listed: Stamp | None, open_file: Opener) -> None:
        before = self._before.get(name)
        if before and before.settled and before.stamp == listed:
            self.seen[name] = before
            return
        for attempts_left in reversed(range(_ATTEMPTS)):
            now = time.time()
            try:
                with open_file(name) as file:
                    stamp = Stamp.of(file.status)
                    since = before.since if before and before.stamp == stamp else now
                    look = Seen(stamp, since, settled=now - since > _TICK_SECONDS)
                    read = self._read_archive if discovery.COMPRESSED.search(name) else self._read
                    self.seen[name] = read(name, file, look)
                    return
            except _Rewritten:
                if not attempts_left:
                    raise

    def _read_archive(self, name: str, file: OpenFile, look: Seen) -> Seen:
        signature = _signature(file)
        for known in self._before.values():
            if known.signature == signature:
                return replace(known, stamp=look.stamp, since=look.since, settled=look.settled)
        with unpacking.unpacked(file, name, self._scratch) as (text, fault):
            return self._read(name, text, replace(look, signature=signature, fault=fault))

    def _read(self, name: str, file: OpenFile, look: Seen) -> Seen:
        with unpacking.in_utf8(file, self._scratch) as text:
            is_utf8 = text is not file or file.read(0, 3) == codecs.BOM_UTF8
            return self._store(name, text, look, "utf-8" if is_utf8 else "")

    def _store(self, name: str, file: OpenFile, look: Seen, encoding: str) -> Seen:
        ends = (end for old in self._before.values() for end in (old.hole, old.hole + old.size))
        text = unpacking.past_hole(file, ends)
        look = replace(look, size=text.size, hole=text.hole)
        if not text.opening:
            return look
        if not (stream := self._stream_of(name, text)):
            stream, text = self._trimmed_stream(name, text)
        if not stream:
            origin, text = self._origin_of(text)
            number = len(self.streams) + 1
            stream = Stream(number, self._place, self._log, name, origin=origin, encoding=encoding)
        look = replace(look, cut=text.size - look.size)
        if name == self._log:
            stream = replace(stream, inode=file.status.inode)
        while stream.length < text.size and (longer := self._extend(stream, text)):
            stream = longer
            self._progress(stream.length, text.size, name)
        return replace(look, stream=stream.number if stream.length else 0)

    def _stream_of(self, name: str, text: Content) -> Stream | None:
        """Of the streams that agree with the file, the one that shares most bytes with it."""
        taken = {seen.stream for seen in self.seen.values()}

        def likelihood(stream: Stream) -> tuple[int, bool, int]:
            return min(stream.length, text.size), stream.number not in taken, stream.number

        for stream in sorted(self.streams.values(), key=likelihood, reverse=True):
            moved_on = name == self._log and self._was_rotated(stream, text)
            if not moved_on and matching.agrees(self._batches, stream, text):
                return stream
        return None

    def _trimmed_stream(self, name: str, text: Content) -> tuple[Stream | None, Content]:
        """A stream that the file holds the end of, and the file with its start put back."""
        for number, cut in {(seen.stream, seen.cut) for seen in self._before.values() if seen.cut}:
            if stream := self.streams.get(number):
                whole = matching.restored(self._batches, stream, cut, text)
                if matching.agrees(self._batches, stream, whole):
                    return stream, whole
        # A search reads a whole stream, so it keeps to those that were being written.
        likely = [self._before[file].stream for file in (name, self._log) if file in self._before]
        likely += sorted(self.streams, key=lambda number: self.streams[number].batch)[-1:]
        taken = {seen.stream for seen in self.seen.values()}
        for stream in filter(None, map(self.streams.get, dict.fromkeys(likely))):
            # In a flood of one error, a rotation may fall between two equal lines.
            least_lines = 2 if stream.number in taken else 1
            if cut := matching.find_cut(self._batches, stream, text, least_lines):
                return stream, matching.restored(self._batches, stream, cut, text)
        return None, text

    def _was_rotated(self, stream: Stream, live: Content) -> bool:
        """Whether a rotated file holds the stream, and the live one only begins as it did.

        Otherwise two files that agree are an original and its copy, as in mid-copytruncate.
        """
        stamp = live.file.status
        return any(
            (live.size < other.size and stamp.modified >= other.stamp.modified)
            or (live.size == other.size and stamp.modified > other.stamp.modified)
            or stamp.inode != other.stamp.inode == stream.inode
            for other in self.seen.values()
            if other.stream == stream.number
        )

    def _extend(self, stream: Stream, text: Content) -> Stream | None:
        """Add the next batch. None if the file has less than its size says."""
        blocks = text.blocks(stream.length, min(stream.length + BATCH_BYTES, text.size))
        length, lines, tail = raw_layer.compress(blocks, self._batches.draft)
        end, head = stream.length + length, text.opening
        # After a truncation, these bytes would belong to another stream.
        last = text.before(end)
        if (
            text.head(len(head)) != head
            or not last.endswith(tail)
            or len(last) < min(end, PROBE)
            or (stream.length and mark(text.before(stream.length)) != stream.tail)
        ):
            raise _Rewritten
        if not length:
            return None
        longer = replace(
            stream,
            start=stream.length,
            start_line=stream.lines,
            length=end,
            lines=stream.lines + lines,
            opening=head[: min(end, 40)].decode("latin-1"),
            head=mark(head[:end]),
            tail=mark(last),
            batch=self._batches.count() + 1,
            previous=stream.batch,
            modified=text.file.status.modified,
        )
        self._batches.add(asdict(longer))
        self.streams[stream.number] = longer
        self.new_bytes += length
        return longer

    # The index saves reading every cursor and every archive again. The batches are the record.

    def _recall(self) -> None:
        indexed = 0
        with contextlib.suppress(ValueError, KeyError, TypeError):
            index = self._index.read()
            number, chain = index["reached"]
            if 0 < number <= self._batches.count() and self._batches[number].digest == chain:
                self.streams, self._before, self.recognised, indexed = (
                    {stream["number"]: Stream(**stream) for stream in index["streams"]},
                    {
                        n: Seen(**s | {"stamp": Stamp(*s["stamp"])})
                        for n, s in index["files"].items()
                    },
                    dict(index["recognised"]),
                    number,
                )
        for stream in map(Stream.after, self._batches.after(indexed)):
            self.streams[stream.number] = stream

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """Save the index after the block, however that ends."""
        files = self._before
        try:
            yield
            files = {}
        finally:
            if last := self._batches.last():
                self._index.write(
                    reached=[last.number, last.digest],
                    streams=[asdict(stream) for stream in self.streams.values()],
                    files={name: asdict(seen) for name, seen in (files | self.seen).items()},
                    recognised=list(self.recognised.items()),
                )


def streams_of(log: etl.Batches) -> list[Stream]:
    """Each stream of a log in the raw layer, as far as it has been stored."""
    return list(Follower(log, "", "", Path()).streams.values())


def _signature(archive: OpenFile) -> str:
    # An archive ends in a checksum of all that it holds.
    size = archive.status.size
    return f"{size} {mark(archive.read(0, 32) + archive.read(size - 128, size))}"
