"""A folder of files as a source: a batch for each version of each file."""

import re
import shutil
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

from etl.core import run
from etl.core.digests import file_digest
from etl.core.errors import EtlError, one_line
from etl.core.limits import MAX_LOCAL_BYTES
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources import folders
from etl.sources.folders.file_index import FileIndex, Known
from etl.sources.source import Source

# A file system's clock is coarse, so a file this new could change again and keep its version.
_CLOCK_TICK_SECONDS = 2
_NAMES_SHOWN = 5


class FolderFetch(Source):
    """Stores each file of a local, SFTP or S3 folder, and again whenever its content changes."""

    # One or several, as in a shell. `**/*.csv` looks in all folders below too.
    pattern: ClassVar[str | Sequence[str]] = "*"
    # A file that was modified more recently may still be uploading, and waits for the next run.
    min_age: ClassVar[timedelta] = timedelta(minutes=1)

    # Each batch ends in the name of its file.
    _batch_suffix = ""
    _defers_rejections = True

    def login(self) -> folders.Login:
        """By default, the settings under [ssh] or [s3]."""
        return None

    def source_id(self) -> object:
        return folders.identity(self._address(), self.login())

    def request(self) -> object:
        return [self.source_id(), self._patterns(), *self._declared_key()]

    def probe(self) -> str:
        with folders.opened(self._address(), self.login()) as folder:
            found = folders.matching(folder, self._patterns())
        self._require_a_match(folder, found)
        return f"{folder} has {len(found.files):,} files that match {', '.join(self._patterns())}"

    def fetch(self) -> None:
        batches = self.output()
        index = FileIndex.of(batches)
        with folders.opened(self._address(), self.login()) as folder:
            found = folders.matching(folder, self._patterns())
            if not (index.files or found.files):
                self._require_a_match(folder, found)
                log.warning("%s is empty.", folder)
            faults = dict(found.faults)
            index.note_listing(found)
            try:
                waiting = self._store_changed(folder, found.files, index, faults)
                self._store_changed_key(index)
            finally:
                index.save(batches)
        if waiting:
            log.info(
                "waiting   until the next run, as an upload may be going on: %s", _listed(waiting)
            )
        left_out = [
            f"{one_line(name)} in {folder} cannot be read: {cause.rstrip('.')}."
            for name, cause in sorted(faults.items())
        ]
        self.record(files_waiting=len(waiting), left_out=left_out)

    def _store_changed(
        self,
        folder: folders.Folder,
        files: dict[str, folders.Status],
        index: FileIndex,
        faults: dict[str, str],
    ) -> list[str]:
        """Returns the files that have to wait, and adds those that cannot be read to `faults`."""
        is_forced, waiting = self.is_forced, []
        changed = [name for name in files if is_forced or not index.knows(name, files[name])]
        # With a key, the later row wins. It should be that of the later file.
        changed.sort(key=lambda name: (files[name].modified, name))
        for done, name in enumerate(changed):
            self.progress(done, len(changed), one_line(name))
            status = files[name]
            try:
                if index.age(name, status) < self.min_age or not self._copy(folder, name, status):
                    waiting.append(name)
                    continue
            except FileNotFoundError:
                continue
            except OSError as error:
                faults[name] = error.strerror or str(error)
                continue
            try:
                self._add(name, status, index)
            except EtlError as error:
                faults[name] = str(error)
        return waiting

    def _copy(self, folder: folders.Folder, name: str, listed: folders.Status) -> bool:
        """To the draft. False if the file has changed since it was listed."""
        if listed.size > MAX_LOCAL_BYTES:
            raise OSError(f"It is larger than {MAX_LOCAL_BYTES >> 30} GiB. Split it")
        if re.search("[\ud800-\udfff]", name):
            raise OSError("Its name is not UTF-8. Rename it")
        draft, path = self.output().draft, folder.at(name)
        try:
            with folder.open(path) as file, draft.open("wb") as copy:
                copy.writelines(file.blocks(0, listed.size))
        except OSError:
            if folder.status(path).version == listed.version:
                raise
            return False
        versions = {listed.version, file.status.version, folder.status(path).version}
        return len(versions) == 1 and draft.stat().st_size == listed.size

    def _add(self, name: str, status: folders.Status, index: FileIndex) -> None:
        batches = self.output()
        sha256, known = file_digest(batches.draft), index.files.get(name)
        is_settled = abs(run.started().timestamp() - status.modified) > _CLOCK_TICK_SECONDS
        version = status.version if is_settled else ""
        if known and known.sha256 == sha256 and not self._is_damaged(known):
            index.files[name] = Known(known.batch, sha256, version, status.modified)
            return
        earlier_name = index.earlier_name(sha256, status.modified)
        twin = None if earlier_name else index.twin(name, sha256)
        # Files with nothing but a header are all alike, and add no row.
        if twin and _has_several_lines(batches.draft):
            log.warning(
                "%s has the same content as %s, and both are loaded. If it is a copy, replace it "
                "by a file with only the header, which takes its rows out again.",
                *map(one_line, (name, twin)),
            )
        cursor = {"version": version, "modified": status.modified, "renamed_from": earlier_name}
        batch = batches.add(
            cursor,
            key=self._declared_key(),
            source_file=name,
            replaces=[index.files[n].batch for n in (name, earlier_name) if n in index.files],
        )
        index.note_batch(batch)

    def _is_damaged(self, known: Known) -> bool:
        """Only a forced fetch looks, and so mends the raw layer from the folder."""
        return self.is_forced and file_digest(self.output()[known.batch].path) != known.sha256

    def _store_changed_key(self, index: FileIndex) -> None:
        """A load takes the key from the last batch. So a new key stores that file once more."""
        batches, key = self.output(), tuple(self._declared_key())
        if (last := batches.last()) and last.source_file and last.key != key:
            shutil.copyfile(last.path, batches.draft)
            cursor = {**last.cursor, "renamed_from": None}
            index.note_batch(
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

    def _rejected_inputs(self, receipt: Receipt) -> list[str]:
        return receipt.facts.get("left_out", []) if receipt.built_at >= run.started() else []

    def _unfinished(self, receipt: Receipt) -> str | None:
        has_more = receipt.facts.get("left_out") or receipt.facts.get("files_waiting")
        is_due = has_more and receipt.built_at < run.started() and not run.is_offline()
        return "a file was left for this run" if is_due else None


def _has_several_lines(path: Path) -> bool:
    with path.open("rb") as file:
        return len(file.read(folders.BLOCK).strip().splitlines()) > 1


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(map(one_line, names[:_NAMES_SHOWN])) + more
