"""What a folder's batches say of each of its files."""

from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import NamedTuple, Self

from etl.core import run
from etl.sources import folders
from etl.storage.batches import Batch, Batches


class Known(NamedTuple):
    """The last batch of a file, and the file as it was last seen with that content."""

    batch: int
    sha256: str
    version: str
    modified: float


@dataclass
class FileIndex:
    """Spares a run from reading every batch's manifest. It is rebuilt from those if it is lost."""

    files: dict[str, Known] = field(default_factory=dict)
    # The number and the digest of the last batch that it covers.
    last: tuple[int, str] = (0, "")
    # Files that the folder no longer has.
    removed: list[str] = field(default_factory=list)
    # For a file that is dated in the future: its version, and when that was first seen.
    first_seen: dict[str, tuple[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._names_by_digest = {known.sha256: name for name, known in self.files.items()}

    @classmethod
    def of(cls, batches: Batches) -> Self:
        stored = batches.file_index.read()
        number, chain = stored.get("last", (0, ""))
        if number and (batches.count() < number or batches[number].digest != chain):
            stored, number = {}, 0
        files = {name: Known(*known) for name, known in stored.get("files", {}).items()}
        index = cls(**{**stored, "files": files})
        for batch in batches.after(number):
            index.note_batch(batch)
        return index

    def save(self, batches: Batches) -> None:
        batches.file_index.write(**{each.name: getattr(self, each.name) for each in fields(self)})

    def note_batch(self, batch: Batch) -> None:
        cursor = batch.cursor
        self.last = batch.number, batch.digest
        if batch.source_file is not None:
            self.files.pop(cursor["renamed_from"], None)
            known = Known(batch.number, batch.sha256, cursor["version"], cursor["modified"])
            self.files[batch.source_file] = known
            self._names_by_digest[batch.sha256] = batch.source_file

    def note_listing(self, found: folders.Matches) -> None:
        unknown = tuple(found.faults)
        self.removed = [n for n in self.files if n not in found.files and not n.startswith(unknown)]
        self.first_seen = {n: seen for n, seen in self.first_seen.items() if n in found.files}
        self._by_content = {
            (self.files[name].sha256, self.files[name].modified): name for name in self.removed
        }

    def knows(self, name: str, status: folders.Status) -> bool:
        return name in self.files and self.files[name].version == status.version

    def earlier_name(self, sha256: str, modified: float) -> str | None:
        """A renamed file keeps its time. Another file with the same content has its own."""
        return self._by_content.pop((sha256, modified), None)

    def twin(self, name: str, sha256: str) -> str | None:
        """Another file that has this content."""
        other = self._names_by_digest.get(sha256, name)
        known = self.files.get(other)
        return other if other != name and known and known.sha256 == sha256 else None

    def age(self, name: str, status: folders.Status) -> timedelta:
        """How long a file has been as it is, at least. The source's clock may be ahead of ours."""
        now, since = run.current().now().timestamp(), status.modified
        version, seen_at = self.first_seen.get(name, ("", now))
        if version == status.version:
            since = min(since, seen_at)
        elif since > now:
            self.first_seen[name], since = (status.version, now), now
        return timedelta(seconds=max(now - since, 0))
