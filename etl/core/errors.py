"""What users see of a fault: a message with no traceback, and no secret."""

import re

from etl.core.masking import hide_secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With no password or token, and with nothing that would steer a terminal."""
    return without_controls(hide_secrets(text))


def without_controls(text: str) -> str:
    return _CONTROL.sub("?", text)


def one_line(text: str) -> str:
    """A value from a file, with its line breaks and control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class EtlError(Exception):
    """A user's mistake or a source's fault. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class CheckFailed(EtlError):
    """The rows are at fault, so older ones might pass."""


class DiskError(EtlError):
    """What the system said of a file, as a sentence."""

    original: OSError


def explained(error: BaseException) -> BaseException:
    """A full or read-only disk is no bug, and gets no traceback."""
    if isinstance(error, OSError) and error.strerror:
        sentence = DiskError(f"{error.strerror}: {error.filename or 'while writing a file'}")
        sentence.original = error
        return sentence
    return error
