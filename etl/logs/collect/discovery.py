"""Finds the logs in a folder, on this machine or over SFTP."""

import contextlib
import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import etl
from etl.sources.folders import Folder, Local, OpenFile, SshOptions, Status, opened

COMPRESSED = re.compile(r"\.(gz|bz2|xz|zip|zst)$", re.IGNORECASE)

_DATE = (
    r"(?:(?:19|20)\d\d[-_.]?[01]\d(?:[-_.]?[0-3]\d)?|[0-3]\d[-_.]?[0-3]\d[-_.]?20\d\d)"
    r"(?:[-_.T ]?\d++)*+"
)
_OLD = r"[-_.](?:old|bak|backup|prev|previous)"
_EXTENSION = r"\.[A-Za-z]+"
# app.log.1, app.log-20250430, app.log.2025-04-30.0, app.log.old, app.log-1
_AFTER = re.compile(rf"(?:[-_.]{_DATE}|\.\d++|{_OLD})++$|(?<=\.log|\.out)[-_]\d++$", re.IGNORECASE)
# app-2025-04-30.log, app.2025-04-30.0.log, app.old.log, app - Copy.log, 2025-04-30-app.log
_BEFORE = re.compile(
    rf"(?:[-_.]?(?<!\d){_DATE}|{_OLD}|(?: - Copy| copy| \(\d++\))++)(?={_EXTENSION}$)"
    rf"|^{_DATE}[-_.](?=.+{_EXTENSION}$)"
)
# app.1.log, app-1.log
_NUMBER_BEFORE = re.compile(rf"[-_.]\d+(?={_EXTENSION}$)")


class Stamp(NamedTuple):
    """What is stored of a file's status."""

    size: int
    modified: float
    inode: int | None

    @classmethod
    def of(cls, status: Status) -> "Stamp":
        return cls(status.size, status.modified, status.inode)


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


class Folders:
    """The logs on the machine of the folder that a source names."""

    def __init__(self, source: Folder) -> None:
        self._source, self.host = source, source.host

    def opener(self, place: str) -> Callable[[str], contextlib.AbstractContextManager[OpenFile]]:
        return lambda name: self._source.open(f"{place.removeprefix(self.host)}/{name}")

    def files_of(self, place: str, log: str) -> list[str]:
        """A log's files as they are now. There are none if its folder has become a link."""
        if self._source.real(path := place.removeprefix(self.host)) != path:
            return []
        entries = self._source.entries(path)
        files = {name: entries[name] for name in by_log(entries, log.__eq__).get(log, [])}
        return [
            name for name, stamp in self._stamps(path, {log: files}).get(log, {}).items() if stamp
        ]

    def listing(
        self, patterns: Sequence[str], exclude: Sequence[str], is_known: Callable[[str, str], bool]
    ) -> Listing:
        """The logs that match. `is_known(place, log)` says if one was fetched before."""
        path = self._source.path
        try:
            if not self._is_folder(path):
                path, pattern = posixpath.split(path.rstrip("/"))
                while is_pattern(path) and not self._is_folder(path):
                    path, above = posixpath.split(path)
                    pattern = f"{above}/{pattern}"
                patterns = [pattern]
            path = self._source.real(path or ".")
            depths = {tuple(pattern.split("/")[:-1]) for pattern in patterns}
            entries = {name: entry for depth in depths for name, entry in self._walk(path, depth)}
        except OSError as error:
            raise etl.EtlError(
                f"Cannot list {self.host}{self._source.path}: {error.strerror or error}. "
                "Check the folder's name and permissions."
            ) from None
        except UnicodeDecodeError as error:
            raise etl.EtlError(
                f"{self.host}{path} has a name that is not UTF-8: {error.object!r}. Rename it."
            ) from None
        real = functools.cache(
            lambda folder: self._source.real(f"{path}/{folder}") if folder else path
        )

        def located(log: str) -> tuple[str, str]:
            folder, name = posixpath.split(log)
            return self.host + real(folder), name

        logs: dict[str, dict[str, Status]] = {}
        for log, files in by_log(entries, lambda log: is_known(*located(log))).items():
            for name in files:
                spellings = (log, name, COMPRESSED.sub("", name))
                if any(matches(spelling, patterns) for spelling in spellings) and not any(
                    matches(spelling, exclude) for spelling in spellings
                ):
                    logs.setdefault(log, {})[name] = entries[name]
        found = [*logs, *(name for files in logs.values() for name in files)]
        missing = [
            pattern
            for pattern in patterns
            if not is_pattern(pattern) and not any(matches(n, [pattern]) for n in found)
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
            return self._source.status(path).kind == "folder"
        except FileNotFoundError:
            return False

    def _walk(self, path: str, folders: tuple[str, ...]) -> Iterator[tuple[str, Status]]:
        """The entries of the folders that lie these patterns deep."""
        for name, entry in self._source.entries(path).items():
            if name.startswith("."):
                continue
            if not folders:
                yield name, entry
            elif matches(name, folders[:1]) and self._is_folder(f"{path}/{name}"):
                for inner, status in self._walk(f"{path}/{name}", folders[1:]):
                    yield f"{name}/{inner}", status

    def _stamps(
        self, path: str, logs: dict[str, dict[str, Status]]
    ) -> dict[str, dict[str, Stamp | None]]:
        """Of regular files alone: reading a pipe or a terminal would never end."""
        listed = {posixpath.join(path, name) for files in logs.values() for name in files}
        stamps: dict[str, dict[str, Stamp | None]] = {}
        for log, files in logs.items():
            for name, status in files.items():
                with contextlib.suppress(OSError):
                    if status.kind == "link":
                        # A link such as `current.log` is another name, not another log.
                        if (target := self._source.real(f"{path}/{name}")) in listed:
                            continue
                        status = self._source.status(target)
                if status.kind == "link":
                    stamps.setdefault(log, {})[name] = None
                elif status.kind == "file":
                    stamps.setdefault(log, {})[name] = Stamp.of(status)
        return stamps


@contextlib.contextmanager
def reach(source: str, options: SshOptions) -> Iterator[Folders]:
    """The machine that a source names. It is not connected to until it is asked something."""
    with (
        opened(source, options)
        if "://" in source
        else contextlib.nullcontext(Local(source)) as folder
    ):
        yield Folders(folder)


def by_log(names: Iterable[str], is_known: Callable[[str], bool]) -> dict[str, list[str]]:
    """Files under the name of their log. `is_known` says if a log was fetched before."""
    plain = {name: _without_rotation(name) for name in sorted(names)}
    present = set(plain.values())
    logs = defaultdict(list)
    for name, log in plain.items():
        # `worker-1.log` is a log of its own, unless there is a `worker.log` that rotates to it.
        base = _NUMBER_BEFORE.sub("", log)
        rotated = base != log and (base in present or is_known(base)) and not is_known(log)
        logs[base if rotated else log].append(name)
    return dict(logs)


def _without_rotation(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    bare = _BEFORE.sub("", _AFTER.sub("", COMPRESSED.sub("", file)))
    return folder + slash + (bare or file)


def matches(name: str, patterns: Collection[str]) -> bool:
    """As in a shell, where `*` stops at a slash, but in any letter case."""
    return any(
        name.count("/") == pattern.count("/")
        and (name == pattern or fnmatchcase(name.lower(), pattern.lower()))
        for pattern in patterns
    )


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", text))
