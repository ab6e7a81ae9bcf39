"""The interface that local, SFTP and S3 folders share."""

import abc
import contextlib
import posixpath
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

BLOCK = 1 << 20

Kind = Literal["file", "folder", "link", "other"]
# An SFTP server may leave the kind out.
_KINDS: dict[int, Kind] = {
    0: "file",
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}


class Status(NamedTuple):
    """What a listing says of one file, folder or link."""

    kind: Kind
    size: int = 0
    # In seconds since 1970. SFTP gives whole seconds, and no inode.
    modified: float = 0
    inode: int | None = None
    # What else changes when a file is written: an object's ETag, or a local file's change time.
    tag: str = ""

    @classmethod
    def of(cls, found: Any) -> "Status":
        """Convert the result of `os.stat()`, or of an SFTP server's stat."""
        return cls(
            _KINDS.get(stat.S_IFMT(found.st_mode or 0), "other"),
            found.st_size or 0,
            found.st_mtime or 0,
            getattr(found, "st_ino", None),
            str(getattr(found, "st_ctime_ns", "")),
        )

    @property
    def version(self) -> str:
        """A text that changes whenever the file's content may have changed."""
        # S3 gives one object's time with and without milliseconds.
        return f"{self.size} {int(self.modified)} {self.tag}"


@dataclass(frozen=True)
class OpenFile:
    """An open file. If it is replaced meanwhile, reads return the old content or fail."""

    status: Status
    # Yields the bytes between two offsets, in blocks. It stops early at the end of the file.
    blocks: Callable[[int, int], Iterator[bytes]]

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.blocks(max(start, 0), end))


class Folder(abc.ABC):
    """The folder at `path` on a `host`. Its methods take any path on that host.

    A problem with one file raises OSError. A problem with the host raises another error.
    """

    # The start of the address, such as sftp://host, with no login. Empty for this machine.
    host = ""
    path: str
    # Whether a file can get another name and keep its modification time.
    has_rename = True

    @abc.abstractmethod
    def entries(self, path: str) -> dict[str, Status]:
        """List a folder, by name. Links are not followed."""

    @abc.abstractmethod
    def status(self, path: str) -> Status:
        """Return a file's status. Links are followed."""

    @abc.abstractmethod
    def open(self, path: str) -> contextlib.AbstractContextManager[OpenFile]: ...

    @abc.abstractmethod
    def put(self, file: Path, path: str) -> None:
        """Copy a local file to `path`, replacing any file there. It appears whole or not at all."""

    @abc.abstractmethod
    def make_folder(self, path: str) -> None:
        """Create a folder and its parents, unless it exists."""

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file or an empty folder."""

    def real(self, path: str) -> str:
        """Return the canonical path, with all links resolved."""
        return path

    def at(self, name: str) -> str:
        """Return the path of an entry of this folder."""
        return posixpath.join(self.path, name)

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read(0, file.status.size)

    def write(self, path: str, content: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            self.put(Path(file.name), path)

    def __str__(self) -> str:
        separator = "/~/" if self.host and not self.path.startswith("/") else ""
        return f"{self.host}{separator}{self.path}"


def draft_of(path: str) -> str:
    """Return the temporary name under which `path` is written. A leftover is overwritten."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}.tmp")
