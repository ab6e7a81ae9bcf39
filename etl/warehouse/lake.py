"""The folders that hold a Hive table's Parquet: one for each version of each partition."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources import sftp
from etl.storage import disk
from etl.warehouse.portable import Portable
from etl.warehouse.schema import Schema

# Readers of Parquet pass over names that start with an underscore.
_RECEIPT = "_receipt.json"
_VOID_RECEIPT = "_receipt.void.json"
_RETIRED = "_retired"
_GROUP_ROWS = 200_000


class Lake:
    """One table's folder, through fsspec. A version is a folder in it that never changes."""

    def __init__(self, files: Any, root: str) -> None:
        self._files = files
        self._root = root

    def prepare(self) -> None:
        self._files.makedirs(f"{self._root}/{_RETIRED}", exist_ok=True)

    def add(self, version: str, parquet: Path, receipt: str) -> None:
        folder = f"{self._root}/{version}"
        self._files.makedirs(folder, exist_ok=True)
        self._files.put_file(str(parquet), f"{folder}/rows.parquet")
        self._files.pipe_file(f"{folder}/{_RECEIPT}", receipt.encode())
        if "file" in self._files.protocol:
            for path in (*Path(folder).iterdir(), Path(folder), Path(self._root)):
                disk.flush(path)

    def receipt(self, version: str) -> bytes | None:
        return self._read(f"{version}/{_RECEIPT}")

    def last_receipt(self, version: str) -> bytes | None:
        """Its receipt, even if that was voided."""
        return self.receipt(version) or self._read(f"{version}/{_VOID_RECEIPT}")

    def void_receipt(self, version: str) -> None:
        if text := self.receipt(version):
            self._files.pipe_file(f"{self._root}/{version}/{_VOID_RECEIPT}", text)
            self._remove(f"{version}/{_RECEIPT}")

    def schedule_removal(self, version: str, partition: Mapping[str, object]) -> str:
        """Note that from now on a version may be out of use. Returns the note's name."""
        note = f"{_RETIRED}/{int(time.time())}.{version}"
        self._files.pipe_file(f"{self._root}/{note}", json.dumps(partition, default=str).encode())
        return note

    def cancel_removal(self, note: str) -> None:
        self._remove(note)

    def remove_expired(
        self, seconds: int, current: Callable[[Mapping[str, object]], str | None]
    ) -> None:
        """Remove the versions noted that long ago, unless they are `current` after all."""
        notes: dict[str, list[int]] = {}
        # Not ls(), which fails on an object store, where an empty folder does not exist.
        for path in self._files.find(f"{self._root}/{_RETIRED}"):
            if note := re.search(r"/(\d+)\.([\w-]+)$", path):
                notes.setdefault(note[2], []).append(int(note[1]))
        for version, times in notes.items():
            if max(times) + seconds > time.time():
                continue
            # Another load may be removing them too.
            with contextlib.suppress(FileNotFoundError):
                about = self._files.cat_file(f"{self._root}/{_RETIRED}/{max(times)}.{version}")
                # A note that a kill left empty was never followed by a switch.
                if about and current(json.loads(about)) != version:
                    self._remove(version)
                for moment in times:
                    self._remove(f"{_RETIRED}/{moment}.{version}")

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm(f"{self._root}/{name}", recursive=True)


def write_parquet(rows: Portable, schema: Schema, path: Path) -> int:
    """Write these columns of the rows, as both Hive and Spark read them. Returns their number."""
    import pyarrow.parquet

    from etl.warehouse import results

    columns = ", ".join(f"{duck.name(c)}::{kind} AS {duck.name(c)}" for c, kind in schema.items())
    written = 0
    with (
        duck.connect(path.parent) as engine,
        # Hive's own reader knows no other kind of timestamp.
        pyarrow.parquet.ParquetWriter(
            path, results.arrow_schema(schema), use_deprecated_int96_timestamps=True
        ) as writer,
    ):
        for chunk in results.streamed(
            engine, f"SELECT {columns} FROM {rows.subquery}", _GROUP_ROWS
        ):
            writer.write_table(chunk)
            written += chunk.num_rows
    return written


@contextlib.contextmanager
def opened(url: str, ssh_folder: str | None) -> Iterator[Lake]:
    import fsspec

    try:
        if is_sftp(url):
            address = sftp.Address.parse(re.sub("^ssh", "sftp", url))
            options = sftp.SshOptions(folder=Path(ssh_folder)) if ssh_folder else sftp.SshOptions()
            with sftp.connect(address, options) as client:
                home = "" if address.path.startswith("/") else f"{client.normalize('.')}/"
                yield Lake(_over(client), home + address.path)
            return
        try:
            files, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise EtlError(f"The warehouse's upload folder cannot be used: {error}") from None
        yield Lake(files, root)
    except OSError as error:
        raise EtlError(
            f"Cannot use the upload folder {url}: {error.strerror or error}. "
            "Check that it can be reached and written to, and has room."
        ) from None


def is_sftp(url: str) -> bool:
    return url.startswith(("sftp://", "ssh://"))


def _over(client: Any) -> Any:
    """fsspec's SFTP on a connection of ours. Its own would accept any host key."""
    from fsspec.implementations.sftp import SFTPFileSystem

    class Verified(SFTPFileSystem):  # type: ignore[misc]
        def _connect(self) -> None:
            self.ftp = client

        def put_file(self, local: str, remote: str) -> None:
            client.put(local, remote)

    return Verified("verified", skip_instance_cache=True)
