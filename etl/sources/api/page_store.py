"""Keeps the records of an unfinished read in state/, so that a later run can resume it."""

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
    """The valid part of the records' file. A kill or a power cut may leave more or less there."""

    size: int = 0
    checksum: int = 0
    records: int = 0


@dataclass
class Progress:
    """How far a read has got. A read has one list, or one for each parent record."""

    # A digest of what is asked, and of the batches that the read follows.
    scope: str
    # When the read began, by our clock and by the server's. All times are Unix times.
    began_at: float
    began_on_server_at: float | None = None
    # When the last page arrived.
    paused_at: float = 0
    # Whether a rate limit stopped the read.
    was_throttled: bool = False
    pages: int = 0
    extent: Extent = field(default_factory=Extent)
    # The sort key of the last finished list.
    done: str | None = None
    # How many finished lists existed, and how many answered 404.
    found: int = 0
    not_found: int = 0
    # The sum of their advertised totals, without any total that changed during the read.
    advertised: int = 0
    has_several_pages: bool = False
    # Whether a reply had errors beside its records, so that other records may be missing.
    has_errors: bool = False
    # Whether this is the second read, which confirms that missing records are really deleted.
    is_confirming: bool = False
    # The unfinished list: its sort key, where its records start, its next page, and its totals.
    current: str | None = None
    start: Extent = field(default_factory=Extent)
    position: dict[str, Any] | None = None
    totals: list[int | None] = field(default_factory=list)


class PageStore:
    """A JSON Lines file of records, and the `progress` of the read that fetched them."""

    def __init__(self, folder: Path, fresh: Progress) -> None:
        self.path = folder / "records.jsonl"
        self._state = StateFile(folder / "progress.json", FORMAT)
        self.progress = self._saved_progress(fresh.scope) or fresh

    def add(self, lines: bytes, records: int) -> None:
        """Append records. They survive the run only once `save()` has been called."""
        data = lines + b"\n" if records else b""
        extent = self.progress.extent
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

    def _saved_progress(self, scope: str) -> Progress | None:
        """Return an earlier run's progress, if it has this scope and its records are intact."""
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
