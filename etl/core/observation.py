"""Records what a build reads, so that its receipt can tell when any of it has changed."""

import abc
import ast
import contextlib
import functools
import importlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, Self

import luigi

from etl.core import run, source_code

# The class of each kind of observation, by the name that receipts store. It is imported on use.
_KINDS = {
    "setting": "etl.core.settings:SettingRead",
    "file": "etl.engine.project_files:FileRead",
    "folder": "etl.engine.project_files:FolderRead",
    "facts": "etl.storage.target:FactsRead",
    "table": "etl.warehouse.observed_tables:TableRead",
    "table facts": "etl.warehouse.table:TableFactsRead",
}


@dataclass(frozen=True)
class Reader:
    """The task that an observation belongs to."""

    label: str
    # The folder that holds its code.
    project: Path


@dataclass(frozen=True)
class BuildScope:
    """What decides whether something that a build has read is an input of its task."""

    reader: Reader
    outputs: list[luigi.Target]
    # The outputs of the tasks that it requires.
    required: list[luigi.Target]
    # The absolute paths of the files that it has written, renamed or removed.
    written: set[str]
    # The month, day or hour that the task is for, if it has one such parameter and no more.
    period: date | None


@dataclass(frozen=True)
class Observation(abc.ABC):
    """One thing that a build read, and a digest of what it found. Its fields are JSON values."""

    kind: ClassVar[str]
    name: str
    digest: str

    @abc.abstractmethod
    def has_changed(self, reader: Reader) -> bool:
        """Whether reading it now would give something else."""

    def as_input_of(self, build: BuildScope) -> Self | None:
        """Return what the receipt keeps of this read. None if it is not an input of the build."""
        return self

    def upstream_readers(self) -> set[str]:
        """See `Receipt.upstream_readers`."""
        return set()

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def stored(self) -> dict[str, Any]:
        return {"kind": self.kind, **vars(self)}

    @staticmethod
    def of(stored: Mapping[str, Any]) -> "Observation":
        fields = dict(stored)
        observation: Observation = class_of(fields.pop("kind"))(**fields)
        return observation


def class_of(kind: str) -> Any:
    module, _, name = _KINDS[kind].partition(":")
    return getattr(importlib.import_module(module), name)


def first_change(observed: Iterable[Mapping[str, Any]], reader: Reader) -> str | None:
    """Return a text that names the first of a receipt's observations to have changed, or None."""
    with untracked():
        for observation in map(Observation.of, observed):
            if observation.has_changed(reader):
                return f"{observation} changed"
    return None


Observations = dict[tuple[str, str], Observation]


@dataclass
class Recording:
    """What one build has read so far, by kind and name, and the files that it has written."""

    # Called on first use, since most builds read nothing and need no scope.
    find_scope: Callable[[set[str]], BuildScope]
    read: Observations = field(default_factory=dict)
    written: set[str] = field(default_factory=set)

    @functools.cached_property
    def scope(self) -> BuildScope:
        with untracked():
            return self.find_scope(self.written)


class _Thread(threading.local):
    is_untracked = False


# One for the process, and not for each thread, since a build may start threads.
_recording: Recording | None = None
_thread = _Thread()
# What was read at import or by a memoising function, by the top-level statement that read it.
# Later builds use the result without reading again.
_remembered: dict[ast.stmt, Observations] = defaultdict(dict)


@contextlib.contextmanager
def recording(into: Recording | None) -> Iterator[None]:
    """Add what a block reads to `into`. With None, record nothing."""
    global _recording
    outer, _recording = _recording, into
    try:
        yield
    finally:
        _recording = outer


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Record no inputs in this block. Return from `depends_on()` what matters of its reads."""
    before, _thread.is_untracked = _thread.is_untracked, True
    try:
        yield
    finally:
        _thread.is_untracked = before


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Suspend the current recording, so that other tasks can be built within this build."""
    before, _thread.is_untracked = _thread.is_untracked, False
    try:
        with recording(None):
            yield
    finally:
        _thread.is_untracked = before


def is_tracking() -> bool:
    """Whether this thread is outside any `untracked()` block."""
    return not _thread.is_untracked


def is_recording() -> bool:
    """Whether a build is under way whose reads are its inputs."""
    return _recording is not None


def current_scope() -> BuildScope | None:
    return _recording.scope if _recording else None


def note_written(paths: Iterable[str]) -> None:
    if _recording:
        _recording.written.update(paths)


def note(kind: str, name: str, observe: Callable[[], Observation | None]) -> None:
    """Record that something is being read. `observe` is called only if a task may depend on it."""
    if _thread.is_untracked:
        return
    with untracked():
        records = [_remembered[statement] for statement in _remembering_statements(kind)]
        # A build's first reading counts. If a later one differs, it has changed since.
        if _recording and (kind, name) not in _recording.read:
            records.append(_recording.read)
        if records and (observation := observe()):
            for record in records:
                record[kind, name] = observation


def remembered_by(statements: Iterable[ast.stmt]) -> list[Observation]:
    """Return what these top-level statements read at import, or read once and cached."""
    return [read for s in statements if s in _remembered for read in _remembered[s].values()]


def _remembering_statements(kind: str) -> Iterator[ast.stmt]:
    """Yield the user's top-level statements on the call stack that keep what is being read."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        name, file = frame.f_globals.get("__name__") or "", frame.f_code.co_filename
        # The frames beyond these are the program that started the run, or an importing module.
        if name.startswith(("luigi.worker", "etl.engine.walk", "importlib._bootstrap")):
            return
        if source_code.is_users(name, file):
            module, line = source_code.module_at(name, Path(file)), frame.f_lineno
            statement = module.statement_at(line)
            # A file that is cached on `self` does not count, since an object often serves one
            # build.
            is_kept = module.is_memoising(line, in_objects=kind == "setting")
            if statement and (is_kept or _is_importing(frame, statement)):
                yield statement
        frame = frame.f_back


def _is_importing(frame: FrameType, statement: ast.stmt) -> bool:
    if frame.f_code.co_name != "<module>":
        return False
    # A script's top level also starts runs, and then looks at their results.
    is_guard = source_code.is_main_guard(statement)
    return frame.f_globals["__name__"] != "__main__" or not (is_guard or run.latest())
