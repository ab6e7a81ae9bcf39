"""A folder of logs, on this machine or over SFTP, behind one small interface."""

import abc
import contextlib
import functools
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import etl
from etl.logs import names
from etl.sources import sftp

if TYPE_CHECKING:
    from paramiko import SFTPClient

BLOCK = 1 << 20


class Stamp(NamedTuple):
    size: int
    # SFTP gives whole seconds, and no inode.
    modified: float
    inode: int | None

    @classmethod
    def of(cls, status: Any) -> "Stamp":
        return cls(status.st_size or 0, status.st_mtime or 0, getattr(status, "st_ino", None))


@dataclass(frozen=True)
class OpenFile:
    """Stays the same file if it is renamed meanwhile."""

    stamp: Stamp
    # The bytes from one offset up to another, in blocks. Fewer, if the file ends sooner.
    blocks: Callable[[int, int], Iterator[bytes]]

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.blocks(max(start, 0), end))


@dataclass(frozen=True)
class Listing:
    """A place is a host and a folder's real path: one spelling for all ways to name the folder."""

    # By place, log and file. A link that leads nowhere has no stamp, and an absent log no files.
    places: dict[str, dict[str, dict[str, Stamp | None]]]

    def logs(self) -> list[tuple[str, str]]:
        return [(place, log) for place, logs in self.places.items() for log in logs]

    def files_of(self, place: str, log: str) -> dict[str, Stamp | None]:
        if not (files := self.places.get(place, {}).get(log)):
            raise etl.EtlError(f"{place} has no {log}. Check the name in logs.files.")
        return {name: stamp and Stamp(*stamp) for name, stamp in files.items()}


