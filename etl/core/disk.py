"""Atomic writes, locks and scratch space in the data folder."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from etl.core.receipt import digest
from etl.core.settings import data_dir

log = logging.getLogger("luigi-interface.etl")

_PLAIN = re.compile(r"[a-z0-9][a-z0-9 .-]{0,47}")


def safe_name(text: str) -> str:
    """A readable file name that no other text maps to, even where the disk ignores case."""
    if _PLAIN.fullmatch(text):
        return text.replace(" ", "+")
    readable = re.sub(r"[^a-z0-9.]+", "-", text.lower())[-32:].strip(".-")
    return f"{readable or 'x'}~{digest(text)[:12]}"


def shown(path: Path) -> str:
    """A path as users would type it: relative when it lies below the working directory."""
    return str(path.relative_to(here) if path.is_relative_to(here := Path.cwd()) else path)


def draft_of(path: Path) -> Path:
    """Where `path` is written first: on the same disk, and outside any reader's pattern."""
    return path.with_name(f".{path.name}.tmp")


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a small file in one step. The caller holds the lock that covers it."""
    draft = draft_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(text, encoding="utf-8")
    if durable:
        flush(draft)
    draft.replace(path)
    if durable:
        flush(path.parent)


@contextlib.contextmanager
def lock(key: str) -> Iterator[None]:
    """Hold `key` against every process that shares the data folder. A kill releases it."""
    with contextlib.ExitStack() as held:
        if not _acquire(held, digest(key), wait=2):
            log.info("waiting   for another run that is using %s", key)
            _acquire(held, digest(key), wait=-1)
        yield


@contextlib.contextmanager
def try_lock(key: str) -> Iterator[bool]:
    """As `lock`, but yields False at once if another process holds it."""
    with contextlib.ExitStack() as held:
        yield _acquire(held, digest(key), wait=0)


def _acquire(held: contextlib.ExitStack, name: str, wait: float) -> bool:
    import filelock

    path = data_dir() / "state/locks" / name
    try:
        held.enter_context(filelock.FileLock(path, timeout=wait))
    except filelock.Timeout:
        return False
    return True


@contextlib.contextmanager
def workspace(key: str, drafts: Sequence[Path]) -> Iterator[Path]:
    """A scratch folder for the holder of `key`, removed with the drafts even after a kill."""
    folder = data_dir() / "state/scratch" / digest(key)
    if folder.exists():
        _clear(folder)
    folder.mkdir(parents=True)
    try:
        listing = "\0".join(os.path.relpath(draft, data_dir()) for draft in drafts)
        (folder / ".drafts").write_text(listing, encoding="utf-8")
        for draft in drafts:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.unlink(missing_ok=True)
        yield folder
    finally:
        _clear(folder)


def clear_abandoned() -> None:
    """Remove what killed runs left behind: any workspace whose lock nobody holds."""
    for folder in (data_dir() / "state/scratch").glob("*"):
        with contextlib.ExitStack() as held:
            if _acquire(held, folder.name, wait=0):
                _clear(folder)


def _clear(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        for draft in filter(None, (folder / ".drafts").read_text(encoding="utf-8").split("\0")):
            (data_dir() / draft).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
