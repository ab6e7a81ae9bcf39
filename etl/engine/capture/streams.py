"""Stands in for `sys.stdout` and `sys.stderr` while a task runs.

What Python prints is in the log by the time that `print` returns. It keeps its order among log
records, and the streams still lead to the terminal or the notebook that they led to.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TextIO

from etl.core import observation
from etl.engine.capture.channel import STDERR, STDOUT, Channel
from etl.engine.capture.log_file import Lines, LogFile

_lock = threading.RLock()


def _renew_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Capture:
    """One task's output on its way to the log."""

    def __init__(self, log: LogFile, channel: Channel | None) -> None:
        self.log = log
        self.channel = channel
        self.pid = os.getpid()
        self._is_writing = False
        self.lines = {"stdout": Lines(log), "stderr": Lines(log)}

    def in_order(self, write: Callable[[], object]) -> None:
        """Call `write` once all that child processes have printed so far is in the log."""
        with _lock, observation.untracked():
            # A signal handler or a finaliser is printing, and would wait for its own thread's lock.
            if self._is_writing:
                return
            self._is_writing = True
            try:
                # A process that the task has forked would take the replies meant for its parent.
                if self.channel and self.pid == os.getpid():
                    self.channel.drain()
                write()
            finally:
                self._is_writing = False

    def keep(self, text: str) -> None:
        """Write to the log alone."""
        self.in_order(lambda: Lines(self.log).write(text))


# The innermost is last, since one task's build may start another's.
_captures: list[Capture] = []


def _current() -> Capture | None:
    """Return the innermost capture. None in a forked child, whose output goes through the relay."""
    return _captures[-1] if _captures and _captures[-1].pid == os.getpid() else None


class _Tee:
    """Writes to a stream and to the current task's log.

    It looks up the task at each write, because a log handler may keep it after its task has ended.
    """

    def __init__(self, name: str, stream: TextIO) -> None:
        self._name = name
        self._stream = stream

    def write(self, text: str) -> int:
        if not ((capture := _current()) and isinstance(text, str)):
            return self._stream.write(text)
        capture.in_order(lambda: capture.lines[self._name].write(text))
        # A reader that has left, as `head` does, is no reason for a task to fail.
        with _lock, contextlib.suppress(BrokenPipeError):
            self.unlogged().write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if capture := _current():
            capture.in_order(capture.lines[self._name].flush)
            with _lock, contextlib.suppress(BrokenPipeError):
                self.unlogged().flush()
        self._stream.flush()

    def isatty(self) -> bool:
        return self.unlogged().isatty()

    # A stream that was opened on a file thinks that it can seek, but its descriptor now leads to a
    # pipe. So `reconfigure`, `buffer` and `detach`, which change the encoding, must bypass it.

    def reconfigure(self, **options: Any) -> None:
        self.unlogged().reconfigure(**options)  # type: ignore[attr-defined]

    @functools.cached_property
    def buffer(self) -> BinaryIO:
        if (descriptor := _descriptor(self._stream)) not in (STDOUT, STDERR):
            return self._stream.buffer
        return open(descriptor, "wb", buffering=0, closefd=False)

    def detach(self) -> BinaryIO:
        return self.buffer

    def unlogged(self) -> TextIO:
        """Return a stream to the terminal that bypasses the relay."""
        channel = capture.channel if (capture := _current()) else None
        if not channel or (descriptor := _descriptor(self._stream)) not in channel.terminals:
            return self._stream
        return channel.terminal(descriptor, self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def capturing(capture: Capture) -> Iterator[None]:
    before = {name: getattr(sys, name) for name in capture.lines}
    tees = {
        name: stream if isinstance(stream, _Tee) else _Tee(name, stream)
        for name, stream in before.items()
        if stream is not None
    }
    _flush(tees.values())
    with _lock:
        if capture.channel:
            capture.channel.connect(capture.log.path)
        _captures.append(capture)
    vars(sys).update(tees)
    try:
        yield
    finally:
        _flush([*tees.values(), *(getattr(sys, name) for name in tees)])
        # A stream that the task has put in place stays, as it would without us.
        vars(sys).update({name: before[name] for name in tees if getattr(sys, name) is tees[name]})
        with _lock:
            _captures.remove(capture)
            if capture.channel:
                capture.channel.disconnect()
            if (outer := _current()) and outer.channel:
                outer.channel.connect(outer.log.path)


def share_secrets() -> None:
    """Tell the relay of a new secret, before a child process can print it."""
    if (capture := _current()) and capture.channel:
        with _lock:
            capture.channel.share_secrets()


def is_logged(stream: object) -> bool:
    """Whether what is written to this stream reaches the log."""
    return isinstance(stream, _Tee) or _descriptor(stream) in (STDOUT, STDERR)


def print_unlogged(text: str) -> None:
    """Write to standard error, and not to the log of the task under way."""
    stream = sys.stderr.unlogged() if isinstance(sys.stderr, _Tee) else sys.stderr
    if capture := _current():
        capture.in_order(lambda: None)
    # A reader that has left, as `head` does, is no reason for a run to fail.
    with contextlib.suppress(BrokenPipeError):
        stream.write(text)
        stream.flush()


def _descriptor(stream: Any) -> int | None:
    try:
        return int(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return None


def _flush(streams: Iterable[_Tee | TextIO]) -> None:
    for stream in streams:
        # It may be closed or None, or its reader may have left.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
