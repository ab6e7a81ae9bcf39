"""paramiko's SFTP client, made safe to interrupt."""

import sys
from typing import Any

import paramiko


class Client(paramiko.SFTPClient):
    """Waits for no reply while a Ctrl-C is on its way up.

    The interrupt may have cut a request or a reply in half. Closing an open file would then wait
    for ever, or fail with an error that hides the interrupt. The server closes it in any case.
    """

    def _request(self, *arguments: Any) -> Any:
        _pass_on_interrupt()
        return super()._request(*arguments)  # type: ignore[misc]

    def _read_response(self, waitfor: int | None = None) -> Any:
        _pass_on_interrupt()
        return super()._read_response(waitfor)  # type: ignore[misc]


def _pass_on_interrupt() -> None:
    if isinstance(error := sys.exception(), KeyboardInterrupt):
        raise error
