"""A folder on this machine."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from etl.sources.folders.base import BLOCK, Folder, OpenFile, Status, draft_of
from etl.storage import disk


class Local(Folder):
    def __init__(self, path: str = "/") -> None:
        self.path = str(Path(path).expanduser())

    def entries(self, path: str) -> dict[str, Status]:
        found = {}
        with os.scandir(path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    found[entry.name] = Status.of(entry.stat(follow_symlinks=False))
        return found

    def status(self, path: str) -> Status:
        return Status.of(Path(path).stat())

    def real(self, path: str) -> str:
        return os.path.realpath(path, strict=True)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        with Path(path).open("rb", buffering=0) as file:

            def blocks(start: int, end: int) -> Iterator[bytes]:
                while start < end and (
                    block := os.pread(file.fileno(), min(BLOCK, end - start), start)
                ):
                    start += len(block)
                    yield block

            yield OpenFile(Status.of(os.fstat(file.fileno())), blocks)

    def put(self, file: Path, path: str) -> None:
        draft = Path(draft_of(path))
        try:
            draft.touch()
            # Keep the permissions of the file that is replaced, in case it was made private.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                draft.chmod(Path(path).stat().st_mode | 0o200)
            shutil.copyfile(file, draft)
            disk.flush(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        disk.flush(draft.parent)

    def make_folder(self, path: str) -> None:
        if not (folder := Path(path)).is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            disk.flush(folder.parent)

    def remove(self, path: str) -> None:
        if (found := Path(path)).is_dir() and not found.is_symlink():
            found.rmdir()
        else:
            found.unlink()
