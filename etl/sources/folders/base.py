"""What every kind of folder can do."""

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
    kind: Kind
    size: int = 0
    # In seconds since 1970. SFTP gives whole seconds, and no inode.
    modified: float = 0
    inode: int | None = None
    # What else changes when a file is written: an object's ETag, or a local file's change time.
    tag: str = ""

    @classmethod
    def of(cls, found: Any) -> "Status":
        """From what `os.stat()` or an SFTP server gives."""
        return cls(
            _KINDS.get(stat.S_IFMT(found.st_mode or 0), "other"),
            found.st_size or 0,
            found.st_mtime or 0,
            getattr(found, "st_ino", None),
            str(getattr(found, "st_ctime_ns", "")),
        )

    @property
    def version(self) -> str:
        """Changes whenever the file's content may have."""
        # S3 gives one object's time with and without milliseconds.
        return f"{self.size} {int(self.modified)} {self.tag}"


@dataclass(frozen=True)
class OpenFile:
    """Stays the same file if it is renamed or replaced meanwhile, or else cannot be read."""

    status: Status
    # The bytes from one offset up to another, in blocks. Fewer, if the file ends sooner.
    blocks: Callable[[int, int], Iterator[bytes]]

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.blocks(max(start, 0), end))


class Folder(abc.ABC):
    """The folder at `path` on a `host`. Its methods take any path on that host.

    What is wrong with one file is an OSError. What is wrong with the host is not.
    """

    # As the start of an address, with no login. Empty for this machine.
    host = ""
    path: str

    @abc.abstractmethod
    def entries(self, path: str) -> dict[str, Status]:
        """What a folder holds, by name. Links are not followed."""

    @abc.abstractmethod
    def status(self, path: str) -> Status:
        """Of a file, or of what a link leads to."""

    @abc.abstractmethod
    def open(self, path: str) -> contextlib.AbstractContextManager[OpenFile]: ...

    @abc.abstractmethod
    def put(self, file: Path, path: str) -> None:
        """Copy a local file there. It appears whole or not at all, in the place of any other."""

    @abc.abstractmethod
    def make_folder(self, path: str) -> None:
        """With its parents, unless it exists."""

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """A file, or an empty folder."""

    def real(self, path: str) -> str:
        """The one spelling of a path, with no link in it."""
        return path

    def at(self, name: str) -> str:
        """The path of something in this folder."""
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
    """Where a file is written first. What a kill leaves there is overwritten next time."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}.tmp")
