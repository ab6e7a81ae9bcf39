"""The records of a read that is under way, kept in state/ so that a later run can finish it."""

import os
import shutil
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from etl.core.errors import EtlError
from etl.storage import disk
from etl.storage.state import StateFile

FORMAT = 1
MAX_RECORD_BYTES = 16 << 20


@dataclass(frozen=True)
class Extent:
    """How much of the file counts. A kill or a power cut may leave more, or less."""

    size: int = 0
    checksum: int = 0
    records: int = 0


@dataclass
class Progress:
    # A digest of what is asked, and of the batches that the read follows.
    scope: str
    # In Unix time: the start by our clock and by the server's, and the last page.
    began_at: float
    began_on_server_at: float | None = None
    paused_at: float = 0
    was_throttled: bool = False
    pages: int = 0
    extent: Extent = field(default_factory=Extent)
    # Of the listings that are finished: the last one's name, how many were found and how many
    # not, and the sum of the totals that they advertised throughout.
    done: str | None = None
    found: int = 0
    not_found: int = 0
    advertised: int = 0
    has_several_pages: bool = False
    # Whether a reply had errors beside its records, so that others may be missing.
    has_errors: bool = False
    # Whether all is being read a second time, to see that what is missing is really gone.
    is_confirming: bool = False
    # Of the listing under way: its name, where its records start, its next page, and its totals.
    current: str | None = None
    start: Extent = field(default_factory=Extent)
    position: dict[str, Any] | None = None
    totals: list[int | None] = field(default_factory=list)


class Spool:
    """One JSON record to a line, and the `progress` that they stand for."""

    def __init__(self, folder: Path, fresh: Progress) -> None:
        self.path = folder / "records.jsonl"
        self._state = StateFile(folder / "progress.json", FORMAT)
        self.progress = self._earlier(fresh.scope) or fresh

    def add(self, lines: bytes, records: int) -> None:
        """They count once `save()` has been called."""
        data, extent = lines + b"\n" if records else b"", self.progress.extent
        if len(data) > MAX_RECORD_BYTES and max(map(len, data.split(b"\n"))) > MAX_RECORD_BYTES:
            raise EtlError(f"A record is larger than the limit of {MAX_RECORD_BYTES:,} bytes.")
        disk.make_folder(self.path.parent)
        with self.path.open("ab") as file:
            file.truncate(extent.size)
            file.write(data)
        checksum = zlib.crc32(data, extent.checksum)
        self.progress.extent = Extent(extent.size + len(data), checksum, extent.records + records)

    def save(self) -> None:
        extents = {name: vars(getattr(self.progress, name)) for name in ("extent", "start")}
        self._state.write(**vars(self.progress) | extents)

    def discard(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)

    def _earlier(self, scope: str) -> Progress | None:
        stored = self._state.read()
        if stored.get("scope") != scope or not self.path.exists():
            return None
        extent, start = Extent(**stored["extent"]), Extent(**stored["start"])
        os.truncate(self.path, extent.size)
        checksum = 0
        with self.path.open("rb") as file:
            while chunk := file.read(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
        if checksum != extent.checksum:
            return None
        return replace(Progress(**stored), extent=extent, start=start)
