"""Records which of the user's files and folders a task reads.

Python reports each file that it opens to an audit hook. DuckDB and Arrow open files in C++, which
the hook does not see. So a file also counts as read when a query or the task's code names it.
"""

import contextlib
import functools
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, Self

from etl.core import environment, observation, source_code
from etl.core.digests import digest, file_digest, file_version, is_secret_variable
from etl.core.errors import EtlError
from etl.core.observation import BuildScope, Observation, Reader
from etl.core.settings import config_path, data_dir
from etl.core.task_code import Code

_MISSING = "missing"
# A file up to this size is hashed in every run. A larger one only if its size or times differ.
_SMALL_BYTES = 1 << 20
_VIRTUAL = ("/proc/", "/sys/", "/dev/")
_SYSTEM = (*_VIRTUAL, "/etc/", "/usr/", "/run/", "/System/", "/Library/")
_CODE = (".py", ".pyc", ".so")
_IMPORTERS = ("importlib._bootstrap", "importlib.metadata", "importlib_metadata")
_SECRETS = (".pem", ".key", ".env", ".crt", ".p12")
# All that etl keeps in the data folder. Users put files of their own beside these.
_FOLDERS = ("raw", "staged", "quarantine", "reports", "history", "state", environment.FOLDER)
_WAREHOUSE = "warehouse.duckdb"
_QUOTED = re.compile(r"(?='([^'\n]{1,1000})')|(?=\"([^\"\n]{1,1000})\")")
_FILE_NAME = re.compile(r"[^\n\0']{1,1000}(\.[A-Za-z]\w{0,9}|/\*)")
_PLAIN_NAME = re.compile(r"[\w./-]{0,200}\w")
_EXISTENCE_TESTS = ("exists", "is_file", "isfile")


@dataclass(frozen=True)
class _PathRead(Observation):
    # Whether the name starts at the task's project, and not at the working directory.
    in_project: bool = False

    def path(self, reader: Reader) -> Path:
        return reader.project / self.name if self.in_project else Path(self.name)

    def as_input_of(self, build: BuildScope) -> Self | None:
        path, project = Path(os.path.abspath(self.name)), build.reader.project  # noqa: PTH100
        read = self._without_outputs(path, build) if _may_be_input(path, project) else None
        if read and Path(self.name).is_absolute() and path.is_relative_to(project):
            return replace(read, name=str(path.relative_to(project)), in_project=True)
        return read

    def _without_outputs(self, path: Path, build: BuildScope) -> Self | None:
        """Return this read without the files that the build wrote. None if nothing is left."""
        raise NotImplementedError


@dataclass(frozen=True)
class FileRead(_PathRead):
    kind = "file"
    # For a large file: a digest of its size and times. It is not hashed again while they stay the
    # same.
    version: str = ""

    @classmethod
    def at(cls, name: str) -> Self | None:
        path = Path(name).absolute()
        if not path.exists():
            return cls(name, _MISSING)
        if not (path.is_file() and os.access(path, os.R_OK)):
            return None
        is_large = path.stat().st_size > _SMALL_BYTES
        return cls(name, file_digest(path), version=digest(file_version(path)) if is_large else "")

    def has_changed(self, reader: Reader) -> bool:
        path = self.path(reader).absolute()
        if not path.is_file():
            return self.digest != _MISSING
        return digest(file_version(path)) != self.version and file_digest(path) != self.digest

    def _without_outputs(self, path: Path, build: BuildScope) -> Self | None:
        # A file that is gone by now was temporary.
        is_output = str(path) in build.written or (self.digest != _MISSING and not path.exists())
        return None if is_output else self


@dataclass(frozen=True)
class FolderRead(_PathRead):
    """The names in a folder, or those that match a pattern."""

    kind = "folder"
    # The names that the build wrote there, which do not count. Slashes separate them.
    written: str = ""

    @classmethod
    def at(cls, pattern: str) -> Self:
        names = _listing(Path(pattern))
        _seen_listings[digest(names)] = names
        return cls(pattern, digest(names))

    def has_changed(self, reader: Reader) -> bool:
        written = self.written.split("/")
        return digest([n for n in _listing(self.path(reader)) if n not in written]) != self.digest

    def _without_outputs(self, path: Path, build: BuildScope) -> Self | None:
        touched = {file.name for file in map(Path, build.written) if file.parent == path.parent}
        names = _seen_listings[self.digest]
        if not touched:
            return self
        if not path.parent.exists():
            return None
        others = digest([name for name in names if name not in touched])
        written = sorted(name for name in touched if (path.parent / name).exists())
        return replace(self, digest=others, written="/".join(written))

    def __str__(self) -> str:
        return f"list of files {self.name}"


