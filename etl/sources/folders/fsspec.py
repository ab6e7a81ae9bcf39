"""A folder at any URL that an installed fsspec package serves, such as hdfs://."""

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etl.sources.folders.base import BLOCK, Folder, OpenFile, Status


class Fsspec(Folder):
    """The fsspec package handles the login, and decides whether `put()` is atomic."""

    def __init__(self, files: Any, path: str) -> None:
        self._files, self.path = files, path

    def entries(self, path: str) -> dict[str, Status]:
        listed = {each["name"].rstrip("/"): each for each in self._files.ls(path, detail=True)}
        # An object store may list a folder's own marker.
        inside = (name for name in listed if name.strip("/") != path.strip("/"))
        return {posixpath.basename(name): _status(listed[name]) for name in inside}

    def status(self, path: str) -> Status:
        return _status(self._files.info(path))

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        with self._files.open(path, "rb") as file:

            def blocks(start: int, end: int) -> Iterator[bytes]:
                file.seek(start)
                while start < end and (block := file.read(min(BLOCK, end - start))):
                    start += len(block)
                    yield block

            yield OpenFile(self.status(path), blocks)

    def put(self, file: Path, path: str) -> None:
        self._files.put_file(str(file), path)

    def make_folder(self, path: str) -> None:
        self._files.makedirs(path, exist_ok=True)

    def remove(self, path: str) -> None:
        self._files.rm(path, recursive=True)


def _status(found: Mapping[str, Any]) -> Status:
    # Type and size are the only fields that all fsspec packages provide.
    return Status("folder" if found["type"] == "directory" else "file", found["size"] or 0)
