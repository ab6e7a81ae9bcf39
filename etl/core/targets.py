"""Targets that carry receipts, and the plain file among them."""

import abc
import contextlib
import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import luigi

from etl.core import disk
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, file_digest
from etl.core.settings import data_dir

_SMALL_BYTES = 4096


class Target(luigi.Target):
    """An output that knows what it was built from."""

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """Names the target's lock. It does not change when the data folder moves."""

    @abc.abstractmethod
    def receipt(self) -> Receipt | None:
        """The receipt, if the data it describes is still there. Changes nothing."""

    @abc.abstractmethod
    def publish(self, receipt: Receipt) -> None:
        """Make what the task wrote current. Called once `build()` has succeeded."""

    def settle(self) -> None:
        """Wait for a write that a killed run left under way. Called with the lock held."""

    def discard(self) -> None:
        """Void the receipt, so that the next run builds this again. The data stays until then."""

    def drafts(self) -> list[Path]:
        """The temporary files that a killed build may leave."""
        return []

    def absence(self) -> str:
        """Why there is no receipt, in a few words."""
        return "missing"

    def exists(self) -> bool:
        return self.receipt() is not None

    @property
    def digest(self) -> str:
        """Changes whenever its content does. Empty if it is not built."""
        return receipt.digest if (receipt := self.receipt()) else ""

    @property
    def facts(self) -> dict[str, Any]:
        """What the task that built it recorded. Empty if it is not built."""
        return receipt.facts if (receipt := self.receipt()) else {}


class OnDisk(Target):
    """A target in the data folder, with its receipt in a hidden file beside it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.location = data_dir() / name

    @property
    def key(self) -> str:
        return self._name

    @functools.cached_property
    def draft(self) -> Path:
        """Where `build()` writes. The file takes its real name only if the build succeeds."""
        return disk.draft_of(self.location)

    @functools.cached_property
    def receipt_path(self) -> Path:
        return self.location.with_name(f".{self.location.name}.receipt")

    def drafts(self) -> list[Path]:
        return [self.draft, disk.draft_of(self.receipt_path)]

    def stored_receipt(self) -> Receipt | None:
        """The receipt as written, whatever has become of the data."""
        try:
            return Receipt.from_json(self.receipt_path.read_bytes(), self.key)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def __str__(self) -> str:
        return disk.shown(self.location)


class File(OnDisk):
    """A file that can be rebuilt from the raw layer: staged data, a quarantine, a report."""

    @property
    def path(self) -> Path:
        return self.location

    @property
    def is_report(self) -> bool:
        return self.key.startswith("reports/")

    def receipt(self) -> Receipt | None:
        receipt = self.stored_receipt()
        if receipt and (receipt.stored.get("pruned") or is_intact(self.path, receipt.stored)):
            return receipt
        return None

    def absence(self) -> str:
        if not self.location.exists():
            return "missing"
        return "file was altered" if self.stored_receipt() else "receipt is missing or damaged"

    def publish(self, receipt: Receipt) -> None:
        stored = describe(self._written())
        # Flushing costs more than the rest of a small task. Should a power cut damage a small
        # staged file, the next look at it finds that out.
        if stored["size"] > _SMALL_BYTES or not self.key.startswith("staged/"):
            disk.flush(self.draft)
        self.draft.replace(self.path)
        # A receipt lost to a power cut costs one rebuild, which is cheaper than flushing each.
        text = replace(receipt, digest=stored["sha256"], stored=stored).to_json()
        disk.write_atomically(self.receipt_path, text, durable=False)

    def discard(self) -> None:
        self.receipt_path.unlink(missing_ok=True)

    def keep(self) -> None:
        """Exempt the file from pruning."""
        if self.is_prunable:
            self._kept.touch()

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
            self.path.unlink(missing_ok=True)

    def _written(self) -> Path:
        if not self.draft.exists():
            raise EtlError(f"build() did not write {self}. Write to the output's `draft` path.")
        return self.draft

    def open(self, mode: str = "r") -> IO[Any]:
        """As `luigi.LocalTarget.open`, in UTF-8."""
        path = self.path if mode.startswith("r") else self.draft
        return path.open(mode) if "b" in mode else path.open(mode, encoding="utf-8", newline="")

    def read_text(self) -> str:
        return self.path.read_text(encoding="utf-8")

    def read_json(self) -> Any:
        return json.loads(self.path.read_bytes())

    def write_text(self, text: str) -> None:
        self.draft.write_text(text, encoding="utf-8", newline="")

    def write_bytes(self, data: bytes) -> None:
        self.draft.write_bytes(data)

    def write_json(self, value: object) -> None:
        self.write_text(json.dumps(plain(value), indent=2, ensure_ascii=False) + "\n")

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def plain(value: object) -> Any:
    """In JSON's own types: dates and decimals as text, and NaN as None."""
    match value:
        case Mapping():
            return {str(key): plain(member) for key, member in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case float():
            return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def describe(path: Path) -> dict[str, Any]:
    stat = path.stat()
    return {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "sha256": file_digest(path)}


def is_intact(path: Path, stored: dict[str, Any]) -> bool:
    """Whether the file is the one described. A large one is read only if its time has changed."""
    with contextlib.suppress(FileNotFoundError, KeyError):
        stat = path.stat()
        if stat.st_size == stored["size"]:
            is_trusted = stat.st_size > _SMALL_BYTES and stat.st_mtime_ns == stored["mtime_ns"]
            return is_trusted or bool(file_digest(path) == stored["sha256"])
    return False
