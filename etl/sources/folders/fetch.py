"""A folder of files as a source: a batch for each version of each file."""

import re
import shutil
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import ClassVar, Literal

from etl.core import run
from etl.core.digests import file_digest
from etl.core.errors import EtlError, one_line
from etl.core.limits import MAX_LOCAL_BYTES
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.core.words import plural
from etl.sources import folders, tables
from etl.sources.folders.file_index import (
    Duplicate,
    FileIndex,
    StoredFile,
    has_copy_mark,
    is_named_as_copy,
)
from etl.sources.source import Source

# File times are coarse, so a file this new could change again and keep its version.
_CLOCK_TICK_SECONDS = 2
_NAMES_SHOWN = 5
# A larger file is assumed to have rows, and is not read to find out.
_LARGEST_FILE_WITHOUT_ROWS = 64 << 10


class FolderFetch(Source):
    """Stores each file of a local, SFTP or S3 folder, and again whenever its content changes."""

    # One or several, as in a shell. `**/*.csv` looks in all folders below too.
    pattern: ClassVar[str | Sequence[str]] = "*"
    # A file that was modified more recently may still be uploading, and waits for the next run.
    min_age: ClassVar[timedelta] = timedelta(minutes=1)
    # What to do with a file that has the same content as another: "fail", "load" or "skip".
    identical_files: ClassVar[Literal["fail", "load", "skip"]] = "fail"

    # Each batch's name ends in the name of its file.
    _batch_suffix = ""
    _defers_rejections = True

    def login(self) -> folders.Login:
        """The options for logging in. By default, the settings under [ssh] or [s3]."""
        return None

    def source_id(self) -> object:
        return folders.identity(self._address(), self.login())

    def request(self) -> object:
        return [self.source_id(), self._patterns(), *self._declared_key()]

    def probe(self) -> str:
        with folders.opened(self._address(), self.login()) as folder:
            found = folders.matching(folder, self._patterns())
        self._require_a_match(folder, found)
        count = plural(len(found.files), "file")
        return f"{folder} has {count} matching {', '.join(self._patterns())}"

    def fetch(self) -> None:
        if self.identical_files not in ("fail", "load", "skip"):
            raise EtlError(f'{self.task_family}.identical_files must be "fail", "load" or "skip".')
        batches = self.output()
        index = FileIndex.load(batches)
        with folders.opened(self._address(), self.login()) as folder:
            found = folders.matching(folder, self._patterns())
            if not (index.files or found.files):
                self._require_a_match(folder, found)
                log.warning("%s is empty.", folder)
            scan = _Scan(self, folder, found, index)
            try:
                scan.store_changed_files()
                self._store_changed_key(index)
            finally:
                index.save(batches)
        rejections = [scan.rejections[name] for name in sorted(scan.rejections)]
        if scan.waiting:
            self._require_rows_so_far(index, scan.waiting, rejections)
            names = _listed(scan.waiting)
            log.info("waiting   until the next run, as an upload may be going on: %s", names)
        self.record(files_waiting=len(scan.waiting), left_out=rejections)

    def _store_changed_key(self, index: FileIndex) -> None:
        """Store the last file again if the key has changed. A load uses the last batch's key."""
        batches, key = self.output(), tuple(self._declared_key())
        last = batches.last()
        if last and last.source_file and last.key != key:
            shutil.copyfile(last.path, batches.draft)
            cursor = {**last.cursor, "renamed_from": None}
            index.add_batch(
                batches.add(cursor, key=key, source_file=last.source_file, replaces=[last.number])
            )

    def _patterns(self) -> list[str]:
        return [self.pattern] if isinstance(self.pattern, str) else list(self.pattern)

    def _require_a_match(self, folder: folders.Folder, found: folders.Matches) -> None:
        if found.names and not (found.files or found.faults):
            raise EtlError(
                f"No file in {folder} matches {', '.join(self._patterns())}. It holds "
                f"{_listed(sorted(found.names))}. Correct the pattern of {self.task_family}."
            )

    def _require_rows_so_far(
        self, index: FileIndex, waiting: list[str], rejections: list[str]
    ) -> None:
        """Fail if the folder's first rows are all waiting. The load would publish no rows."""
        batches = self.output()
        receipt = batches.stored_receipt()
        if receipt and receipt.stored.get("batches"):
            return
        if any(_has_rows(batches[file.batch].path, self.scratch) for file in index.files.values()):
            return
        message = (
            f"There is nothing to load yet, as an upload may be going on: {_listed(waiting)}. "
            f"Run again once a file has not changed for {self.min_age.total_seconds():,.0f} s. If "
            f"files always arrive whole, set min_age = timedelta(0) on {self.task_family}."
        )
        raise EtlError("\n  ".join([message, *rejections]))

    def _rejected_inputs(self, receipt: Receipt) -> list[str]:
        return receipt.facts.get("left_out", []) if receipt.built_at >= run.started() else []

    def _unfinished(self, receipt: Receipt) -> str | None:
        has_more = receipt.facts.get("left_out") or receipt.facts.get("files_waiting")
        is_due = has_more and receipt.built_at < run.started() and not run.is_offline()
        return "a file was left for this run" if is_due else None


