"""One task's log: masked lines of text, in a file of limited size.

The task's process and the relay both write to it. The relay has only the standard library.
"""

import contextlib
import fcntl
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from etl.core.masking import hide_secrets

FORMAT = 1
FIRST_LINE = "# etl task log, format {}\n"
MOST_BYTES = 1_000_000
LEFT_OUT = b"[Lines are left out here: a task's log is limited to 1 MB.]\n"
_LONGEST_LINE = 24_000
# The cut of a long line may go through a secret, which would then not be recognised.
_LONGEST_SECRET = 4_000
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")

# The start and the end of one write, as offsets in the file.
Span = tuple[int, int]


@dataclass(frozen=True)
class LogFile:
    """A log that is created by the first write. Disk errors are ignored, and never fail a task."""

    path: Path

    def append(self, text: str, replacing: Span | None = None) -> Span | None:
        """Add whole lines. They take the place of an earlier write, if that is still the last."""
        content = _masked(text)
        with contextlib.suppress(OSError), self._locked() as file:
            if replacing and replacing[1] == file.tell():
                file.seek(file.truncate(replacing[0]))
            start = file.tell()
            file.write(content)
            if file.tell() <= MOST_BYTES:
                return start, file.tell()
            _leave_out_middle(file)
        return None

    def mask_again(self) -> None:
        """Mask the file again, since a value may have been written before it became a secret."""
        if self.path.exists():
            with contextlib.suppress(OSError), self._locked() as file:
                file.seek(0)
                _rewrite(file, _masked(file.read().decode(errors="replace")))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """Open for reading and writing, at its end."""
        if not self.path.exists():
            # Not with `parents`: the history may have been removed since the run began.
            self.path.parent.parent.mkdir(exist_ok=True)
            self.path.parent.mkdir(exist_ok=True)
            self.path.touch()
        with self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not file.seek(0, 2):
                    file.write(FIRST_LINE.format(FORMAT).encode())
                yield file
                file.flush()
            finally:
                # Closing alone would leave the lock with any process that was forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)


class Lines:
    """Joins one stream's writes into lines, since a secret may be split between two writes."""

    def __init__(self, log: LogFile) -> None:
        self._log = log
        self._unfinished = ""
        self._written: Span | None = None

    def write(self, text: str) -> None:
        *whole, rest = (self._unfinished + text).split("\n")
        self._unfinished = _last_drawn(rest)[:_LONGEST_LINE]
        if whole:
            self._log.append("".join(map(_line, whole)), self._written)
            self._written = None

    def flush(self) -> None:
        """Write the unfinished line too, in case of a kill. It is replaced when it grows."""
        if self._unfinished:
            self._written = self._log.append(_line(self._unfinished), self._written)


def _last_drawn(line: str) -> str:
    """Return the text after the last carriage return. A progress bar keeps redrawing its line."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]


def _line(text: str) -> str:
    text = _last_drawn(text).rstrip("\r")
    if len(text) >= _LONGEST_LINE:
        kept = hide_secrets(_TERMINAL_CODE.sub("", text[:_LONGEST_LINE]))[:-_LONGEST_SECRET]
        text = f"{kept} [The rest of this line is left out.]"
    return f"{text}\n"


def _masked(text: str) -> bytes:
    return hide_secrets(_TERMINAL_CODE.sub("", text)).encode(errors="backslashreplace")


def _leave_out_middle(file: BinaryIO) -> None:
    """Keep the start and the end, with room to grow so that this is seldom done."""
    file.seek(0)
    content = file.read()
    start = content[: content.rfind(b"\n", 0, MOST_BYTES // 4) + 1].partition(LEFT_OUT)[0]
    _rewrite(file, start + LEFT_OUT + content[-MOST_BYTES // 2 :].partition(b"\n")[2])


def _rewrite(file: BinaryIO, content: bytes) -> None:
    """Replace the content in place, since the other writer may be waiting for this file's lock."""
    file.seek(0)
    file.write(content)
    file.truncate()
