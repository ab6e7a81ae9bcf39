"""What a file holds once it is unpacked, in UTF-8, and rid of copytruncate's NULs."""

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

from etl.logs.collect.raw_layer import PROBE
from etl.sources.folders import BLOCK, Local, OpenFile

# Logs shrink 10 to 300 times. An archive far past that would only fill the disk.
MAX_EXPANSION = 1000
_ALWAYS_UNPACKED = 1 << 30
CUT_OFF = "is cut off"
_HEADER_BYTES = 10


@dataclass(frozen=True)
class Content:
    file: OpenFile
    # The number of leading NULs, which no offset here counts.
    hole: int

    @property
    def size(self) -> int:
        return self.file.status.size - self.hole

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        return self.file.blocks(self.hole + start, self.hole + end)

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.blocks(max(start, 0), end))

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, PROBE))

    @functools.cached_property
    def opening(self) -> bytes:
        """Its first bytes, as they were at the first look."""
        return self.head(self.size)

    def before(self, offset: int) -> bytes:
        return self.read(offset - PROBE, offset)


def past_hole(file: OpenFile, likely_ends: Iterable[int]) -> Content:
    """A writer that keeps its offset leaves as many NULs as the log was long: a likely end."""
    size, hole = file.status.size, 0
    if file.read(0, 1) == b"\0":
        for end in sorted({end for end in likely_ends if PROBE <= end <= size}, reverse=True):
            if not file.read(end - PROBE, end).strip(b"\0"):
                hole = end
                break
        step = PROBE
        while block := file.read(hole, min(hole + step, size)):
            hole += len(block) - len(rest := block.lstrip(b"\0"))
            if rest:
                break
            step = min(2 * step, 8 * BLOCK)
    return Content(file, hole)


@contextlib.contextmanager
def in_utf8(file: OpenFile, scratch: Path) -> Iterator[OpenFile]:
    """PowerShell redirects output in UTF-16. Half a character at the end is left for next time."""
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
    # Its list of members is written last.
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
    """Download an archive. Yields what can be read of it, and any fault that it has."""
    copy, text = scratch / "archive", scratch / "unpacked"
    with copy.open("wb") as file:
        file.writelines(archive.blocks(0, archive.status.size))
    size, fault = 0, ""
    limit = max(_ALWAYS_UNPACKED, MAX_EXPANSION * archive.status.size)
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
        size, fault = 0, CUT_OFF if archive.status.size < _HEADER_BYTES else "is damaged"
    with Local().open(str(text)) as plain:
        yield OpenFile(archive.status._replace(size=size), plain.blocks), fault
