"""Errors for users: a message with no traceback and no secret."""

import re

from etl.core.masking import hide_secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Return the text with secrets masked and terminal control characters replaced."""
    return without_controls(hide_secrets(text))


def without_controls(text: str) -> str:
    return _CONTROL.sub("?", text)


def one_line(text: str) -> str:
    """Return the text with its line breaks and control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class EtlError(Exception):
    """An error that is shown without a traceback. Its message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class CheckFailed(EtlError):
    """The data failed a check, as opposed to an error in the code or the system."""


class DiskError(EtlError):
    """An `OSError`, such as a full disk, as a message for users."""

    original: OSError


def explained(error: BaseException) -> BaseException:
    """Return an `OSError` as a `DiskError`, which gets no traceback, and any other unchanged."""
    if isinstance(error, OSError) and error.strerror:
        disk_error = DiskError(f"{error.strerror}: {error.filename or 'while writing a file'}")
        disk_error.original = error
        return disk_error
    return error
