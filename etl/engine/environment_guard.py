"""Stops a run in an environment from changing production's files."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import luigi

from etl.core import environment, source_code
from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.engine.definition import TaskDefinition, label

# Even a read of production's DuckDB file writes to these lock files.
_LOCK_FILES = (".lock", ".queue")
# The tasks whose builds are under way in an environment.
_guarded: list[TaskDefinition] = []


def is_barred(task: luigi.Task) -> bool:
    """Whether this is a plain Luigi task in an environment. It could write anywhere."""
    has_work = callable(type(task).run) and type(task).run is not luigi.Task.run
    return has_work and not isinstance(task, TaskDefinition) and bool(environment.name())


def bar(task: luigi.Task) -> None:
    """Replace the task's `run()` with one that raises. Luigi ignores errors in event handlers."""

    def refuse() -> None:
        # Luigi reuses the instance, perhaps for a run in production.
        del vars(task)["run"]
        raise EtlError(
            f"{label(task)} is a plain Luigi task, and would write production's output. An "
            "environment only reads such outputs. Run it without --env, or make it an etl.Task."
        )

    vars(task)["run"] = refuse


@contextlib.contextmanager
def guarding(task: TaskDefinition) -> Iterator[None]:
    """In an environment, a block in which Python refuses to change production's files."""
    if not environment.name():
        yield
        return
    _install_hook()
    _guarded.append(task)
    try:
        yield
    finally:
        _guarded.pop()


@functools.cache
def _install_hook() -> None:
    # The first call of this writes a test file, which the hook would refuse.
    tempfile.gettempdir()
    sys.addaudithook(_audit_hook)


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _guarded:
        return
    for given in _paths_changed_by(event, arguments):
        if not isinstance(given, int) and _is_protected(Path(os.fsdecode(given)).resolve()):
            raise EtlError(
                f"{label(_guarded[-1])} would change {os.fsdecode(given)}, which is not the "
                "environment's. Make the file an output, with self.staged() or self.report(), "
                "put it in self.scratch, or leave it alone if etl.is_offline()."
            )


def _paths_changed_by(event: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    match event, arguments:
        case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
            return (path,)
        # With a folder's descriptor, this is a step of `shutil.rmtree`, which is checked below.
        case "os.remove" | "os.rmdir", (path, -1 | None):
            return (path,)
        case "os.truncate" | "shutil.rmtree", (path, *_):
            return (path,)
        case "os.rename", (old, new, *_):
            return old, new
    return ()


def _is_protected(path: Path) -> bool:
    """Whether a file is production's: not the environment's, not temporary, and not a cache."""
    is_own = path.is_relative_to(environment.own_dir().resolve())
    if is_own or path.suffix in _LOCK_FILES or "__pycache__" in path.parts:
        return False
    temporary = Path(tempfile.gettempdir()).resolve()
    places = (data_dir(), Path.cwd(), temporary, Path.home(), Path("/"))
    # The innermost folder decides, since the project may itself be in the temporary folder.
    place = max(filter(path.is_relative_to, places), key=lambda folder: len(folder.parts))
    if place == data_dir():
        return True
    is_cache = any(part.startswith(".") for part in path.relative_to(place).parts[:-1])
    is_system = str(path).startswith(("/dev/", "/proc/")) or source_code.is_installed(str(path))
    return not (place == temporary or is_cache or is_system)