class Folders(abc.ABC):
    """A machine's files. `start` is the path that the source names."""

    host = ""
    start: str

    @abc.abstractmethod
    def open(self, path: str) -> contextlib.AbstractContextManager[OpenFile]: ...

    def opener(self, place: str) -> Callable[[str], contextlib.AbstractContextManager[OpenFile]]:
        return lambda name: self.open(f"{place.removeprefix(self.host)}/{name}")

    def files_of(self, place: str, log: str) -> list[str]:
        """A log's files as they are now. There are none if its folder has become a link."""
        if self._real(path := place.removeprefix(self.host)) != path:
            return []
        entries = self._entries(path)
        files = {name: entries[name] for name in names.by_log(entries, log.__eq__).get(log, [])}
        return [
            name for name, stamp in self._stamps(path, {log: files}).get(log, {}).items() if stamp
        ]

    @abc.abstractmethod
    def _entries(self, path: str) -> dict[str, Any]:
        """Each name's status, not following links."""

    @abc.abstractmethod
    def _status(self, path: str) -> Any: ...

    @abc.abstractmethod
    def _real(self, path: str) -> str: ...

    def listing(
        self, patterns: Sequence[str], exclude: Sequence[str], is_known: Callable[[str, str], bool]
    ) -> Listing:
        """The logs that match. `is_known(place, log)` says if one was fetched before."""
        path = self.start
        try:
            if not self._is_folder(path):
                path, pattern = posixpath.split(path.rstrip("/"))
                while names.is_pattern(path) and not self._is_folder(path):
                    path, above = posixpath.split(path)
                    pattern = f"{above}/{pattern}"
                patterns = [pattern]
            path = self._real(path or ".")
            depths = {tuple(pattern.split("/")[:-1]) for pattern in patterns}
            entries = {name: entry for depth in depths for name, entry in self._walk(path, depth)}
        except OSError as error:
            raise etl.EtlError(
                f"Cannot list {self.host}{self.start}: {error.strerror or error}. "
                "Check the folder's name and permissions."
            ) from None
        except UnicodeDecodeError as error:
            raise etl.EtlError(
                f"{self.host}{path} has a name that is not UTF-8: {error.object!r}. Rename it."
            ) from None
        real = functools.cache(lambda folder: self._real(f"{path}/{folder}") if folder else path)

        def located(log: str) -> tuple[str, str]:
            folder, name = posixpath.split(log)
            return self.host + real(folder), name

        logs: dict[str, dict[str, Any]] = {}
        for log, files in names.by_log(entries, lambda log: is_known(*located(log))).items():
            for name in files:
                spellings = (log, name, names.COMPRESSED.sub("", name))
                if any(names.matches(spelling, patterns) for spelling in spellings) and not any(
                    names.matches(spelling, exclude) for spelling in spellings
                ):
                    logs.setdefault(log, {})[name] = entries[name]
        found = [*logs, *(name for files in logs.values() for name in files)]
        missing = [
            pattern
            for pattern in patterns
            if not names.is_pattern(pattern) and not any(names.matches(n, [pattern]) for n in found)
        ]
        if not (stamps := self._stamps(path, logs)):
            raise etl.EtlError(
                f"{self.host}{path} has no file that matches {', '.join(patterns)}. "
                "Check the source, or name the files in the setting logs.files."
            )
        places: dict[str, dict[str, Any]] = defaultdict(dict)
        for log, stamped in stamps.items():
            place, name = located(log)
            places[place][name] = {posixpath.basename(file): stamped[file] for file in stamped}
        for name in missing:
            places[self.host + path][name] = {}
        return Listing(places)

    def _is_folder(self, path: str) -> bool:
        try:
            return stat.S_ISDIR(self._status(path).st_mode or 0)
        except FileNotFoundError:
            return False

    def _walk(self, path: str, folders: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """The entries of the folders that lie these patterns deep."""
        for name, entry in self._entries(path).items():
            if "/" in name or name.startswith("."):
                continue
            if not folders:
                yield name, entry
            elif names.matches(name, folders[:1]) and self._is_folder(f"{path}/{name}"):
                for inner, status in self._walk(f"{path}/{name}", folders[1:]):
                    yield f"{name}/{inner}", status

    def _stamps(
        self, path: str, logs: dict[str, dict[str, Any]]
    ) -> dict[str, dict[str, Stamp | None]]:
        """Of regular files alone: reading a pipe or a terminal would never end."""
        listed = {posixpath.join(path, name) for files in logs.values() for name in files}
        stamps: dict[str, dict[str, Stamp | None]] = {}
        for log, files in logs.items():
            for name, status in files.items():
                with contextlib.suppress(OSError):
                    if stat.S_ISLNK(status.st_mode or 0):
                        # A link such as `current.log` is another name, not another log.
                        if (target := self._real(f"{path}/{name}")) in listed:
                            continue
                        status = self._status(target)
                if stat.S_ISLNK(status.st_mode or 0):
                    stamps.setdefault(log, {})[name] = None
                elif stat.S_ISREG(status.st_mode or stat.S_IFREG):
                    stamps.setdefault(log, {})[name] = Stamp.of(status)
        return stamps


class Local(Folders):
    def __init__(self, start: str = "/") -> None:
        self.start = str(Path(start).expanduser())

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        with Path(path).open("rb", buffering=0) as file:

            def blocks(start: int, end: int) -> Iterator[bytes]:
                while start < end and (
                    block := os.pread(file.fileno(), min(BLOCK, end - start), start)
                ):
                    start += len(block)
                    yield block

            yield OpenFile(Stamp.of(os.fstat(file.fileno())), blocks)

    def _entries(self, path: str) -> dict[str, Any]:
        entries = {}
        for entry in Path(path).iterdir():
            with contextlib.suppress(FileNotFoundError):
                entries[entry.name] = entry.lstat()
        return entries

    def _status(self, path: str) -> Any:
        return Path(path).stat()

    def _real(self, path: str) -> str:
        return os.path.realpath(path, strict=True)


class _Remote(Folders):
    def __init__(self, address: sftp.Address, connect: Callable[[], "SFTPClient"]) -> None:
        port = f":{address.port}" if address.port not in (None, 22) else ""
        host = f"[{address.host}]" if ":" in address.host else address.host
        self.host, self.start = f"sftp://{host}{port}", address.path
        self._client = connect

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        try:
            with self._client().open(path, "rb") as file:
                yield OpenFile(Stamp.of(file.stat()), functools.partial(sftp.blocks, file))
        except OSError as error:
            # paramiko reports a lost connection as it does a file that cannot be read.
            if str(error) == "Socket is closed":
                raise EOFError from None
            raise

    def _entries(self, path: str) -> dict[str, Any]:
        return {entry.filename: entry for entry in self._client().listdir_attr(path)}

    def _status(self, path: str) -> Any:
        return self._client().stat(path)

    def _real(self, path: str) -> str:
        return self._client().normalize(path)


@contextlib.contextmanager
def reach(source: str, options: sftp.SshOptions) -> Iterator[Folders]:
    """The machine that a source names. It is not connected to until it is asked something."""
    if "://" not in source:
        yield Local(source)
        return
    address = sftp.Address.parse(source)
    with contextlib.ExitStack() as stack:
        connect = functools.cache(lambda: stack.enter_context(sftp.connect(address, options)))
        yield _Remote(address, connect)
