"""A small process that copies what child processes and native code print to terminal and log.

A thread could not do this. It would die with a crashing task, before it had read the last words,
and native code that holds the interpreter's lock would wait for ever on a full pipe.

Each process that runs tasks sends it a control socket and some pipes: see `channel.py`. It imports
only the standard library, so that it starts in a hundredth of a second.
"""

import codecs
import contextlib
import json
import os
import select
import socket
from pathlib import Path

from etl.core.masking import remember_secret
from etl.engine.capture.log_file import Lines, LogFile

# The relay's two signals: it is about to read some output, and it has dealt with all output.
BUSY, DONE = b"!", b"."
# More than a pipe holds, so one read empties it.
_READ_BYTES = 1 << 20


class _Pipe:
    def __init__(self, source: int, terminal: int) -> None:
        self.source, self.terminal = source, terminal
        self.lines: Lines | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def copy(self, chunk: bytes) -> None:
        if self.lines:
            self.lines.write(self._decoder.decode(chunk))
            self.lines.flush()
        # The terminal may be gone, and the log still wants the rest.
        with contextlib.suppress(OSError):
            while chunk:
                chunk = chunk[os.write(self.terminal, chunk) :]


class _Client:
    """A process that runs tasks. It is served until all its pipes are closed."""

    def __init__(self, control: int, *descriptors: int) -> None:
        self.control: socket.socket | None = socket.socket(fileno=control)
        self.pipes = list(map(_Pipe, descriptors[::2], descriptors[1::2]))
        self._unparsed = b""
        self._is_busy = False

    def descriptors(self) -> list[int]:
        control = [self.control.fileno()] if self.control else []
        return [*control, *(pipe.source for pipe in self.pipes)]

    def serve(self) -> None:
        if self._copy_output():
            # More output may have come just before the request to drain did.
            self._copy_output()
            self._is_busy = False
            self._signal(DONE)

    def _copy_output(self) -> bool:
        """Copy what the pipes hold, and return whether the client is waiting for that."""
        ready = readable([pipe.source for pipe in self.pipes])
        if ready and not self._is_busy:
            self._is_busy = True
            self._signal(BUSY)
        chunks = {p: os.read(p.source, _READ_BYTES) for p in self.pipes if p.source in ready}
        # Messages are read after the output, so that each log and secret named before it is known.
        is_waiting = self._handle_messages()
        for pipe, chunk in chunks.items():
            if chunk:
                pipe.copy(chunk)
            else:
                self.pipes.remove(pipe)
                os.close(pipe.source)
                os.close(pipe.terminal)
        return is_waiting

    def _handle_messages(self) -> bool:
        *lines, self._unparsed = (self._unparsed + self._receive()).split(b"\n")
        messages = list(map(json.loads, lines))
        for message in messages:
            for secret in message.get("secrets", ()):
                remember_secret(secret)
            if "log" in message:
                for pipe in self.pipes:
                    pipe.lines = Lines(LogFile(Path(message["log"])))
        return any("drain" in message for message in messages)

    def _receive(self) -> bytes:
        received = b""
        while self.control and readable([self.control.fileno()]):
            chunk = b""
            with contextlib.suppress(ConnectionError):
                chunk = self.control.recv(1 << 16)
            received += chunk
            if not chunk:
                self.control.close()
                self.control = None
        return received

    def _signal(self, signal: bytes) -> None:
        if self.control:
            with contextlib.suppress(OSError):
                self.control.send(signal)


def readable(descriptors: list[int], milliseconds: int | None = 0) -> set[int]:
    """Return the descriptors that have something to read, or are closed at the other end."""
    # `select.select` fails in a process with more than 1,024 open files.
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(milliseconds)}


def main() -> None:
    """Serve clients until all are gone. Each new client sends its descriptors on standard input."""
    os.closerange(3, 1024)
    parent, is_open = socket.socket(fileno=0), True
    clients: list[_Client] = []
    while is_open or clients:
        watched = [descriptor for client in clients for descriptor in client.descriptors()]
        ready = readable([0, *watched] if is_open else watched, None)
        for client in clients:
            if ready.intersection(client.descriptors()):
                client.serve()
        clients = [client for client in clients if client.descriptors()]
        if 0 in ready:
            greeting, descriptors, _, _ = socket.recv_fds(parent, 1, 5)
            is_open = bool(greeting)
            if descriptors:
                clients.append(_Client(*descriptors))
