"""Stores the batches of an incremental source in the raw layer. A batch never changes."""

import fnmatch
import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from etl.core import parquet_pages, run
from etl.core.digests import digest, file_digest
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt, require_format
from etl.storage import disk
from etl.storage.raw import timestamp
from etl.storage.state import StateFile
from etl.storage.tabular import Tabular
from etl.storage.target import OnDisk

FORMAT = 2


@dataclass(frozen=True)
class Batch:
    """What a source sent in one run, as a file that never changes."""

    number: int
    path: Path
    added_at: datetime
    # Where the source had got to, and whatever else the fetch wants to know next time.
    cursor: dict[str, Any]
    # A digest of this batch and all before it.
    digest: str
    sha256: str
    # The `version` that `Batches` had when this batch was added.
    version: int
    # Whether it holds all that the source had, so that what it lacks is gone.
    complete: bool = False
    # The columns that identify its rows, if its source has a key.
    key: tuple[str, ...] = ()
    # If it is one file of a folder: its name there, and the batches of its earlier versions.
    source_file: str | None = None
    replaces: tuple[int, ...] = ()

    @property
    def skip_mark(self) -> Path:
        """The file that an operator creates to make loads skip this batch."""
        return self.path.with_name(f"{self.number:08}.skip")


class Batches(OnDisk, Tabular):
    """A folder of immutable batches, numbered from 1, each with the cursor that follows it.

    A batch exists once its manifest does, so its data and its cursor appear in one step. `version`
    is the version of the format of the batches' content. It is stored with each batch, and a batch
    of a later version is refused. With None, any version is read.
    """

    # Luigi takes whatever it can iterate over for a list of targets.
    __iter__ = None
    is_folder = True

    def __init__(self, name: str, suffix: str, version: int | None = None) -> None:
        super().__init__(name)
        self._suffix = suffix
        self._version = version
        self._last_added = 0

    @property
    def digest(self) -> str:
        # Not taken from the receipt, because a fetch that failed may have added batches.
        return last.digest if (last := self.last()) else ""

    @functools.cached_property
    def draft(self) -> Path:
        """Where the next batch is written, before `add()`."""
        return self.own_location / ".batch.tmp"

    def add(
        self,
        cursor: dict[str, Any],
        *,
        complete: bool = False,
        key: Sequence[str] = (),
        source_file: str | None = None,
        replaces: Sequence[int] = (),
    ) -> Batch:
        """Commit the draft as the next batch. It stays, even if the task fails later.

        `complete` says that the batch holds all of the source, and not only what is new. `key`
        names the columns that identify a row, and is the default `primary_key` of a load. A
        complete batch with a key supersedes all earlier ones. If the batch is one file of a folder,
        `source_file` is its name, and `replaces` has the numbers of the batches with its earlier
        versions.
        """
        if not isinstance(cursor, dict):
            raise EtlError('A cursor is a dict of JSON values, such as {"id": 7}.')
        if "format" in cursor:
            raise EtlError('A cursor cannot have the key "format", which holds its version.')
        parquet_pages.require_sound(self.draft)
        cursor = {"format": self._version or 1, **cursor}
        # Avoid listing the folder for each batch, which would get slower as it grows.
        is_known = self._is_last(self._last_added)
        names = [] if is_known else self._names()
        held = self._last_added if is_known else _highest_number(names)
        last = self[held] if held else None
        number = held + 1
        added_at = run.current().now()
        # A run that was killed before it wrote the manifest has left a data file behind.
        for orphan in fnmatch.filter(names, f"{number:08}-*"):
            (self.location / orphan).unlink()
        name = f"{number:08}-{timestamp(added_at)}{self._suffix or _name_suffix(source_file)}"
        of_file = {"source_file": source_file, "replaces": list(replaces)} if source_file else {}
        sha256 = file_digest(self.draft)
        disk.flush(self.draft)
        self.draft.replace(self.location / name)
        manifest = {
            "format": FORMAT,
            "file": name,
            "added_at": added_at.isoformat(),
            "sha256": sha256,
            "digest": digest(
                [last and last.digest, sha256, cursor, complete, *key, *of_file.values()]
            ),
            "complete": complete,
            "key": list(key),
            "cursor": cursor,
            **of_file,
        }
        disk.write_atomically(self._manifest(number), json.dumps(manifest))
        self._last_added = number
        return self[number]

    def set_aside(self) -> None:
        """Move the batches to a folder with a dated name, and start empty. Only once in a run."""
        kept = self.location.with_name(f"{self.location.name}-before-{timestamp(run.started())}")
        if self.count() and not kept.exists():
            self.location.rename(kept)
            self.location.mkdir()
            log.info("kept      the earlier batches in %s", disk.shown(kept))

    @property
    def source(self) -> StateFile:
        """The file with the digest of the `source_id()` that the batches belong to."""
        return StateFile(self.location / ".source", 1, durable=True)

    @property
    def file_index(self) -> StateFile:
        """The file with what is known of the source's files, if the source is a folder."""
        return StateFile(self.location / ".files", 1)

    def are_files(self) -> bool:
        """Whether the source is a folder, and each batch one of its files."""
        last = self.last()
        return last.source_file is not None if last else self.file_index.path.exists()

    def removed_files(self) -> dict[str, str | None] | None:
        """The files that the folder no longer had when it was last listed.

        Each comes with the name of a copy that the folder did have, if any. Without an index of
        the folder, nothing is known, and the result is None.
        """
        index = self.file_index.read()
        return dict.fromkeys(index.get("removed", ())) | index.get("copies", {}) if index else None

    def count(self) -> int:
        # Try the receipt's count first, since listing a large folder is slow.
        receipt = self.stored_receipt()
        number: int = receipt.stored.get("batches", 0) if receipt else 0
        return number if self._is_last(number) else _highest_number(self._names())

    def _is_last(self, number: int) -> bool:
        is_batch = number > 0 and self._manifest(number).exists()
        return is_batch and not self._manifest(number + 1).exists()

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.location)  # noqa: PTH208
        except FileNotFoundError:
            return []

    def files(self) -> list[Path]:
        return [batch.path for batch in current(self.after()) if not batch.skip_mark.exists()]

    def skipped(self) -> list[int]:
        """The numbers of the batches that have a skip mark."""
        marked = (int(name[:8]) for name in fnmatch.filter(self._names(), f"{'[0-9]' * 8}.skip"))
        return [number for number in marked if self._manifest(number).exists()]

    def last(self) -> Batch | None:
        return self[number] if (number := self.count()) else None

    def after(self, number: int = 0) -> list[Batch]:
        """The batches that follow batch `number`, oldest first."""
        return [self[later] for later in range(number + 1, self.count() + 1)]

    def __getitem__(self, number: int) -> Batch:
        path = self._manifest(number)
        try:
            manifest = json.loads(path.read_bytes())
            require_format(manifest["format"], FORMAT, path)
            version = manifest["cursor"].pop("format", 1)
            require_format(version, self._version or version, path)
            return Batch(
                number=number,
                path=(self.location / manifest["file"]).resolve(strict=True),
                added_at=datetime.fromisoformat(manifest["added_at"]),
                cursor=manifest["cursor"],
                digest=manifest["digest"],
                sha256=manifest["sha256"],
                version=version,
                complete=manifest.get("complete", False),
                key=tuple(manifest.get("key", ())),
                source_file=manifest.get("source_file"),
                replaces=tuple(manifest.get("replaces", ())),
            )
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise EtlError(
                f"Batch {number} in {self} is missing or damaged. Restore it from a backup, "
                "or move the folder away to fetch again all that the source still has."
            ) from None

    def receipt(self) -> Receipt | None:
        receipt = self.stored_receipt()
        if receipt is None:
            return None
        count = receipt.stored.get("batches", 0)
        grown = self._manifest(count + 1).exists()
        return None if grown or (count and not self._manifest(count).exists()) else receipt

    def publish(self, receipt: Receipt) -> None:
        last = self.last()
        stored = {"batches": last.number if last else 0, "suffix": self._suffix}
        text = replace(receipt, digest=last.digest if last else "empty", stored=stored).to_json()
        disk.write_atomically(self.receipt_path, text, durable=False)

    def _manifest(self, number: int) -> Path:
        return self.location / f"{number:08}.batch"


def current(batches: Sequence[Batch]) -> list[Batch]:
    """Return those of one source's batches that no other replaces."""
    replaced = {number for batch in batches for number in batch.replaces}
    return [batch for batch in batches if batch.number not in replaced]


def _name_suffix(source_file: str | None) -> str:
    """Return a source file's name as the end of its batch's name, so that people can find it."""
    name = re.sub(r"[^a-z0-9.-]+", "_", (source_file or "").rpartition("/")[2].lower())[-60:]
    # Those endings are for manifests and drafts.
    return name and "-" + re.sub(r"\.(batch|tmp)", r"_\1", name)


def _highest_number(names: list[str]) -> int:
    return int(max(fnmatch.filter(names, f"{'[0-9]' * 8}.batch"), default="0")[:8])
