"""Follows one log through its rotations, and stores each of its bytes once.

Names and offsets mean nothing after a rotation. So each file is matched by its content to the
stream that it continues or is a copy of. A file that matches none begins a new stream.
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
from etl.logs.collect.raw_layer import FORMAT, SAMPLE_BYTES, Stream, digest
from etl.logs.collect.unpacking import Content
from etl.sources.folders import OpenFile

# A kill costs at most one batch's download.
BATCH_BYTES = 64 << 20
# A file changed less long ago than this may be half written.
WRITING_SECONDS = 600
# A file can change unseen within one tick of the server's clock.
_TICK_SECONDS = 2
_ATTEMPTS = 3
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Opener = Callable[[str], contextlib.AbstractContextManager[OpenFile]]


@dataclass(frozen=True)
class FileState:
    """What a run found in one file. The index keeps it, so that an unchanged file is not opened."""

    stamp: Stamp
    # When the file first had this stamp, and whether it has been read since the clock ticked on.
    since: float
    settled: bool = False
    # The number of its stream, its size without leading NULs, and the number of those NULs.
    stream: int = 0
    size: int = 0
    hole: int = 0
    # The number of the stream's first bytes that the file no longer has.
    cut: int = 0
    # Recognises an archive under a new name.
    signature: str = ""
    fault: str = ""

    @property
    def is_recent(self) -> bool:
        """Whether the file changed so recently that it may be half written."""
        return time.time() - min(self.stamp.modified, self.since) < WRITING_SECONDS


class _Rewritten(Exception):
    """The file was truncated while it was being read."""


class Collector:
    """Adds the new bytes of one log's files to its batches."""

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
        # The files as this run finds them, and as the previous run did.
        self.seen: dict[str, FileState] = {}
        self._before: dict[str, FileState] = {}
        # For each stream that passed the layout check: the settings and the length at that time.
        self.recognised: dict[int, str] = {}
        self.new_bytes = 0
        self._load_index()

    def collect(self, files: Mapping[str, Stamp | None], open_file: Opener) -> list[str]:
        """Store what is new in these files. Return a message for each file that has a fault."""
        faults = []
        for name in sorted(files, key=lambda name: self._age_order(name, files[name])):
            try:
                self._collect_file(name, files[name], open_file)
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
            if seen.fault and not (seen.fault == unpacking.CUT_OFF and seen.is_recent)
        ]
        return faults

    def _age_order(self, name: str, stamp: Stamp | None) -> tuple[bool, float, int]:
        """Sort the oldest file first and the live file last, since it is compared with the rest."""
        return name == self._log, stamp.modified if stamp else 0, -len(name)

    def _collect_file(self, name: str, listed: Stamp | None, open_file: Opener) -> None:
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
                    state = FileState(stamp, since, settled=now - since > _TICK_SECONDS)
                    read = self._read_archive if discovery.COMPRESSED.search(name) else self._read
                    self.seen[name] = read(name, file, state)
                    return
            except _Rewritten:
                if not attempts_left:
                    raise

    def _read_archive(self, name: str, file: OpenFile, state: FileState) -> FileState:
        signature = _archive_signature(file)
        for known in self._before.values():
            if known.signature == signature:
                return replace(known, stamp=state.stamp, since=state.since, settled=state.settled)
        with unpacking.unpacked(file, name, self._scratch) as (text, fault):
            return self._read(name, text, replace(state, signature=signature, fault=fault))

    def _read(self, name: str, file: OpenFile, state: FileState) -> FileState:
        with unpacking.as_utf8(file, self._scratch) as text:
            is_utf8 = text is not file or file.read(0, 3) == codecs.BOM_UTF8
            return self._store(name, text, state, "utf-8" if is_utf8 else "")

    def _store(self, name: str, file: OpenFile, state: FileState, encoding: str) -> FileState:
        """Find the file's stream or begin a new one, and store the bytes that the stream lacks."""
        ends = (end for old in self._before.values() for end in (old.hole, old.hole + old.size))
        text = unpacking.skip_leading_nuls(file, ends)
        state = replace(state, size=text.size, hole=text.hole)
        if not text.opening:
            return state
        if not (stream := self._stream_of(name, text)):
            stream, text = self._trimmed_stream(name, text)
        if not stream:
            origin, text = self._origin_of(text)
            number = len(self.streams) + 1
            stream = Stream(number, self._place, self._log, name, origin=origin, encoding=encoding)
        state = replace(state, cut=text.size - state.size)
        if name == self._log:
            stream = replace(stream, inode=file.status.inode)
        while stream.length < text.size and (longer := self._extend(stream, text)):
            stream = longer
            self._progress(stream.length, text.size, name)
        return replace(state, stream=stream.number if stream.length else 0)

    def _stream_of(self, name: str, text: Content) -> Stream | None:
        """Return the stream that agrees with the file and shares the most bytes with it."""
        taken = {seen.stream for seen in self.seen.values()}

        def likelihood(stream: Stream) -> tuple[int, bool, int]:
            return min(stream.length, text.size), stream.number not in taken, stream.number

        for stream in sorted(self.streams.values(), key=likelihood, reverse=True):
            is_new_file = name == self._log and self._was_rotated(stream, text)
            if not is_new_file and matching.agrees(self._batches, stream, text):
                return stream
        return None

    def _trimmed_stream(self, name: str, text: Content) -> tuple[Stream | None, Content]:
        """If the file is the end of a stream, return that stream and the file with its start."""
        for number, cut in {(seen.stream, seen.cut) for seen in self._before.values() if seen.cut}:
            if stream := self.streams.get(number):
                whole = matching.with_start_restored(self._batches, stream, cut, text)
                if matching.agrees(self._batches, stream, whole):
                    return stream, whole
        # A search reads a whole stream, so only those that were being written are searched.
        likely = [self._before[file].stream for file in (name, self._log) if file in self._before]
        likely += sorted(self.streams, key=lambda number: self.streams[number].batch)[-1:]
        taken = {seen.stream for seen in self.seen.values()}
        for stream in filter(None, map(self.streams.get, dict.fromkeys(likely))):
            # In a flood of one error, a rotation may fall between two equal lines.
            min_lines = 2 if stream.number in taken else 1
            if cut := matching.find_trim_offset(self._batches, stream, text, min_lines):
                return stream, matching.with_start_restored(self._batches, stream, cut, text)
        return None, text

    def _was_rotated(self, stream: Stream, live: Content) -> bool:
        """Whether the stream has moved to a rotated file, and the live file only starts alike.

        If not, two files that agree are an original and its copy, as in the middle of a
        copytruncate.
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
        """Add the stream's next batch. Return None if the file has less than its size says."""
        blocks = text.blocks(stream.length, min(stream.length + BATCH_BYTES, text.size))
        length, lines, tail = raw_layer.compress(blocks, self._batches.draft)
        end, head = stream.length + length, text.opening
        # Read the samples again. If the file was truncated meanwhile, the batch mixes two streams.
        last = text.before(end)
        if (
            text.head(len(head)) != head
            or not last.endswith(tail)
            or len(last) < min(end, SAMPLE_BYTES)
            or (stream.length and digest(text.before(stream.length)) != stream.tail)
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
            head=digest(head[:end]),
            tail=digest(last),
            batch=self._batches.count() + 1,
            previous=stream.batch,
            modified=text.file.status.modified,
        )
        self._batches.add(asdict(longer))
        self.streams[stream.number] = longer
        self.new_bytes += length
        return longer

    # The index is only a cache, which saves reading every cursor and every archive again.

    def _load_index(self) -> None:
        indexed = 0
        with contextlib.suppress(ValueError, KeyError, TypeError):
            index = self._index.read()
            number, chain = index["reached"]
            if 0 < number <= self._batches.count() and self._batches[number].digest == chain:
                streams = {stream["number"]: Stream(**stream) for stream in index["streams"]}
                files = {
                    name: FileState(**state | {"stamp": Stamp(*state["stamp"])})
                    for name, state in index["files"].items()
                }
                # Take nothing from an index that is damaged in part.
                self.recognised = dict(index["recognised"])
                self.streams, self._before, indexed = streams, files, number
        for stream in map(Stream.from_batch, self._batches.after(indexed)):
            self.streams[stream.number] = stream

    @contextlib.contextmanager
    def saving_index(self) -> Iterator[None]:
        """Save the index when the block ends, even if it raises."""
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
    """Return the streams of a log in the raw layer."""
    return list(Collector(log, "", "", Path()).streams.values())


def _archive_signature(archive: OpenFile) -> str:
    # An archive ends in a checksum of all that it holds.
    size = archive.status.size
    return f"{size} {digest(archive.read(0, 32) + archive.read(size - 128, size))}"
