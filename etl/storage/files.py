"""A file in the data folder, as a Luigi target."""

import contextlib
import functools
import json
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from etl.core import observation
from etl.core.digests import digest, file_digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.storage import disk
from etl.storage.tabular import Tabular
from etl.storage.target import OnDisk, is_being_built

_SMALL_BYTES = 4096


class File(OnDisk, Tabular):
    """A file that can be rebuilt from the raw layer: staged data, a quarantine, a report."""

    @property
    def path(self) -> Path:
        """The file's path. While its task is building it, this is the path of the draft."""
        return self.draft if is_being_built(self) else self.published_path

    @property
    def published_path(self) -> Path:
        """The last good file, even while its task builds the next."""
        return self.location

    @functools.cached_property
    def draft(self) -> Path:
        # The name ends like the real one, since libraries choose a format by the suffix.
        return disk.scratch_folder() / f"{digest(self.key)[:16]}.tmp.{self.location.name}"

    def drafts(self) -> list[Path]:
        return [*super().drafts(), disk.draft_of(self.own_location)]

    def files(self) -> list[Path]:
        return [self._readable]

    @property
    def _readable(self) -> Path:
        return self.draft if is_being_built(self) and self.draft.exists() else self.published_path

    @property
    def is_report(self) -> bool:
        return self.key.startswith("reports/")

    def receipt(self) -> Receipt | None:
        receipt = self.stored_receipt()
        if receipt and (receipt.stored.get("pruned") or is_intact(self.location, receipt.stored)):
            return receipt
        return None

    def absence(self) -> str:
        if not self.location.exists():
            return "missing"
        return "file was altered" if self.stored_receipt() else "receipt is missing or damaged"

    def publish(self, receipt: Receipt) -> None:
        # The scratch folder may be on another disk.
        moved = Path(shutil.move(self.draft, disk.draft_of(self.own_location)))
        stored = describe(moved)
        # Flushing would cost more than the rest of a small task. Small files are hashed at every
        # check, so damage from a power cut is noticed.
        if stored["size"] > _SMALL_BYTES or not self.key.startswith("staged/"):
            disk.flush(moved)
        moved.replace(self.own_location)
        # A receipt lost to a power cut costs one rebuild, which is cheaper than flushing each.
        text = replace(receipt, digest=stored["sha256"], stored=stored).to_json()
        disk.write_atomically(self.receipt_path, text, durable=False)

    def discard(self) -> None:
        if self.is_own:
            self.receipt_path.unlink(missing_ok=True)

    def keep(self) -> None:
        """Exempt the file from pruning."""
        if self.is_own and self.is_prunable:
            self._kept.touch()

    @property
    def is_pruned(self) -> bool:
        return not self.location.exists() and self.exists()

    @property
    def is_prunable(self) -> bool:
        # Other staged files are small, and may be read to decide what is complete.
        is_bulk = self.key.startswith("staged/") and self.location.suffix == ".parquet"
        return is_bulk and self.location.exists() and not self._kept.exists()

    @property
    def _kept(self) -> Path:
        return self.location.with_name(f".{self.location.name}.keep")

    def prune(self) -> None:
        """Free the file and keep its receipt. It is built again when a consumer needs it."""
        if receipt := self.receipt():
            pruned = replace(receipt, stored={**receipt.stored, "pruned": True})
            disk.write_atomically(self.receipt_path, pruned.to_json())
            self.location.unlink(missing_ok=True)

    def require_written(self) -> None:
        if not self.draft.is_file():
            raise EtlError(f"build() did not write {self}. Write to the output's `path`.")

    def open(self, mode: str = "r") -> IO[Any]:
        """As `luigi.LocalTarget.open`, in UTF-8."""
        path = self._readable if mode.startswith("r") else self.draft
        return path.open(mode) if "b" in mode else path.open(mode, encoding="utf-8", newline="")

    def read_text(self) -> str:
        return self._readable.read_text(encoding="utf-8")

    def read_json(self) -> Any:
        return json.loads(self._readable.read_bytes())

    def write_text(self, text: str) -> None:
        self.draft.write_text(text, encoding="utf-8", newline="")

    def write_bytes(self, data: bytes) -> None:
        self.draft.write_bytes(data)

    def write_json(self, value: object) -> None:
        self.write_text(json.dumps(json_safe(value), indent=2, ensure_ascii=False) + "\n")

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def json_safe(value: object) -> Any:
    """Return a value in JSON's own types: dates and decimals as text, and NaN as None."""
    match value:
        case Mapping():
            return {str(key): json_safe(member) for key, member in value.items()}
        case list() | tuple():
            return list(map(json_safe, value))
        case float():
            return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def describe(path: Path) -> dict[str, Any]:
    """Return a file's size, time and hash, for `is_intact()`."""
    stat = path.stat()
    return {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "sha256": _sha256(path)}


def is_intact(path: Path, stored: dict[str, Any]) -> bool:
    """Whether a file matches its `describe()`. A large one is hashed only if its time differs."""
    with contextlib.suppress(FileNotFoundError, KeyError):
        stat = path.stat()
        if stat.st_size == stored["size"]:
            is_trusted = stat.st_size > _SMALL_BYTES and stat.st_mtime_ns == stored["mtime_ns"]
            return is_trusted or bool(_sha256(path) == stored["sha256"])
    return False


def _sha256(path: Path) -> str:
    # Tracking this read would cost more than hashing a small file, and it is never an input.
    with observation.untracked():
        return file_digest(path)
