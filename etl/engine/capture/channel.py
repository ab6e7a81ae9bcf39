"""Redirects this process's file descriptors 1 and 2 to the relay process while a task runs."""

import atexit
import contextlib
import functools
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from etl.core.masking import current_masker
from etl.engine.capture import relay

STDOUT, STDERR = 1, 2
# An empty module stands in for the package `etl`, whose import takes half a second.
RELAY_PROGRAM = (
    "import sys; etl = sys.modules['etl'] = type(sys)('etl'); etl.__path__ = sys.argv[1:]; "
    "from etl.engine.capture.relay import main; main()"
)
_EXIT_PATIENCE_SECONDS = 0.2


class _Relay:
    """The relay's process. Workers that are forked from this one share it."""

    def __init__(self) -> None:
        self.connection, theirs = socket.socketpair()
        command = [sys.executable, "-I", "-S", "-c", RELAY_PROGRAM, str(Path(__file__).parents[2])]
        files = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_OPEN, STDOUT, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, STDOUT, STDERR),
        ]
        with theirs:
            # In a session of its own, it outlasts Ctrl-C and a kill of the run's process group.
            self._pid = os.posix_spawn(
                sys.executable, command, os.environ, file_actions=files, setsid=True
            )
        atexit.register(self._reap)

    def _reap(self) -> None:
        """Wait briefly for the relay to exit. In a container, nothing else may reap it."""
        self.connection.close()
        deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
        with contextlib.suppress(ChildProcessError):
            while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.001)


_relays: list[_Relay] = []


def start_relay() -> socket.socket:
    """Start the relay unless it is running, and return the socket to it."""
    # The relay never writes to this socket, so it is readable only once the relay has died.
    if _relays and relay.readable([_relays[0].connection.fileno()]):
        _relays.pop().connection.close()
    if not _relays:
        _relays.append(_Relay())
    return _relays[0].connection


class Channel:
    """The pipes to the relay, which serve one process's tasks in turn."""

    def __init__(self) -> None:
        relay_socket = start_relay()
        self.pid = os.getpid()
        # Where each stream led before.
        self.terminals = {stream: os.dup(stream) for stream in (STDOUT, STDERR)}
        # If they led to one place, one pipe keeps their lines in order.
        output = os.pipe()
        errors = output if os.path.sameopenfile(STDOUT, STDERR) else os.pipe()
        self._pipes = {STDOUT: output, STDERR: errors}
        self._sources = {pipe[0]: self.terminals[stream] for stream, pipe in self._pipes.items()}
        self._writers: dict[int, TextIO] = {}
        self._secrets: list[str] = []
        self._control, theirs = socket.socketpair()
        self.is_broken = False
        with theirs:
            pairs = [descriptor for pair in self._sources.items() for descriptor in pair]
            socket.send_fds(relay_socket, [b"+"], [theirs.fileno(), *pairs])

    def connect(self, log: Path) -> None:
        """Send output through the relay and into this log from now on."""
        self.share_secrets()
        self._send(log=str(log))
        if not self.is_broken:
            for stream, (_, sink) in self._pipes.items():
                os.dup2(sink, stream)

    def disconnect(self) -> None:
        _flush_of_c_library()(None)
        self._restore()
        self.drain()

    def terminal(self, stream: int, like: TextIO) -> TextIO:
        """Return a writer that bypasses the relay, and writes to where a stream led before."""
        if stream not in self._writers:
            self._writers[stream] = open(  # noqa: SIM115
                self.terminals[stream], "w", 1, like.encoding, like.errors, closefd=False
            )
        return self._writers[stream]

    def share_secrets(self) -> None:
        if (secrets := current_masker().secrets) != self._secrets:
            self._secrets = secrets
            self._send(secrets=secrets)

    def drain(self) -> None:
        """Wait until what has been printed is in the log. If nothing was, this costs no wait."""
        if self.is_broken:
            return
        # In this order: the relay says that it is busy before it empties a pipe.
        if relay.readable([*self._sources]) or relay.readable([self._control.fileno()]):
            self.share_secrets()
            self._send(drain=True)
            signal = relay.BUSY
            with contextlib.suppress(OSError):
                while signal == relay.BUSY:
                    signal = self._control.recv(1)
            if signal != relay.DONE:
                self._give_up()

    def close(self) -> None:
        self._control.close()
        for writer in self._writers.values():
            with contextlib.suppress(OSError):
                writer.close()
        for descriptor in {*self.terminals.values(), *self._pipes[STDOUT], *self._pipes[STDERR]}:
            os.close(descriptor)

    def _send(self, **message: object) -> None:
        try:
            self._control.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            self._give_up()

    def _give_up(self) -> None:
        """Restore the streams after the relay was killed. The task goes on without it."""
        self.is_broken = True
        self._restore()

    def _restore(self) -> None:
        for stream, terminal in self.terminals.items():
            os.dup2(terminal, stream)


@functools.cache
def _flush_of_c_library() -> Callable[[None], object]:
    """Return C's `fflush`. Native code's `printf` keeps its output in a buffer until then."""
    import ctypes

    return ctypes.CDLL(None).fflush
