"""An event while its lines are being collected, and the finished error that it becomes."""

import unicodedata
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from etl.logs.formats import stack_traces
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import ERROR_LEVELS
from etl.logs.parse import fingerprints

MAX_ERROR_CHARS = 4000
_MAX_FIELD_CHARS = 250


class Event(NamedTuple):
    """One error. `offset` and `line` say where it starts in its stream."""

    offset: int
    line: int
    occurred_at: datetime | None
    level: str
    app: str | None
    module: str | None
    session_id: str | None
    error: str
    exception: str | None
    trace: str | None
    fingerprint: str


@dataclass(slots=True)
class OpenEvent:
    """An event that later lines may still add to."""

    offset: int
    line: int
    # None for lines that are below no event.
    header: Header | None
    # Whether it may become a row. Other open events only show what the lines below them belong to.
    is_wanted: bool = False
    # Its own time, or else its envelope's or that of the dated line before.
    time: str = ""
    envelope_time: str = ""
    # The text of its first line, and of the others.
    first: str = ""
    rest: list[str] = field(default_factory=list)
    last_line: int = 0
    has_trace: bool = False
    has_bad_bytes: bool = False
    # Whether it begins with a trace, and not with a logger's line.
    is_crash: bool = False
    # Whether it is a traceback below a warning or the like, which may have been logged with it.
    may_be_logged: bool = False
    # Whether it is the trace of an error that a second handler has written again.
    is_duplicate: bool = False

    def finish(self, header: Header, occurred_at: datetime | None) -> Event | None:
        """Return the error, or None if its lines show that it is not one after all."""
        message, trace = header.message, header.trace
        rest = "\n".join(self.rest).rstrip().lstrip("\n") if self.rest else ""
        if self.is_crash:
            message, trace = "", "\n".join([self.first, *self.rest]).rstrip()
            if self.may_be_logged and not stack_traces.is_uncaught(trace):
                return None
        elif rest and not self.first.startswith("{"):
            message, trace = _message_and_trace(message, rest, trace)
        message = (message.strip() or stack_traces.summary(trace or ""))[:MAX_ERROR_CHARS]
        # An accent is one character or two, depending on where the text came from.
        message = unicodedata.normalize("NFC", message)
        first_line = message.partition("\n")[0]
        # Monolog writes the name as JSON does.
        exception = header.exception and header.exception.replace("\\\\", "\\")
        exception = exception or stack_traces.exception_type(first_line, trace)
        if not header.level or (header.level not in ERROR_LEVELS and not (trace or exception)):
            return None
        app, module, session_id, exception = [
            text[:_MAX_FIELD_CHARS] if text else None
            for text in (header.app, header.module, header.session_id, exception)
        ]
        group = fingerprints.fingerprint(
            exception, first_line.replace(session_id, "0") if session_id else first_line
        )
        return Event(
            self.offset, self.line, occurred_at, header.level, app, module, session_id, message,
            exception, trace, group,
        )  # fmt: skip


def _message_and_trace(message: str, rest: str, trace: str | None) -> tuple[str, str | None]:
    """Add the lines after the first either to the message or as the trace."""
    first, _, others = rest.strip().partition("\n")
    # .NET writes the message on the line after the level.
    if not message and not stack_traces.is_trace(first):
        message, rest = first, others
    return (message, rest) if stack_traces.is_trace(rest) else (f"{message}\n{rest}", trace)
