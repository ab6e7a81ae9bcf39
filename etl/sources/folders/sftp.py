"""A folder on an SFTP server."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from etl.sources import sftp
from etl.sources.folders.base import Folder, OpenFile, Status, draft_of

if TYPE_CHECKING:
    from paramiko import SFTPClient


class Sftp(Folder):
    def __init__(
        self, address: sftp.Address, options: sftp.SshOptions, stack: contextlib.ExitStack
    ) -> None:
        """Connects on first use. The connection is closed with `stack`."""
        port = f":{address.port}" if address.port not in (None, 22) else ""
        host = f"[{address.host}]" if ":" in address.host else address.host
        self.host, self.path = f"sftp://{host}{port}", address.path
        self._options = options
        self._connect = functools.cache(lambda: stack.enter_context(sftp.connect(address, options)))

    def entries(self, path: str) -> dict[str, Status]:
        with self._client() as client:
            listed = client.listdir_attr(path)
        # A name with a slash could lead out of the folder.
        return {each.filename: Status.of(each) for each in listed if "/" not in each.filename}

    def status(self, path: str) -> Status:
        with self._client() as client:
            return Status.of(client.stat(path))

    def real(self, path: str) -> str:
        with self._client() as client:
            return client.normalize(path)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        with self._client() as client, client.open(path, "rb") as file:
            yield OpenFile(Status.of(file.stat()), lambda start, end: sftp.blocks(file, start, end))

    def put(self, file: Path, path: str) -> None:
        draft = draft_of(path)
        with self._client() as client:
            try:
                client.put(str(file), draft)
                _rename(client, draft, path)
            except OSError as error:
                if not _is_lost_connection(error):
                    with contextlib.suppress(OSError):
                        client.remove(draft)
                raise

    def make_folder(self, path: str) -> None:
        try:
            self.status(path)
        except FileNotFoundError:
            if (parent := posixpath.dirname(path.rstrip("/"))) not in ("", "/"):
                self.make_folder(parent)
            # Another process may have made it meanwhile.
            with contextlib.suppress(OSError), self._client() as client:
                client.mkdir(path)
                return
            self.status(path)

    def remove(self, path: str) -> None:
        with self._client() as client:
            is_folder = Status.of(client.lstat(path)).kind == "folder"
            (client.rmdir if is_folder else client.remove)(path)

    @contextlib.contextmanager
    def _client(self) -> Iterator["SFTPClient"]:
        try:
            yield self._connect()
        except OSError as error:
            # paramiko raises OSError for a lost connection too, which is not one file's problem.
            if _is_lost_connection(error):
                raise EOFError(sftp.cause_of(error, self._options)) from None
            raise


def _is_lost_connection(error: OSError) -> bool:
    return isinstance(error, TimeoutError | ConnectionError) or str(error) == "Socket is closed"


def _rename(client: "SFTPClient", draft: str, path: str) -> None:
    try:
        client.posix_rename(draft, path)
    except OSError as error:
        if _is_lost_connection(error):
            raise
        # posix-rename is an OpenSSH extension. The standard rename cannot overwrite, so the old
        # file is moved aside first, and moved back if the rename fails.
        last = f"{draft}.last"
        with contextlib.suppress(FileNotFoundError):
            client.remove(last)
        with contextlib.suppress(FileNotFoundError):
            if Status.of(client.stat(path)).kind == "file":
                client.rename(path, last)
        try:
            client.rename(draft, path)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                client.rename(last, path)
            raise
        with contextlib.suppress(FileNotFoundError):
            client.remove(last)
