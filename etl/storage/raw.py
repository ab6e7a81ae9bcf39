"""Stores the editions of a source's file in the raw layer. An edition never changes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from etl.core import run
from etl.core.digests import digest, file_digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.storage import disk, run_notes
from etl.storage.files import File, describe, is_intact

_LARGE_BYTES = 10_000_000


def timestamp(moment: datetime) -> str:
    return moment.strftime("%Y%m%dT%H%M%S.%fZ")


class Raw(File):
    """A folder with every edition of one source file. `path` is the current edition."""

    is_folder = True

    def __init__(
        self, name: str, suffix: str, content_digest: Callable[[Path], str] = file_digest
    ) -> None:
        super().__init__(name)
        self._suffix = suffix
        self._content_digest = content_digest

    @property
    def published_path(self) -> Path:
        receipt = self.stored_receipt()
        if receipt is None:
            raise EtlError(f"{self} has not been fetched yet.")
        return self._edition(receipt)

    @functools.cached_property
    def draft(self) -> Path:
        return self.own_location / ".edition.tmp"

    @property
    def partial(self) -> Path:
        """The path of an unfinished download, which a later run can resume."""
        return self.location / ".partial"

    def receipt(self) -> Receipt | None:
        receipt = self.stored_receipt()
        return receipt if receipt and is_intact(self._edition(receipt), receipt.stored) else None

    def stored_receipt(self) -> Receipt | None:
        if run.is_offline() and (chosen := run_notes.recall(self._fallback_key)):
            return Receipt.from_json(chosen[0], self.key)
        return super().stored_receipt()

    def note_loaded(self, table: str, receipt: Receipt) -> None:
        """Remember that this edition has passed all checks on its way into a table."""
        if not self.is_own:
            return
        with disk.lock(f"loaded {self.key}"):
            note = self.location / ".loaded" / digest(table)
            disk.write_atomically(note, receipt.to_json(), durable=False)

    def last_loaded(self) -> dict[Path, Receipt]:
        """The editions that tables were last loaded from, oldest first."""
        notes = (self.location / ".loaded").glob("[!.]*")
        receipts = filter(None, (Receipt.from_json(note.read_bytes(), note) for note in notes))
        return {self._edition(r): r for r in sorted(receipts, key=lambda r: r.built_at)}

    def use_last_loaded(self) -> bool:
        """Make the last edition that loaded current for this offline run. False if none differs."""
        earlier = [receipt for path, receipt in self.last_loaded().items() if path != self.path]
        if not earlier or run_notes.recall(self._fallback_key):
            return False
        run_notes.record(self._fallback_key, [earlier[-1].to_json()])
        return True

    @property
    def _fallback_key(self) -> str:
        return f"edition of {self.key} for {run.started()}"

    def editions(self) -> list[Path]:
        """Every edition, oldest first."""
        return sorted(self.location.glob("[0-9]*Z-*"))

    def has_edition(self, sha256: str) -> bool:
        return any(f"Z-{sha256[:12]}" in path.name for path in self.editions())

    @staticmethod
    def added_at(edition: Path) -> datetime:
        return datetime.fromisoformat(edition.name.partition("-")[0])

    def absence(self) -> str:
        return "edition is missing or was altered" if self.stored_receipt() else "missing"

    def require_written(self) -> None:
        if not self.exists():
            super().require_written()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Hash and flush a large draft in other threads, while a block that only reads it runs."""
        with ThreadPoolExecutor(2) as threads:
            # The digest is remembered, and a second flush finds nothing left to write.
            steps = (file_digest, disk.flush) if self.draft.stat().st_size > _LARGE_BYTES else ()
            started = [threads.submit(step, self.draft) for step in steps]
            yield
        for step in started:
            step.result()

    def publish(self, receipt: Receipt) -> None:
        """Add the draft as an edition if its content is new. With no draft, keep the edition."""
        current = self.receipt()
        if current and not self.draft.exists():
            content = current.digest
        else:
            content = self._content_digest(self.draft)
            current = self._unless_damaged()
        if current and current.digest == content:
            stored = current.stored
        else:
            stored = self._add_edition(receipt)
        text = replace(receipt, digest=content, stored={**stored, "suffix": self._suffix}).to_json()
        disk.write_atomically(self.receipt_path, text)

    def _unless_damaged(self) -> Receipt | None:
        """Return the current receipt. If its edition is damaged, rename that and return None."""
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
        name = f"{timestamp(receipt.built_at)}-{stored['sha256'][:12]}{suffix}"
        disk.flush(self.draft)
        self.draft.replace(self.location / name)
        return {**stored, "edition": name}

    def _edition(self, receipt: Receipt) -> Path:
        return self.location / str(receipt.stored.get("edition"))
