"""Atomic writes, locks and temporary folders in the data folder."""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from etl.core.digests import digest
from etl.core.environment import own_dir
from etl.core.log import log
from etl.core.settings import data_dir

_PLAIN = re.compile(r"[a-z0-9][a-z0-9 .-]{0,47}")


def safe_name(text: str) -> str:
    """Return a readable file name that no other text maps to, even where the disk ignores case."""
    if _PLAIN.fullmatch(text):
        return text.replace(" ", "+")
    readable = re.sub(r"[^a-z0-9.]+", "-", text.lower())[-32:].strip(".-")
    return f"{readable or 'x'}~{digest(text)[:12]}"


def shown(path: Path) -> str:
    """Return a path as users would type it: relative if it is below the working directory."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def draft_of(path: Path) -> Path:
    """Return the temporary name for writing `path`: a hidden file in the same folder."""
    return path.with_name(f".{path.name}.tmp")


def scratch_folder() -> Path:
    """Return the folder for the drafts and temporary files of running builds."""
    return _state_folder(own_dir(), "scratch")


@functools.lru_cache(maxsize=16)
def _state_folder(root: Path, name: str) -> Path:
    # Cached, because every task asks several times and `Path` objects are slow to make.
    return root / "state" / name


def make_folder(path: Path) -> None:
    """Create a folder. If that creates the data folder, only its owner can enter it."""
    if not path.is_dir():
        if not (root := data_dir()).is_dir() and path.is_relative_to(root):
            make_private_folder(root)
        path.mkdir(parents=True, exist_ok=True)


def make_private_folder(path: Path) -> None:
    """Create a folder and its missing parents with mode 0700. Those that exist keep their modes."""
    # A parent may be a data folder too, as `data` is for `data/demo`.
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)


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
    make_folder(path.parent)
    try:
        draft.write_text(text, encoding="utf-8")
        if durable:
            flush(draft)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        flush(path.parent)


@contextlib.contextmanager
def lock(key: str) -> Iterator[None]:
    """Hold an exclusive lock among all processes that share the data folder. A kill releases it."""
    with _lock_file(digest(key)) as descriptor:
        if not _try_flock(descriptor):
            notice = threading.Timer(2, log.info, ["waiting   for another run, which has %s", key])
            notice.start()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            finally:
                notice.cancel()
        yield


@contextlib.contextmanager
def try_lock(key: str) -> Iterator[bool]:
    """As `lock`, but yields False at once if another process holds it."""
    with _lock_file(digest(key)) as descriptor:
        yield _try_flock(descriptor)


def _try_flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _lock_file(name: str) -> Iterator[int]:
    folder = _state_folder(own_dir(), "locks")
    make_folder(folder)
    descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        # Closing alone would leave the lock with any process that was forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextlib.contextmanager
def workspace(key: str, drafts: Sequence[Path]) -> Iterator[Path]:
    """Yield the path of a build's scratch folder, and remove that and the drafts afterwards.

    The caller holds the lock `key`. The drafts are listed in a file, so that `clear_abandoned()`
    can remove them after a kill.
    """
    root = os.fsencode(f"{data_dir()}/")
    listing = scratch_folder() / f"{digest(key)}.drafts"
    _clear(listing, drafts)
    for folder in {listing.parent, *(draft.parent for draft in drafts)}:
        make_folder(folder)
    try:
        listing.write_bytes(b"\0".join(bytes(draft).removeprefix(root) for draft in drafts))
        yield listing.with_suffix("")
    finally:
        _clear(listing, drafts)


def clear_abandoned() -> None:
    """Remove what killed runs left behind: any workspace whose lock nobody holds."""
    for listing in scratch_folder().glob("*.drafts"):
        with contextlib.suppress(OSError), _lock_file(listing.stem) as descriptor:
            if _try_flock(descriptor):
                names = filter(None, os.fsdecode(listing.read_bytes()).split("\0"))
                _clear(listing, [data_dir() / name for name in names])


def _clear(listing: Path, drafts: Sequence[Path]) -> None:
    if (scratch := listing.with_suffix("")).exists():
        shutil.rmtree(scratch, ignore_errors=True)
    for path in (*drafts, listing):
        path.unlink(missing_ok=True)
