"""A read-only SFTP server on loopback, so that the demo needs no sshd."""

import contextlib
import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paramiko
from paramiko.common import AUTH_FAILED, AUTH_SUCCESSFUL, OPEN_SUCCEEDED
from paramiko.sftp import SFTP_NO_SUCH_FILE


class _Login(paramiko.ServerInterface):
    def __init__(self, password: str) -> None:
        self._password = password

    def check_auth_password(self, username: str, password: str) -> int:
        return AUTH_SUCCESSFUL if password == self._password else AUTH_FAILED

    def check_channel_request(self, kind: str, chanid: int) -> int:
        return OPEN_SUCCEEDED


class _Handle(paramiko.SFTPHandle):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.readfile = path.open("rb")

    def stat(self) -> paramiko.SFTPAttributes:
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))


class _Files(paramiko.SFTPServerInterface):
    """Shows `root` as `/`."""

    def __init__(self, login: _Login, root: Path) -> None:
        super().__init__(login)
        self._root = root

    def _local(self, path: str) -> Path:
        return self._root / self.canonicalize(path).lstrip("/")

    def stat(self, path: str) -> Any:
        local = self._local(path)
        return _described(local) if local.exists() else SFTP_NO_SUCH_FILE

    def list_folder(self, path: str) -> Any:
        local = self._local(path)
        return [*map(_described, local.iterdir())] if local.is_dir() else SFTP_NO_SUCH_FILE

    def open(self, path: str, flags: int, attr: paramiko.SFTPAttributes) -> Any:
        local = self._local(path)
        return _Handle(local) if local.is_file() else SFTP_NO_SUCH_FILE


def _described(path: Path) -> paramiko.SFTPAttributes:
    return paramiko.SFTPAttributes.from_stat(path.stat(), path.name)


@contextlib.contextmanager
def serving(root: Path, password: str) -> Iterator[tuple[int, str]]:
    """Serve a folder to any user with the password. Yields the port and the public host key."""
    key = paramiko.ECDSAKey.generate()

    class Session(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            # A client that was killed has stopped listening.
            gone = contextlib.suppress(paramiko.SSHException, EOFError, OSError)
            with gone, paramiko.Transport(self.request) as transport:
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files, root)
                transport.start_server(server=_Login(password))
                transport.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Session) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1], f"{key.get_name()} {key.get_base64()}"
        finally:
            server.shutdown()
