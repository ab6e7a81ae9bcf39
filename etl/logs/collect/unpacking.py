"""Reads a file's text: unpacks archives, converts UTF-16, and skips leading NULs."""

import bz2
import codecs
import contextlib
import functools
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etl.logs.collect.raw_layer import SAMPLE_BYTES
from etl.sources.folders import BLOCK, Local, OpenFile

# Logs shrink 10 to 300 times. An archive far past that would only fill the disk.
MAX_EXPANSION = 1000
_ALWAYS_ALLOWED_BYTES = 1 << 30
CUT_OFF = "is cut off"
_HEADER_BYTES = 10


@dataclass(frozen=True)
class Content:
    """A file's bytes after its leading NULs. Offsets count from the first such byte."""

    file: OpenFile
    # The number of leading NULs.
    hole: int

    @property
    def size(self) -> int:
        return self.file.status.size - self.hole

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        return self.file.blocks(self.hole + start, self.hole + end)

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.blocks(max(start, 0), end))

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, SAMPLE_BYTES))

    @functools.cached_property
    def opening(self) -> bytes:
        """The first bytes. They are read once, so a later truncation does not change them."""
        return self.head(self.size)

    def before(self, offset: int) -> bytes:
        """Return the sample that ends at this offset."""
        return self.read(offset - SAMPLE_BYTES, offset)


def skip_leading_nuls(file: OpenFile, likely_ends: Iterable[int]) -> Content:
    """Return the file without the NULs that logrotate's copytruncate can leave at its start.

    A writer that keeps its offset leaves as many NULs as the log was long. `likely_ends` are the
    earlier sizes of the log. Trying them first saves downloading all the NULs.
    """
    size, hole = file.status.size, 0
    if file.read(0, 1) == b"\0":
        for end in sorted(
            {end for end in likely_ends if SAMPLE_BYTES <= end <= size}, reverse=True
        ):
            if not file.read(end - SAMPLE_BYTES, end).strip(b"\0"):
                hole = end
                break
        step = SAMPLE_BYTES
        while block := file.read(hole, min(hole + step, size)):
            rest = block.lstrip(b"\0")
            hole += len(block) - len(rest)
            if rest:
                break
            step = min(2 * step, 8 * BLOCK)
    return Content(file, hole)


@contextlib.contextmanager
def as_utf8(file: OpenFile, scratch: Path) -> Iterator[OpenFile]:
    """Yield the file itself, or a UTF-8 copy if it is UTF-16, as PowerShell writes it.

    Half a character at the end is left for the next run.
    """
    if file.read(0, 2) not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        yield file
        return
    decoder, text = codecs.getincrementaldecoder("utf-16")("replace"), scratch / "utf8"
    with text.open("wb") as copy:
        copy.writelines(
            decoder.decode(block).encode() for block in file.blocks(0, file.status.size)
        )
    with Local().open(str(text)) as plain:
        yield OpenFile(file.status._replace(size=plain.status.size), plain.blocks)


@contextlib.contextmanager
def _open_zip(path: Path) -> Iterator[Any]:
    # A zip file's list of members is written last, so a half-written one is no zip file yet.
    if not zipfile.is_zipfile(path):
        raise EOFError
    with zipfile.ZipFile(path) as archive:
        if len(members := archive.infolist()) != 1:
            raise _NotOneFile
        with archive.open(members[0]) as member:
            yield member


@contextlib.contextmanager
def _open_zstd(path: Path) -> Iterator[Any]:
    import pyarrow

    try:
        with pyarrow.input_stream(path, "zstd") as stream:
            yield stream
    except OSError as error:
        raise EOFError if "Truncated" in str(error) else error from None


class _NotOneFile(Exception):
    pass


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": _open_zstd,
}


@contextlib.contextmanager
def unpacked(archive: OpenFile, name: str, scratch: Path) -> Iterator[tuple[OpenFile, str]]:
    """Download and unpack an archive. Yield what can be read of it, and its fault or ""."""
    copy, text = scratch / "archive", scratch / "unpacked"
    with copy.open("wb") as file:
        file.writelines(archive.blocks(0, archive.status.size))
    size, fault = 0, ""
    limit = max(_ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.status.size)
    try:
        with text.open("wb") as file, _OPENERS[Path(name).suffix.lower()](copy) as reader:
            while size <= limit and (block := reader.read1(BLOCK)):
                size += file.write(block)
        if size > limit:
            size, fault = 0, f"unpacks to over 1 GiB and {MAX_EXPANSION:,} times its size"
    except EOFError:
        fault = CUT_OFF
    except _NotOneFile:
        fault = "should hold exactly one file"
    # zipfile raises RuntimeError for a password or an unknown method.
    except (OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
        if getattr(error, "errno", None):
            raise
        # Unlike the start of a cut-off archive, nothing in a corrupt one can be trusted.
        size = 0
        fault = CUT_OFF if archive.status.size < _HEADER_BYTES else "is damaged"
    with Local().open(str(text)) as plain:
        yield OpenFile(archive.status._replace(size=size), plain.blocks), fault