class _Scan:
    """One pass over a folder's matching files, which stores those that are new or changed."""

    def __init__(
        self, task: FolderFetch, folder: folders.Folder, found: folders.Matches, index: FileIndex
    ) -> None:
        self._task, self._folder, self._files, self._index = task, folder, found.files, index
        self._batches = task.output()
        # The files that may still be uploading.
        self.waiting: list[str] = []
        # By file name, the messages with which the run will fail.
        self.rejections: dict[str, str] = {}
        for name, cause in found.faults.items():
            self._reject_unreadable(name, cause)
        index.update_listing(found, has_rename=folder.has_rename)

    def store_changed_files(self) -> None:
        files, index = self._files, self._index
        if self._task.is_forced:
            index.duplicates.clear()
            changed = list(files)
        else:
            changed = [name for name in files if not index.has_seen(name, files[name])]
        # With a key, the later row wins. It should be that of the later file.
        changed.sort(key=lambda name: (files[name].modified, has_copy_mark(name), name))
        for done, name in enumerate(changed):
            self._task.progress(done, len(changed), one_line(name))
            self._store(name)
        # Duplicates are judged last, since their originals may just have been corrected.
        for name, duplicate in list(index.duplicates.items()):
            if not self._original_of(name, duplicate.sha256):
                del index.duplicates[name]
                self._store(name)
        for name, duplicate in index.duplicates.items():
            if original := self._original_of(name, duplicate.sha256):
                self._report_duplicate(name, original, is_new=name in changed)

    def _store(self, name: str) -> None:
        is_too_new = self._index.age(name, self._files[name]) < self._task.min_age
        try:
            if is_too_new or not self._download(name):
                self.waiting.append(name)
                return
        except FileNotFoundError:
            return
        except OSError as error:
            self._reject_unreadable(name, error.strerror or str(error))
            return
        try:
            self._add_draft(name)
        except EtlError as error:
            self._reject_unreadable(name, str(error))

    def _download(self, name: str) -> bool:
        """Copy a file to the draft. Returns False if it has changed since it was listed."""
        folder, listed = self._folder, self._files[name]
        if listed.size > MAX_LOCAL_BYTES:
            raise OSError(f"It is larger than {MAX_LOCAL_BYTES >> 30} GiB. Split it")
        if re.search("[\ud800-\udfff]", name):
            raise OSError("Its name is not UTF-8. Rename it")
        draft, path = self._batches.draft, folder.at(name)
        try:
            with folder.open(path) as file, draft.open("wb") as copy:
                copy.writelines(file.blocks(0, listed.size))
        except OSError:
            if folder.status(path).version == listed.version:
                raise
            return False
        versions = {listed.version, file.status.version, folder.status(path).version}
        return len(versions) == 1 and draft.stat().st_size == listed.size

    def _add_draft(self, name: str) -> None:
        """Add the draft as this file's next batch, unless its content is stored already."""
        index, status = self._index, self._files[name]
        sha256, stored = file_digest(self._batches.draft), index.files.get(name)
        is_recent = abs(run.started().timestamp() - status.modified) <= _CLOCK_TICK_SECONDS
        # With no version, the next run reads the file again.
        version = "" if is_recent else status.version
        earlier_name = None
        if stored and stored.sha256 == sha256:
            if not self._is_damaged(stored):
                index.files[name] = StoredFile(stored.batch, sha256, version, status.modified)
                return
        # Files with only a header are all alike, and each has to replace its own earlier rows.
        elif self._original_of(name, sha256) and self._draft_has_rows(name):
            index.duplicates[name] = Duplicate(sha256, version)
            return
        else:
            earlier_name = index.renamed_from(name, sha256)
        cursor = {"version": version, "modified": status.modified, "renamed_from": earlier_name}
        # If that correction is bad, a table still holds this content. Only its load can tell.
        is_suspect = index.repeats_earlier_version(name, sha256)
        if is_suspect and self._task.identical_files != "load" and self._draft_has_rows(name):
            cursor["may_be_copy"] = True
        batch = self._batches.add(
            cursor,
            key=self._task._declared_key(),
            source_file=name,
            replaces=[index.files[n].batch for n in (name, earlier_name) if n in index.files],
        )
        index.add_batch(batch)

    def _is_damaged(self, stored: StoredFile) -> bool:
        """Only a forced fetch checks. It then repairs the raw layer from the folder."""
        if not self._task.is_forced:
            return False
        return file_digest(self._batches[stored.batch].path) != stored.sha256

    def _original_of(self, name: str, sha256: str) -> str | None:
        """The file that this one duplicates. None if this one is to be stored."""
        original = self._index.duplicate_of(name, sha256)
        if original and self._task.identical_files == "load":
            return original if self._is_obvious_copy(name, original) else None
        return original

    def _draft_has_rows(self, name: str) -> bool:
        # The reader of tables needs the file's own suffix.
        link = self._task.scratch / Path(name).name
        link.unlink(missing_ok=True)
        link.symlink_to(self._batches.draft.absolute())
        return _has_rows(link, self._task.scratch)

    def _is_obvious_copy(self, name: str, original: str) -> bool:
        return name not in self._index.files and is_named_as_copy(name, original)

    def _report_duplicate(self, name: str, original: str, *, is_new: bool) -> None:
        shown, other, family = one_line(name), one_line(original), self._task.task_family
        start = f"{shown} in {self._folder} has the same content as {other}, so it was not loaded."
        load = f'If identical files can be new data, set identical_files = "load" on {family}.'
        if name in self._index.files:
            # Skipping a correction would leave the rows that it is meant to replace.
            self.rejections[name] = f"{start} Its earlier rows stay until it is corrected. {load}"
        elif self._task.identical_files == "fail" and not self._is_obvious_copy(name, original):
            self.rejections[name] = (
                f'{start} If it is a copy, remove it, or set identical_files = "skip". {load}'
            )
        else:
            if original in self._index.removed:
                self._index.copies[original] = name
            if is_new:
                log.info("skipped   %s, which is a copy of %s", shown, other)

    def _reject_unreadable(self, name: str, cause: str) -> None:
        shown = f"{one_line(name)} in {self._folder}"
        self.rejections[name] = f"{shown} cannot be read: {cause.rstrip('.')}."


def _has_rows(path: Path, scratch: Path) -> bool:
    """False for an empty file, or one with only a header."""
    size = path.stat().st_size
    if size == 0 or size > _LARGEST_FILE_WITHOUT_ROWS:
        return size > 0
    try:
        return tables.read(path, scratch).count > 0
    except EtlError:
        # The load may read this format itself.
        return True


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(one_line, names[:_NAMES_SHOWN]))
    more = len(names) - _NAMES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
