"""Targets that carry receipts."""

import abc
import contextlib
import copy
import functools
import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import luigi

from etl.core import environment, observation
from etl.core.digests import digest
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.storage import disk

_being_built: set[Hashable] = set()


class Target(luigi.Target):
    """An output that knows what it was built from."""

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """The name of the target and of its lock. It stays the same if the data folder moves."""

    @abc.abstractmethod
    def receipt(self) -> Receipt | None:
        """Return the receipt, if the data that it describes is still there. Changes nothing."""

    @property
    def place(self) -> Hashable:
        """A value that is equal for two targets if writing one would overwrite the other."""
        return self.key

    def wait_for_writes(self) -> None:
        """Wait for a write that a killed run left under way. Called with the lock held."""

    def discard(self) -> None:
        """Void the receipt, so that the next run builds this again. The data stays until then."""

    def drafts(self) -> list[Path]:
        """The temporary files that a killed build may leave."""
        return []

    def absence(self) -> str:
        """Why there is no receipt, in a few words."""
        return "missing"

    # In an environment, a target is read from production until it has been built there.

    @property
    def is_own(self) -> bool:
        """False if this run is in an environment, and reads production's output here."""
        return True

    def production_receipt(self) -> Receipt | None:
        """The receipt of production's output, even if an environment's own hides that."""
        return self.receipt()

    def prepare_own(self) -> None:
        """Called in an environment before each build."""

    def drop_own(self) -> None:
        """Remove an environment's output, so that production's is read again."""

    def exists(self) -> bool:
        return self.receipt() is not None

    @property
    def digest(self) -> str:
        """A hash that changes whenever the content does. Empty if the target is not built."""
        return receipt.digest if (receipt := self.receipt()) else ""

    @property
    def facts(self) -> dict[str, Any]:
        """What the task that built it recorded. Empty if it is not built."""
        facts = receipt.facts if (receipt := self.receipt()) else {}
        if is_being_built(self) or not observation.is_recording():
            return facts
        # Facts can change while the content stays the same, so they are inputs of their own.
        return _WatchedFacts(facts, lambda key: self._note_fact_read(key, fact_digest(facts, key)))

    @abc.abstractmethod
    def _note_fact_read(self, key: str | None, found: str) -> None:
        """Record that a build has read a fact. `key` is None if it read them all."""


class _WatchedFacts(dict[str, Any]):
    """A dict of facts that reports which keys are read."""

    def __init__(self, facts: dict[str, Any], note: Callable[[str | None], None]) -> None:
        super().__init__(facts)
        self._note = note

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._note(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _whole(self) -> dict[str, Any]:
        self._note(None)
        return dict(super().items())

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __repr__(self) -> str:
        return repr(self._whole())

    def keys(self) -> Any:
        return self._whole().keys()

    def values(self) -> Any:
        return self._whole().values()

    def items(self) -> Any:
        return self._whole().items()


def fact_digest(facts: dict[str, Any], key: str | None) -> str:
    return digest(facts if key is None else [key in facts, facts.get(key)])


def describe_fact(key: str | None, target: str) -> str:
    return f"facts of {target}" if key is None else f"fact {key} of {target}"


class OnDisk(Target):
    """A target in the data folder, with its receipt in a hidden file beside it or in it."""

    is_folder: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self._name = name
        self._production = data_dir() / name
        # Where this run writes it: in an environment, a path in the environment's folder.
        self.own_location = environment.own_path(self._production)

    @property
    def is_own(self) -> bool:
        return self.own_location is self._production or self.own_location.exists()

    @property
    def location(self) -> Path:
        """Where it is read."""
        return self.own_location if self.is_own else self._production

    def production_receipt(self) -> Receipt | None:
        production = copy.copy(self)
        production.own_location = self._production
        return production.receipt()

    def prepare_own(self) -> None:
        """Start the environment's folder as a copy of production's, since a build adds to it."""
        if self.is_folder:
            self.drop_own()
            draft = disk.draft_of(self.own_location)
            shutil.rmtree(draft, ignore_errors=True)
            disk.make_folder(draft)
            with observation.untracked():
                for path in self._production.glob("*"):
                    # Editions and batches never change, and may be large.
                    if path.name[0].isdigit():
                        (draft / path.name).symlink_to(path)
                    elif path.is_file() and not path.name.endswith(".tmp"):
                        shutil.copyfile(path, draft / path.name)
            draft.rename(self.own_location)

    def drop_own(self) -> None:
        assert self.own_location != self._production
        _receipt_path(self.own_location, is_folder=self.is_folder).unlink(missing_ok=True)
        if not self.is_folder:
            self.own_location.unlink(missing_ok=True)
        elif self.own_location.exists():
            shutil.rmtree(self.own_location)

    @property
    def key(self) -> str:
        return self._name

    @property
    @abc.abstractmethod
    def draft(self) -> Path:
        """Where `build()` writes. What is there is published only if the build succeeds."""

    @property
    def receipt_path(self) -> Path:
        return _receipt_path(self.location, is_folder=self.is_folder)

    def drafts(self) -> list[Path]:
        receipt = _receipt_path(self.own_location, is_folder=self.is_folder)
        return [self.draft, disk.draft_of(receipt)]

    def require_written(self) -> None:
        """Raise unless `build()` has written all that `publish()` needs."""

    @abc.abstractmethod
    def publish(self, receipt: Receipt) -> None:
        """Make what the task wrote current. Called once `build()` and its checks have passed."""

    def _note_fact_read(self, key: str | None, found: str) -> None:
        read = FactsRead(self.key, found, key, self.is_folder)
        observation.note(read.kind, str(read), lambda: read)

    def stored_receipt(self) -> Receipt | None:
        """Return the receipt without checking that its data is still there."""
        return _read_receipt(self.receipt_path, self.key)

    def __str__(self) -> str:
        # If it does not exist yet, show where it will be written.
        return disk.shown(self.location if self.location.exists() else self.own_location)


@dataclass(frozen=True)
class FactsRead(observation.Observation):
    """One or all of the `facts` of a target in the data folder."""

    kind = "facts"
    key: str | None
    is_folder: bool

    def has_changed(self, reader: observation.Reader) -> bool:
        own = environment.own_path(production := data_dir() / self.name)
        path = _receipt_path(own if own.exists() else production, is_folder=self.is_folder)
        receipt = _read_receipt(path, self.name)
        return fact_digest(receipt.facts if receipt else {}, self.key) != self.digest

    def __str__(self) -> str:
        return describe_fact(self.key, self.name)


# Cached, because it is needed many times for each target and `Path` objects are slow to make.
@functools.lru_cache(maxsize=8192)
def _receipt_path(location: Path, *, is_folder: bool) -> Path:
    return location / ".receipt" if is_folder else location.with_name(f".{location.name}.receipt")


def _read_receipt(path: Path, key: str) -> Receipt | None:
    try:
        with observation.untracked():
            return Receipt.from_json(path.read_bytes(), key)
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextlib.contextmanager
def building(targets: Iterable[Target]) -> Iterator[None]:
    """Make the `path` of each of these targets its draft, for the length of a block."""
    places = {target.place for target in targets}
    _being_built.update(places)
    try:
        yield
    finally:
        _being_built.difference_update(places)


def is_being_built(target: Target) -> bool:
    return target.place in _being_built
