"""The one exception that users see without a traceback."""

import re

_URL_PASSWORD = re.compile(r"(://[^/\s:]*:)\S*@")


def hide_passwords(text: str) -> str:
    """Mask the password of every URL in `text`."""
    return _URL_PASSWORD.sub(r"\1***@", text)


class EtlError(Exception):
    """A user's mistake or a source's fault. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_passwords(message))


def explained(error: BaseException) -> BaseException:
    """A full or read-only disk is no bug, and gets no traceback."""
    if isinstance(error, OSError) and error.strerror:
        return EtlError(f"{error.strerror}: {error.filename or 'while writing a file'}")
    return error
