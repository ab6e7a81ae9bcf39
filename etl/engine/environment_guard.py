"""Keeps a run in an environment from changing anything of production's."""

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

# A query takes its turn at production's DuckDB file through these.
_LOCK_FILES = (".lock", ".queue")
# The tasks whose builds are under way in an environment.
_guarded: list[TaskDefinition] = []


def is_barred(task: luigi.Task) -> bool:
    """Whether it is a plain Luigi task in an environment. Nobody knows where such a task writes."""
    has_work = callable(type(task).run) and type(task).run is not luigi.Task.run
    return has_work and not isinstance(task, TaskDefinition) and bool(environment.name())


def bar(task: luigi.Task) -> None:
    """Make the task fail in the place of running. Luigi ignores an error in an event's handler."""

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
    _listen()
    _guarded.append(task)
    try:
        yield
    finally:
        _guarded.pop()


@functools.cache
def _listen() -> None:
    # The first call writes a file, to find a folder that works.
    tempfile.gettempdir()
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    for given in _changed_by(event, arguments) if _guarded else ():
        if not isinstance(given, int) and _is_productions(Path(os.fsdecode(given)).resolve()):
            raise EtlError(
                f"{label(_guarded[-1])} would change {os.fsdecode(given)}, which is not the "
                "environment's. Make the file an output, with self.staged() or self.report(), "
                "put it in self.scratch, or leave it alone if etl.is_offline()."
            )


def _changed_by(event: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    match event, arguments:
        case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
            return (path,)
        # Otherwise the name is within a folder that `shutil.rmtree` has opened.
        case "os.remove" | "os.rmdir", (path, -1 | None):
            return (path,)
        case "os.truncate" | "shutil.rmtree", (path, *_):
            return (path,)
        case "os.rename", (old, new, *_):
            return old, new
    return ()


def _is_productions(path: Path) -> bool:
    """Any file is, but for the environment's own, temporary ones and libraries' caches."""
    is_own = path.is_relative_to(environment.own_dir().resolve())
    if is_own or path.suffix in _LOCK_FILES or "__pycache__" in path.parts:
        return False
    temporary = Path(tempfile.gettempdir()).resolve()
    places = (data_dir(), Path.cwd(), temporary, Path.home(), Path("/"))
    # The nearest one decides, as when the project is itself in the temporary folder.
    place = max(filter(path.is_relative_to, places), key=lambda folder: len(folder.parts))
    if place == data_dir():
        return True
    is_cache = any(part.startswith(".") for part in path.relative_to(place).parts[:-1])
    is_system = str(path).startswith(("/dev/", "/proc/")) or source_code.is_installed(str(path))
    return not (place == temporary or is_cache or is_system)
