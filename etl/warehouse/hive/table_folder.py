"""The folder that holds a Hive table's Parquet files, locally or on a remote store."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources import folders, sftp
from etl.sources.folders.fsspec import Fsspec
from etl.sources.rows import Rows
from etl.warehouse.schema import Schema

# Hive and Spark skip files whose names start with an underscore.
_RECEIPT = "_receipt.json"
_VOID_RECEIPT = "_receipt.void.json"
_RETIRED = "_retired"
_GROUP_ROWS = 200_000


class TableFolder:
    """Has a subfolder, called a version, for each load. A version's rows never change."""

    def __init__(self, folder: folders.Folder) -> None:
        self._folder = folder

    def prepare(self) -> None:
        self._folder.make_folder(self._folder.at(_RETIRED))

    def add(self, version: str, parquet: Path, receipt: str) -> None:
        self._folder.make_folder(self._folder.at(version))
        self._folder.put(parquet, self._folder.at(f"{version}/rows.parquet"))
        self._write(f"{version}/{_RECEIPT}", receipt.encode())

    def receipt(self, version: str) -> bytes | None:
        return self._read(f"{version}/{_RECEIPT}")

    def last_receipt(self, version: str) -> bytes | None:
        """A version's receipt, even if it was voided."""
        return self.receipt(version) or self._read(f"{version}/{_VOID_RECEIPT}")

    def void_receipt(self, version: str) -> None:
        if text := self.receipt(version):
            self._write(f"{version}/{_VOID_RECEIPT}", text)
            self._remove(f"{version}/{_RECEIPT}")

    def schedule_removal(self, version: str, partition: Mapping[str, object]) -> str:
        """Write a note that the version may be unused from now on. Returns the note's name."""
        note = f"{_RETIRED}/{int(time.time())}.{version}"
        self._write(note, json.dumps(partition, default=str).encode())
        return note

    def cancel_removal(self, note: str) -> None:
        self._remove(note)

    def remove_expired(
        self, seconds: int, current: Callable[[Mapping[str, object]], str | None]
    ) -> None:
        """Remove the versions whose last note is `seconds` old, unless they are still in use.

        `current` returns the version that a partition points to.
        """
        notes: dict[str, list[int]] = {}
        for name in self._names(_RETIRED):
            if note := re.fullmatch(r"(\d+)\.([\w-]+)", name):
                notes.setdefault(note[2], []).append(int(note[1]))
        for version, times in notes.items():
            if max(times) + seconds > time.time():
                continue
            partition = self._read(f"{_RETIRED}/{max(times)}.{version}")
            if partition is None:
                # Another load has just removed the note.
                continue
            # An empty note was cut short by a kill, before any switch away from its version.
            if partition and current(json.loads(partition)) != version:
                self._remove(*(f"{version}/{name}" for name in self._names(version)), version)
            self._remove(*(f"{_RETIRED}/{moment}.{version}" for moment in times))

    def _names(self, within: str) -> list[str]:
        # On an object store, an empty folder does not exist.
        with contextlib.suppress(FileNotFoundError):
            return list(self._folder.entries(self._folder.at(within)))
        return []

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._folder.read(self._folder.at(name))
        return None

    def _write(self, name: str, content: bytes) -> None:
        self._folder.write(self._folder.at(name), content)

    def _remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._folder.remove(self._folder.at(name))


def write_parquet(rows: Rows, schema: Schema, path: Path) -> int:
    """Write these columns in a form that both Hive and Spark read. Returns the number of rows."""
    import pyarrow.parquet

    from etl.warehouse import arrow_results

    columns = ", ".join(f"{duck.name(c)}::{kind} AS {duck.name(c)}" for c, kind in schema.items())
    written = 0
    with (
        duck.connect(path.parent, shared=True) as engine,
        # Hive's own reader knows no other kind of timestamp.
        pyarrow.parquet.ParquetWriter(
            path, arrow_results.arrow_schema(schema), use_deprecated_int96_timestamps=True
        ) as writer,
    ):
        for chunk in arrow_results.streamed(
            engine, f"SELECT {columns} FROM {rows.subquery}", _GROUP_ROWS
        ):
            writer.write_table(chunk)
            written += chunk.num_rows
    return written


@contextlib.contextmanager
def opened(url: str, ssh_folder: str | None) -> Iterator[TableFolder]:
    try:
        if is_sftp(url):
            options = sftp.SshOptions(folder=Path(ssh_folder)) if ssh_folder else None
            with folders.opened(re.sub("^ssh", "sftp", url), options) as folder:
                yield TableFolder(folder)
        elif url.startswith(("s3://", "s3a://")):
            # Not through fsspec, whose client falls back to the machine's metadata address.
            with folders.opened(re.sub("^s3a", "s3", url)) as folder:
                yield TableFolder(folder)
        elif url.startswith("file://"):
            yield TableFolder(folders.Local(url.removeprefix("file://")))
        else:
            yield TableFolder(_through_fsspec(url))
    except OSError as error:
        raise EtlError(
            f"Cannot use the upload folder {url}: {error.strerror or error}. "
            "Check that it can be reached and written to, and has room."
        ) from None


def is_sftp(url: str) -> bool:
    return url.startswith(("sftp://", "ssh://"))


def _through_fsspec(url: str) -> Fsspec:
    import fsspec

    try:
        return Fsspec(*fsspec.url_to_fs(url, use_listings_cache=False))
    except (ImportError, ValueError) as error:
        raise EtlError(f"The warehouse's upload folder cannot be used: {error}") from None
