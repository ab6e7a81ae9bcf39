"""Finds the logs in a folder, on this machine or over SFTP.

A *log* is a live file such as `app.log`, together with its rotated files. A *place* is a host and a
folder's real path, so that all the ways to name a folder give the same place.
"""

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
_AFTER_EXTENSION = re.compile(
    rf"(?:[-_.]{_DATE}|\.\d++|{_OLD})++$|(?<=\.log|\.out)[-_]\d++$", re.IGNORECASE
)
# app-2025-04-30.log, app.2025-04-30.0.log, app.old.log, app - Copy.log, 2025-04-30-app.log
_BEFORE_EXTENSION = re.compile(
    rf"(?:[-_.]?(?<!\d){_DATE}|{_OLD}|(?: - Copy| copy| \(\d++\))++)(?={_EXTENSION}$)"
    rf"|^{_DATE}[-_.](?=.+{_EXTENSION}$)"
)
# app.1.log, app-1.log
_NUMBER_BEFORE_EXTENSION = re.compile(rf"[-_.]\d+(?={_EXTENSION}$)")


class Stamp(NamedTuple):
    """The parts of a file's status that show whether it has changed."""

    size: int
    modified: float
    inode: int | None

    @classmethod
    def of(cls, status: Status) -> "Stamp":
        return cls(status.size, status.modified, status.inode)


@dataclass(frozen=True)
class Listing:
    """The logs that a source has."""

    # By place, log and file. A link that leads nowhere has no stamp, and an absent log no files.
    places: dict[str, dict[str, dict[str, Stamp | None]]]

    def logs(self) -> list[tuple[str, str]]:
        return [(place, log) for place, logs in self.places.items() for log in logs]

    def files_of(self, place: str, log: str) -> dict[str, Stamp | None]:
        if not (files := self.places.get(place, {}).get(log)):
            raise etl.EtlError(f"{place} has no {log}. Check the name in logs.files.")
        return {name: stamp and Stamp(*stamp) for name, stamp in files.items()}


class Machine:
    """The machine that a source is on."""

    def __init__(self, source: Folder) -> None:
        self._source, self.host = source, source.host

    def opener(self, place: str) -> Callable[[str], contextlib.AbstractContextManager[OpenFile]]:
        """Return a function that opens a file of this place by its name."""
        return lambda name: self._source.open(f"{place.removeprefix(self.host)}/{name}")

    def files_of(self, place: str, log: str) -> list[str]:
        """Return the names of a log's files now. There are none if its folder has become a link."""
        if self._source.real(path := place.removeprefix(self.host)) != path:
            return []
        entries = self._source.entries(path)
        files = {name: entries[name] for name in group_by_log(entries, log.__eq__).get(log, [])}
        return [
            name for name, stamp in self._stamps(path, {log: files}).get(log, {}).items() if stamp
        ]

    def listing(
        self, patterns: Sequence[str], exclude: Sequence[str], is_known: Callable[[str, str], bool]
    ) -> Listing:
        """List the logs that match. `is_known(place, log)` says if a log was fetched before."""
        path, patterns, entries = self._entries(patterns)

        @functools.cache
        def place_of(folder: str) -> str:
            return self.host + (self._source.real(f"{path}/{folder}") if folder else path)

        def located(log: str) -> tuple[str, str]:
            folder, name = posixpath.split(log)
            return place_of(folder), name

        logs: dict[str, dict[str, Status]] = {}
        for log, files in group_by_log(entries, lambda log: is_known(*located(log))).items():
            for name in files:
                spellings = (log, name, COMPRESSED.sub("", name))
                is_wanted = any(matches(spelling, patterns) for spelling in spellings)
                if is_wanted and not any(matches(spelling, exclude) for spelling in spellings):
                    logs.setdefault(log, {})[name] = entries[name]
        stamps = self._stamps(path, logs)
        if not stamps:
            raise etl.EtlError(
                f"{self.host}{path} has no file that matches {', '.join(patterns)}. "
                "Check the source, or name the files in the setting logs.files."
            )

        places: dict[str, dict[str, Any]] = defaultdict(dict)
        for log, stamped in stamps.items():
            place, name = located(log)
            places[place][name] = {posixpath.basename(file): stamped[file] for file in stamped}
        # A log that is named and absent is listed with no files, so that only its own fetch fails.
        found = [*logs, *(name for files in logs.values() for name in files)]
        for pattern in patterns:
            if not is_pattern(pattern) and not any(matches(name, [pattern]) for name in found):
                places[self.host + path][pattern] = {}
        return Listing(places)

    def _entries(self, patterns: Sequence[str]) -> tuple[str, Sequence[str], dict[str, Status]]:
        """Return the source's folder, the patterns that apply in it, and its entries.

        A source that is itself a file or a pattern takes the place of the given patterns.
        """
        path = self._source.path
        try:
            if not self._is_folder(path):
                path, pattern = posixpath.split(path.rstrip("/"))
                while is_pattern(path) and not self._is_folder(path):
                    path, above = posixpath.split(path)
                    pattern = f"{above}/{pattern}"
                patterns = [pattern]
            path = self._source.real(path or ".")
            subfolders = {tuple(pattern.split("/")[:-1]) for pattern in patterns}
            entries = {name: entry for each in subfolders for name, entry in self._walk(path, each)}
        except OSError as error:
            raise etl.EtlError(
                f"Cannot list {self.host}{self._source.path}: {error.strerror or error}. "
                "Check the folder's name and permissions."
            ) from None
        except UnicodeDecodeError as error:
            raise etl.EtlError(
                f"{self.host}{path} has a name that is not UTF-8: {error.object!r}. Rename it."
            ) from None
        return path, patterns, entries

    def _is_folder(self, path: str) -> bool:
        try:
            return self._source.status(path).kind == "folder"
        except FileNotFoundError:
            return False

    def _walk(self, path: str, folders: tuple[str, ...]) -> Iterator[tuple[str, Status]]:
        """Yield the entries of the subfolders that match `folders`, one pattern for each level."""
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
        """Return the stamps of the regular files. Reading a pipe or a terminal would never end."""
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
def connect(source: str, options: SshOptions) -> Iterator[Machine]:
    """Yield the source's machine. The connection is made on first use."""
    with (
        opened(source, options)
        if "://" in source
        else contextlib.nullcontext(Local(source)) as folder
    ):
        yield Machine(folder)


def group_by_log(names: Iterable[str], is_known: Callable[[str], bool]) -> dict[str, list[str]]:
    """Group file names by their log's name. `is_known` says if a log was fetched before."""
    plain = {name: _without_rotation(name) for name in sorted(names)}
    present = set(plain.values())
    logs = defaultdict(list)
    for name, log in plain.items():
        # `worker-1.log` is a log of its own, unless there is a `worker.log` that rotates to it.
        base = _NUMBER_BEFORE_EXTENSION.sub("", log)
        rotated = base != log and (base in present or is_known(base)) and not is_known(log)
        logs[base if rotated else log].append(name)
    return dict(logs)


def _without_rotation(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    bare = _BEFORE_EXTENSION.sub("", _AFTER_EXTENSION.sub("", COMPRESSED.sub("", file)))
    return folder + slash + (bare or file)


def matches(name: str, patterns: Collection[str]) -> bool:
    """Whether a pattern matches the name, in any letter case. `*` stops at a slash."""
    return any(
        name.count("/") == pattern.count("/")
        and (name == pattern or fnmatchcase(name.lower(), pattern.lower()))
        for pattern in patterns
    )


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", text))
