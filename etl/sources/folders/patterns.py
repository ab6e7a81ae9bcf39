"""The files of a folder that match a pattern."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from etl.core.errors import EtlError
from etl.sources.folders.base import Folder, Status

# Hidden files, Office's lock files, and what editors and uploaders write on the way.
_NO_DATA = re.compile(r"^(\.|~\$)|(~|\.(tmp|part|partial|filepart|crdownload))$", re.IGNORECASE)


@dataclass
class Matches:
    """All by their paths within the folder."""

    files: dict[str, Status] = field(default_factory=dict)
    # The folders that cannot be listed and the links that lead nowhere, each with the reason.
    faults: dict[str, str] = field(default_factory=dict)
    # What the folder itself holds, whether it matches or not.
    names: list[str] = field(default_factory=list)


def matching(folder: Folder, patterns: Iterable[str]) -> Matches:
    """As in a shell, but in either case. `**` stands for any number of folders."""
    search = _Search(folder)
    try:
        search.found.names = list(search.entries(""))
    except OSError as error:
        raise EtlError(
            f"Cannot list {folder}: {error.strerror or error}. Check the address, the login, and "
            "that it may read the folder."
        ) from None
    for pattern in patterns:
        parts = [part for part in pattern.lower().split("/") if part not in ("", ".")]
        search.descend("", [*parts, "*"] if parts[-1:] in ([], ["**"]) else parts)
    search.follow_links()
    return search.found


class _Search:
    def __init__(self, folder: Folder) -> None:
        self.found = Matches()
        self._folder = folder
        self._listed: dict[str, dict[str, Status]] = {}
        self._links: set[str] = set()

    def entries(self, within: str) -> dict[str, Status]:
        if within not in self._listed:
            try:
                entries = self._folder.entries(self._folder.at(within))
            except UnicodeDecodeError as error:
                raise EtlError(
                    f"{self._folder} has a name that is not UTF-8: {error.object!r}. Rename it."
                ) from None
            self._listed[within] = {n: s for n, s in entries.items() if not _NO_DATA.search(n)}
        return self._listed[within]

    def descend(self, within: str, parts: list[str]) -> None:
        part, *rest = parts
        try:
            entries = self.entries(within)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self.found.faults[within] = error.strerror or str(error)
            return
        if part == "**":
            self.descend(within, rest)
        matches = re.compile(fnmatch.translate(part)).match
        for name, status in entries.items():
            if not matches(name.lower()):
                continue
            if part == "**":
                # Not through links, which may lead in a circle.
                if status.kind == "folder":
                    self.descend(f"{within}{name}/", parts)
            elif rest:
                if status.kind == "folder" or self._is_folder_elsewhere(within + name, status):
                    self.descend(f"{within}{name}/", rest)
            elif status.kind == "file":
                self.found.files[within + name] = status
            elif status.kind == "link":
                self._links.add(within + name)

    def follow_links(self) -> None:
        """A link such as `latest.csv` may be another name of a file, and not another file."""
        folder, files = self._folder, self.found.files
        root = folder.real(folder.path) if self._links else ""
        known = {f"{root}/{name}" for name in files} if self._links else set()
        for name in sorted(self._links):
            try:
                status, real = folder.status(folder.at(name)), folder.real(folder.at(name))
            except OSError as error:
                self.found.faults[name] = error.strerror or str(error)
                continue
            if status.kind == "file" and real not in known:
                known.add(real)
                files[name] = status

    def _is_folder_elsewhere(self, name: str, status: Status) -> bool:
        """Whether it is a link to a folder that has no other name here."""
        folder = self._folder
        try:
            return (
                status.kind == "link"
                and folder.status(folder.at(name)).kind == "folder"
                and not f"{folder.real(folder.at(name))}/".startswith(
                    f"{folder.real(folder.path)}/"
                )
            )
        except OSError:
            return False
