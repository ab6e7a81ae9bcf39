"""A task's error as text: a short summary for the history, and the whole traceback for its log."""

import traceback
from pathlib import Path
from types import TracebackType
from typing import TypeGuard

import luigi
from luigi.task_register import TaskClassException

from etl.core import luigi_internals, source_code
from etl.core.errors import DiskError, EtlError, explained
from etl.core.masking import hide_secrets
from etl.storage import disk

# The messages of these errors are written for users, and need no traceback.
EXPECTED = (EtlError, TaskClassException, luigi.parameter.ParameterException, luigi.RPCError)
_LONGEST_MESSAGE = 2_000


def summary(error: BaseException | str) -> str:
    """Return a short text for an error.

    An expected error gives its message. A bug gives its type and message, and on the second line
    the last line of the user's code that led to it.
    """
    if isinstance(error, str):
        return hide_secrets(error)
    error = explained(error)
    is_expected = isinstance(error, EXPECTED) or luigi_internals.is_failed_check(error)
    if is_expected and not isinstance(error, DiskError):
        return hide_secrets(str(error)) or repr(error)
    raised = _original(error)
    # A file that cannot be compiled has no frame.
    if _is_python_syntax_error(raised):
        place = _place(raised.filename or "", raised.lineno, f": {(raised.text or '').strip()}")
        return f"{type(raised).__name__}: {raised.msg}\n{place}"
    message = hide_secrets(str(error)).strip()[:_LONGEST_MESSAGE]
    first, *rest = f"{type(raised).__name__}: {message}".removesuffix(": ").splitlines()
    places = [_describe(place) for place in _users_frames(raised)[-1:]]
    return "\n".join([first, *places, *rest])


def trace(error: BaseException | str) -> str:
    """Return the traceback from the user's first frame on, without the engine's frames."""
    if isinstance(error, str):
        return error
    raised = _original(error)
    # If no frame is the user's, etl's frames are shown only when the error may be a bug in etl.
    is_explained = isinstance(raised, EtlError) or _is_python_syntax_error(raised)
    start = next(iter(_users_frames(raised)), None if is_explained else raised.__traceback__)
    return "".join(traceback.format_exception(type(raised), raised, start)).rstrip()


def _original(error: BaseException) -> BaseException:
    return error.original if isinstance(error, DiskError) else error


def _is_python_syntax_error(error: BaseException) -> TypeGuard[SyntaxError]:
    """Other parsers, such as that of XML, raise `SyntaxError` too."""
    return isinstance(error, SyntaxError) and str(error.filename).endswith(".py")


def _users_frames(error: BaseException) -> list[TracebackType]:
    found, place = [], error.__traceback__
    while place:
        frame = place.tb_frame
        if source_code.is_users(frame.f_globals.get("__name__") or "", frame.f_code.co_filename):
            found.append(place)
        place = place.tb_next
    return found


def _describe(place: TracebackType) -> str:
    [frame] = traceback.extract_tb(place, 1)
    return _place(frame.filename, frame.lineno, f", in {frame.name}: {frame.line}")


def _place(file: str, line: int | None, code: str) -> str:
    return hide_secrets(f"{disk.shown(Path(file))}, line {line}{code}")
