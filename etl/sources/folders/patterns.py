"""The files of a folder that match a pattern."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from etl.core.errors import EtlError
from etl.sources.folders.base import Folder, Status

# Hidden files, Office's lock files, and the temporary files of editors and uploaders.
_IGNORED = re.compile(r"^(\.|~\$)|(~|\.(tmp|part|partial|filepart|crdownload))$", re.IGNORECASE)


@dataclass
class Matches:
    """The result of a search. Files are named by their paths within the folder."""

    files: dict[str, Status] = field(default_factory=dict)
    # The folders that cannot be listed and the links that lead nowhere, each with the reason.
    faults: dict[str, str] = field(default_factory=dict)
    # The entries at the top of the folder, whether they match or not.
    names: list[str] = field(default_factory=list)


def matching(folder: Folder, patterns: Iterable[str]) -> Matches:
    """Find the files that match shell patterns, ignoring case. `**` is any number of folders."""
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
        if not parts or parts[-1] == "**":
            parts.append("*")
        search.descend("", parts)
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
            self._listed[within] = {n: s for n, s in entries.items() if not _IGNORED.search(n)}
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
                if status.kind == "folder" or self._links_to_outside_folder(within + name, status):
                    self.descend(f"{within}{name}/", rest)
            elif status.kind == "file":
                self.found.files[within + name] = status
            elif status.kind == "link":
                self._links.add(within + name)

    def follow_links(self) -> None:
        """Add the links to files. Skip one, such as `latest.csv`, whose file matches already."""
        folder, files = self._folder, self.found.files
        if not self._links:
            return
        root = folder.real(folder.path)
        known = {f"{root}/{name}" for name in files}
        for name in sorted(self._links):
            try:
                status, real = folder.status(folder.at(name)), folder.real(folder.at(name))
            except OSError as error:
                self.found.faults[name] = error.strerror or str(error)
                continue
            if status.kind == "file" and real not in known:
                known.add(real)
                files[name] = status

    def _links_to_outside_folder(self, name: str, status: Status) -> bool:
        """Whether this is a link to a folder outside. One inside is searched by its own name."""
        if status.kind != "link":
            return False
        folder, path = self._folder, self._folder.at(name)
        try:
            if folder.status(path).kind != "folder":
                return False
            return not f"{folder.real(path)}/".startswith(f"{folder.real(folder.path)}/")
        except OSError:
            return False