# The names in each listing that was read, by the listing's digest.
_seen_listings: dict[str, list[str]] = {}


def _listing(pattern: Path) -> list[str]:
    names = (os.path.basename(path) for path in _matches(str(pattern)))  # noqa: PTH119
    ignored = {"__pycache__"}
    # At import, the settings may not be readable yet.
    with contextlib.suppress(EtlError):
        ignored.add(data_dir().name)
        if pattern.parent.resolve() == data_dir():
            names = (name for name in names if not _is_etl_data(f"{data_dir()}/{name}"))
    return [name for name in names if name not in ignored]


def _is_etl_data(path: str) -> bool:
    """Whether an absolute path is in etl's part of the data folder."""
    root = f"{data_dir()}/"
    first = path.removeprefix(root).partition("/")[0]
    is_warehouse = first == _WAREHOUSE or first.startswith(f"{_WAREHOUSE}.")
    return path.startswith(root) and (first in _FOLDERS or is_warehouse)


def _matches(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207


def _may_be_input(path: Path, project: Path) -> bool:
    """False for etl's data, the settings file, secrets, and system, library and hidden files."""
    text = str(path)
    if _is_etl_data(str(path.resolve())) or path == config_path().absolute():
        return False
    if text.endswith(_SECRETS) or (path.suffix != ".sql" and _names_a_secret(path)):
        return False
    homes = [home for home in (project, Path.cwd()) if home.name and path.is_relative_to(home)]
    if homes and source_code.is_installed(text) == source_code.is_installed(f"{homes[0]}/"):
        path = path.relative_to(homes[0])
    elif text.startswith(_SYSTEM) or source_code.is_installed(text):
        return False
    return not any(part.startswith(".") for part in path.parts)


def _names_a_secret(path: Path) -> bool:
    """Whether a file is named like `token.txt`. A table such as `sort_keys.csv` is always data."""
    return path.suffix not in (".csv", ".tsv", ".parquet") and is_secret_variable(path.stem)


def note_file(path: str | os.PathLike[str]) -> None:
    """Record that a file is being read."""
    name = os.path.normpath(path)
    if not (observation.is_recording() and _is_etl_data(name)):
        observation.note(FileRead.kind, name, functools.partial(_observe, FileRead, name))


def _observe(kind: type[FileRead | FolderRead], name: str) -> Observation | None:
    # A build reads much of the data folder, and hashing that would be wasted.
    if observation.is_recording() and _is_etl_data(str(Path(name).resolve())):
        return None
    return kind.at(name)


def note_files_in_query(sql: str) -> None:
    """Record the files that a query names in quotes as read."""
    if not observation.is_recording():
        return
    for text in _quoted(sql):
        if ("." in text[1:] or "*" in text) and not _is_etl_data(text):
            for read in _reads_named_by(text, Path()):
                observation.note(read.kind, read.name, functools.partial(replace, read))


def _quoted(text: str) -> set[str]:
    return {single or double for single, double in _QUOTED.findall(text)}


def named_in_code(code: Code) -> list[Observation]:
    """Return a read of each file that a string in the code names.

    A name is looked for in the working directory, beside the module, and in the folders that the
    code names.
    """
    names = {
        (folder, name)
        for folder, text in code.texts
        for name in {text, *_quoted(f"'{text}'"), *_quoted(text)}
        if _FILE_NAME.fullmatch(name) and not name.endswith(_CODE) and "://" not in name
    }
    reads, tests_existence = [], not code.names.isdisjoint(_EXISTENCE_TESTS)
    below = _named_folders(code) if names else []
    for folder, name in sorted(names):
        # After an f-string's placeholder, a name starts with a slash.
        found = _reads_named_by(name, Path()) or _reads_named_by(name.lstrip("/"), folder)
        found += [read for each in below for read in _reads_named_by(name.lstrip("/"), each)]
        if not found and tests_existence and _PLAIN_NAME.fullmatch(name):
            places = (os.path.normpath(base / name) for base in (Path(), folder, *below))
            found = [FileRead(place, _MISSING) for place in places if not Path(place).exists()]
        reads += found
    return reads


def _named_folders(code: Code) -> list[Path]:
    """Return the folders that the code names piece by piece, as in `HERE / "lookups" / "2026"`."""
    words = {text for _, text in code.texts if _PLAIN_NAME.fullmatch(text) and text[0] != "/"}
    level, found = {Path(), *(folder for folder, _ in code.texts)}, set[Path]()
    for _ in range(2):
        level = {base / word for base in level for word in words if (base / word).is_dir()}
        found |= level
    return sorted(found)


def versions(reads: Iterable[Observation]) -> dict[Observation, object]:
    """Return, for each file or listing, a value that changes when it is written."""
    paths = {read: Path(read.name) for read in reads}
    return {r: file_version(p) if p.is_file() else _listing(p) for r, p in paths.items()}


def _reads_named_by(text: str, folder: Path) -> list[Observation]:
    """Return the reads of the file, or of the pattern's files, that a text names in a folder."""
    if not _FILE_NAME.fullmatch(text) or text.endswith(_CODE) or "://" in text:
        return []
    reads: list[Observation | None] = []
    with observation.untracked(), contextlib.suppress(OSError):
        if Path(name := os.path.normpath(folder / text)).is_file():
            reads = [_observe(FileRead, name)]
        # A bare `*.csv` is meant for some other folder.
        elif re.match(r"[^*?\[]*\w[^*?\[]*[*?\[]", text) and (found := _matches(name)):
            reads = [_observe(FolderRead, name), *(_observe(FileRead, path) for path in found)]
    return [read for read in reads if read]


@functools.cache
def watch() -> None:
    """Install the audit hook, which sees each file that this process opens from now on."""
    source_code.keep_imported()
    sys.addaudithook(_audit_hook)


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if (handle := _HANDLERS.get(event)) and observation.is_tracking():
        if handle is not _on_exec and _is_import_machinery(sys._getframe(1)):
            return
        # An error here would be raised by the call that is being reported.
        with contextlib.suppress(OSError, ValueError, SyntaxError):
            handle(*arguments)


def _is_import_machinery(frame: FrameType | None) -> bool:
    """Whether Python is looking for modules, or a library is reading its own files at import."""
    while frame:
        name = frame.f_globals.get("__name__") or ""
        if name.startswith(_IMPORTERS):
            return True
        if name.startswith("etl.") or source_code.is_users(name, frame.f_code.co_filename):
            return False
        frame = frame.f_back
    return False


def _on_open(path: object, mode: object = None, flags: int = os.O_RDONLY) -> None:
    if flags & (os.O_WRONLY | os.O_RDWR):
        _on_change(path)
    else:
        for name in _file_names(path):
            note_file(name)


def _on_list(folder: object) -> None:
    for name in _file_names("." if folder is None else folder):
        pattern = os.path.normpath(f"{glob.escape(name)}/*")
        observation.note(FolderRead.kind, pattern, functools.partial(_observe, FolderRead, pattern))


def _on_change(*paths: object) -> None:
    observation.note_written(os.path.abspath(name) for name in _file_names(*paths))  # noqa: PTH100


def _on_exec(code: Any) -> None:
    file = getattr(code, "co_filename", "")
    if file.endswith(".py") and not source_code.is_installed(file):
        with observation.untracked():
            source_code.keep(file)


def _file_names(*paths: object) -> Iterator[str]:
    for path in paths:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            if not name.endswith(_CODE) and not name.startswith(_VIRTUAL):
                yield name


_HANDLERS: dict[str, Any] = {
    "open": _on_open,
    "etl.file_digest": _on_open,
    "sqlite3.connect": _on_open,
    "os.listdir": _on_list,
    "os.scandir": _on_list,
    "os.rename": _on_change,
    "os.remove": _on_change,
    "exec": _on_exec,
}
