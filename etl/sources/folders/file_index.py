"""An index of the files that a folder's batches hold, so that a run need not read each manifest."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import NamedTuple, Self

from etl.core import run
from etl.sources.folders.base import Status
from etl.sources.folders.patterns import Matches
from etl.storage.batches import Batch, Batches

# What browsers and file managers add to the name of a copy, such as " (1)" or " - Copy".
_COPY_MARK = re.compile(
    r"(^|(?<=/))copy of |( ?\(\d{1,2}\)|( -)? copy( \d+| \(\d+\))?| \(copy\))(?=(\.\w+)*$)",
    re.IGNORECASE,
)


class StoredFile(NamedTuple):
    """A file's last batch, and the file's version and time when it last had that content."""

    batch: int
    sha256: str
    version: str
    modified: float


class Duplicate(NamedTuple):
    """A file that was not stored, because another file has the same content."""

    sha256: str
    version: str


@dataclass
class FileIndex:
    """The fields are saved beside the batches. If they are lost, the manifests rebuild them."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    # The number and the digest of the last batch that the index covers.
    last: tuple[int, str] = (0, "")
    # Stored files that the folder no longer has.
    removed: list[str] = field(default_factory=list)
    # For each of those that a listed file was skipped as a copy of, the name of that copy.
    copies: dict[str, str] = field(default_factory=dict)
    # For each file that is dated in the future: its version, and when that was first seen.
    first_seen: dict[str, tuple[str, float]] = field(default_factory=dict)
    duplicates: dict[str, Duplicate] = field(default_factory=dict)
    # The name and the SHA-256 of each version that was later corrected or renamed.
    superseded: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.superseded = [(name, sha256) for name, sha256 in self.superseded]
        self._listed: dict[str, Status] = {}
        self._has_rename = True
        self._names_by_digest: dict[str, list[str]] = defaultdict(list)
        for name, file in self.files.items():
            self._names_by_digest[file.sha256].append(name)

    @classmethod
    def load(cls, batches: Batches) -> Self:
        """Read the saved index, and add the batches that came after it."""
        saved = batches.file_index.read()
        number, digest = saved.get("last", (0, ""))
        if number and (batches.count() < number or batches[number].digest != digest):
            saved, number = {}, 0
        files = {name: StoredFile(*row) for name, row in saved.get("files", {}).items()}
        duplicates = {name: Duplicate(*row) for name, row in saved.get("duplicates", {}).items()}
        index = cls(**{**saved, "files": files, "duplicates": duplicates})
        for batch in batches.after(number):
            index.add_batch(batch)
        return index

    def save(self, batches: Batches) -> None:
        batches.file_index.write(**{each.name: getattr(self, each.name) for each in fields(self)})

    def add_batch(self, batch: Batch) -> None:
        self.last = batch.number, batch.digest
        name, cursor = batch.source_file, batch.cursor
        if name is None:
            return
        for replaced in (cursor["renamed_from"], name):
            if replaced in self.files:
                self.superseded.append((replaced, self.files.pop(replaced).sha256))
        self.files[name] = StoredFile(
            batch.number, batch.sha256, cursor["version"], cursor["modified"]
        )
        self._names_by_digest[batch.sha256].append(name)
        self.duplicates.pop(name, None)

    def update_listing(self, found: Matches, *, has_rename: bool) -> None:
        """Record which files the folder has now."""
        listed = self._listed = found.files
        self._has_rename = has_rename
        unreadable = tuple(found.faults)
        self.removed = [n for n in self.files if n not in listed and not n.startswith(unreadable)]
        self.copies = {}
        self.first_seen = {n: seen for n, seen in self.first_seen.items() if n in listed}
        self.duplicates = {
            name: duplicate
            for name, duplicate in self.duplicates.items()
            if name in listed and listed[name].version == duplicate.version
        }

    def has_seen(self, name: str, status: Status) -> bool:
        """Whether this version of the file has been read before."""
        is_stored = name in self.files and self.files[name].version == status.version
        return is_stored or name in self.duplicates

    def renamed_from(self, name: str, sha256: str) -> str | None:
        """The earlier name of a listed file, if it was renamed. A rename keeps a file's time."""
        if not self._has_rename:
            # Two identical files that have the same time were just written in the same second.
            return None
        modified = self._listed[name].modified
        for other in self._with_content(sha256, besides=name):
            if self.files[other].modified != modified:
                continue
            if other in self.removed:
                return other
            # The old name may have gone to a new file, as when files are rotated.
            is_reused = other in self._listed and self._listed[other].modified != modified
            if is_reused and not is_named_as_copy(name, other):
                return other
        return None

    def duplicate_of(self, name: str, sha256: str) -> str | None:
        """The stored file whose content a listed file repeats. A renamed file repeats none."""
        if self.renamed_from(name, sha256):
            return None
        others = self._with_content(sha256, besides=name)
        for other in others:
            if is_named_as_copy(name, other):
                return other
        # A copy is still a copy after its original has been corrected.
        original = _COPY_MARK.sub("", name)
        if original != name and (original, sha256) in self.superseded:
            return original
        return others[0] if others else None

    def repeats_earlier_version(self, name: str, sha256: str) -> bool:
        """Whether another file had this content before it was corrected."""
        return any(other != name and digest == sha256 for other, digest in self.superseded)

    def age(self, name: str, status: Status) -> timedelta:
        """The least time for which a file has not changed. The source's clock may be ahead."""
        now, since = run.current().now().timestamp(), status.modified
        version, seen_at = self.first_seen.get(name, ("", now))
        if version == status.version:
            since = min(since, seen_at)
        elif since > now:
            self.first_seen[name] = (status.version, now)
            since = now
        return timedelta(seconds=max(now - since, 0))

    def _with_content(self, sha256: str, besides: str) -> list[str]:
        return [
            name
            for name in self._names_by_digest.get(sha256, ())
            if name != besides and name in self.files and self.files[name].sha256 == sha256
        ]


def has_copy_mark(name: str) -> bool:
    return bool(_COPY_MARK.search(name))


def is_named_as_copy(one: str, other: str) -> bool:
    """Whether one name is the other with a mark added, as `stock (1).csv` is for `stock.csv`."""
    return _COPY_MARK.sub("", one) == other or _COPY_MARK.sub("", other) == one
