"""The raw layer: data as received, only ever added to."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from etl.core import disk, run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, digest, file_digest, require_format
from etl.core.targets import File, OnDisk, describe, is_intact

BATCH_FORMAT = 1


def _timestamp(moment: datetime) -> str:
    return moment.strftime("%Y%m%dT%H%M%S.%fZ")


class Raw(File):
    """A folder with every edition of one source file. `path` is the current edition."""

    def __init__(
        self, name: str, suffix: str, content_digest: Callable[[Path], str] = file_digest
    ) -> None:
        super().__init__(name)
        self._suffix = suffix
        self._content_digest = content_digest

    @property
    def path(self) -> Path:
        receipt = self.stored_receipt()
        if receipt is None:
            raise EtlError(f"{self} has not been fetched yet.")
        return self._edition(receipt)

    @functools.cached_property
    def draft(self) -> Path:
        return self.location / ".edition.tmp"

    @property
    def partial(self) -> Path:
        """Where a download may rest between runs, to be resumed."""
        return self.location / ".partial"

    @functools.cached_property
    def receipt_path(self) -> Path:
        return self.location / ".receipt"

    def receipt(self) -> Receipt | None:
        receipt = self.stored_receipt()
        return receipt if receipt and is_intact(self._edition(receipt), receipt.stored) else None

    def editions(self) -> list[Path]:
        """Every edition, oldest first."""
        return sorted(self.location.glob("[0-9]*Z-*"))

    @staticmethod
    def added_at(edition: Path) -> datetime:
        return datetime.fromisoformat(edition.name.partition("-")[0])

    def absence(self) -> str:
        return "edition is missing or was altered" if self.stored_receipt() else "missing"

    def publish(self, receipt: Receipt) -> None:
        """Add the draft as an edition if its content is new. With no draft, the current stands."""
        current = self.receipt()
        if current and not self.draft.exists():
            content = current.digest
        else:
            content = self._content_digest(self._written())
            current = self._unless_damaged()
        if current and current.digest == content:
            stored = current.stored
        else:
            stored = self._add_edition(receipt)
        text = replace(receipt, digest=content, stored=stored).to_json()
        disk.write_atomically(self.receipt_path, text)

    def _unless_damaged(self) -> Receipt | None:
        """The current receipt. An edition that no longer matches it is set aside, not deleted."""
        receipt = self.stored_receipt()
        if receipt is None or not (edition := self._edition(receipt)).is_file():
            return None
        if file_digest(edition) == receipt.stored.get("sha256"):
            return receipt
        edition.replace(edition.with_name(f"damaged-{edition.name}"))
        return None

    def _add_edition(self, receipt: Receipt) -> dict[str, Any]:
        stored = describe(self.draft)
        # The very same bytes are here already if a run was killed before it wrote the receipt.
        for path in self.editions()[-1:]:
            if file_digest(path) == stored["sha256"]:
                return {**describe(path), "edition": path.name}
        suffix = receipt.facts.get("suffix", self._suffix)
        name = f"{_timestamp(receipt.built_at)}-{stored['sha256'][:12]}{suffix}"
        disk.flush(self.draft)
        self.draft.replace(self.location / name)
        return {**stored, "edition": name}

    def _edition(self, receipt: Receipt) -> Path:
        return self.location / str(receipt.stored.get("edition"))


@dataclass(frozen=True)
class Batch:
    number: int
    path: Path
    added_at: datetime
    # Where the source had got to, and whatever else the fetch wants to know next time.
    cursor: dict[str, Any]
    # Covers this batch and all before it.
    digest: str
    sha256: str
    # Of its own format, as `Batches` had it when the batch was added.
    version: int


class Batches(OnDisk):
    """A folder of immutable batches, numbered from 1, each with the cursor that follows it.

    A batch exists once its manifest does, so data and cursor appear in one step. `version` is that
    of the batches' own format: it is stored with each, and a later one is refused. None reads any.
    """

    # Luigi takes whatever it can iterate over for a list of targets.
    __iter__ = None

    def __init__(self, name: str, suffix: str, version: int | None = None) -> None:
        super().__init__(name)
        self._suffix = suffix
        self._version = version

    @property
    def digest(self) -> str:
        # Not the receipt's: a fetch that failed may have added batches.
        return last.digest if (last := self.last()) else ""

    @functools.cached_property
    def draft(self) -> Path:
        """Where the next batch is written, before `add()`."""
        return self.location / ".batch.tmp"

    @functools.cached_property
    def receipt_path(self) -> Path:
        return self.location / ".receipt"

    def add(self, cursor: dict[str, Any]) -> Batch:
        """Commit the draft as the next batch. It stays, even if the task fails later."""
        if "format" in cursor:
            raise EtlError('A cursor cannot have the key "format", which holds its version.')
        cursor = {"format": self._version or 1, **cursor}
        last = self.last()
        number = last.number + 1 if last else 1
        added_at = run.current().now()
        # A run killed before the manifest leaves a data file that is no batch.
        for orphan in self.location.glob(f"{number:08}-*"):
            orphan.unlink()
        name = f"{number:08}-{_timestamp(added_at)}{self._suffix}"
        sha256 = file_digest(self.draft)
        disk.flush(self.draft)
        self.draft.replace(self.location / name)
        manifest = {
            "format": BATCH_FORMAT,
            "file": name,
            "added_at": added_at.isoformat(),
            "sha256": sha256,
            "digest": digest([last and last.digest, sha256, cursor]),
            "cursor": cursor,
        }
        disk.write_atomically(self._manifest(number), json.dumps(manifest))
        return self[number]

    def count(self) -> int:
        names = (path.name for path in self.location.glob("*.batch"))
        return max((int(name[:8]) for name in names if re.match(r"\d{8}\.", name)), default=0)

    def last(self) -> Batch | None:
        return self[number] if (number := self.count()) else None

    def after(self, number: int = 0) -> list[Batch]:
        """The batches that follow batch `number`, oldest first."""
        return [self[later] for later in range(number + 1, self.count() + 1)]

    def __getitem__(self, number: int) -> Batch:
        path = self._manifest(number)
        try:
            manifest = json.loads(path.read_bytes())
            require_format(manifest["format"], BATCH_FORMAT, path)
            version = manifest["cursor"].pop("format", 1)
            require_format(version, self._version or version, path)
            added_at = datetime.fromisoformat(manifest["added_at"])
            data = (self.location / manifest["file"]).resolve(strict=True)
            cursor, chain, sha256 = (manifest[key] for key in ("cursor", "digest", "sha256"))
            return Batch(number, data, added_at, cursor, chain, sha256, version)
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
        stored = {"batches": last.number if last else 0}
        text = replace(receipt, digest=last.digest if last else "empty", stored=stored).to_json()
        disk.write_atomically(self.receipt_path, text, durable=False)

    def _manifest(self, number: int) -> Path:
        return self.location / f"{number:08}.batch"
