"""Removes the envelope that Docker, Kubernetes, syslog or journald puts around each line."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from etl.logs.formats.levels import LEVELS, SYSLOG_LEVELS
from etl.logs.formats.times import MONTH


class Entry(NamedTuple):
    """The text that an application wrote, and the fields of its envelope."""

    text: str
    # Identifies the process or stream, since several may write to one file. Empty with no envelope.
    writer: str = ""
    time: str = ""
    level: str | None = None
    app: str | None = None
    # Whether the runtime split a long line, which the writer's next entry continues.
    is_partial: bool = False


@dataclass(frozen=True)
class Envelope:
    name: str
    # `TEXT` stands for the application's line.
    sample: str
    # Matches up to the application's line.
    pattern: str


_ISO = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d++)?(?:Z|[+-]\d\d:?\d\d)"
_NO_LEVEL = rf"(?!(?i:{'|'.join(LEVELS)})[ :\[])"

ENVELOPES = [
    Envelope(
        "CRI: containerd, CRI-O",
        "2026-03-01T10:00:05.000111222Z stderr F TEXT",
        rf"(?P<time>{_ISO}) (?P<stream>stdout|stderr) (?:F|(?P<partial>P))(?: |$)",
    ),
    Envelope(
        "Docker Compose",
        "web-1  | TEXT",
        rf"{_NO_LEVEL}(?P<app>[a-z][\w.-]{{0,80}}+) ++\|(?: |$)",
    ),
    Envelope(
        "kubectl logs --prefix",
        "[pod/web-1/shop] TEXT",
        r"\[pod/(?P<host>[^/ ]++)/(?P<app>[^\] ]++)\] ?",
    ),
    Envelope(
        "syslog, journalctl",
        "Mar  1 10:00:05 web1 shop[44]: TEXT",
        r"(?:<(?P<priority>\d{1,3})>)?"
        rf"(?P<time>{MONTH} [ \d]?\d \d\d:\d\d:\d\d(?:\.\d++)?|{_ISO}(?<!Z))"
        rf" (?![A-Z][a-z]++ [a-z]++:)(?:{_NO_LEVEL}(?P<host>[\w.-]++) |(?=[\w-]++\[))"
        rf"{_NO_LEVEL}(?P<app>[\w./@()-]++)(?:\[(?P<process>[\w.-]++)\])?:(?: |$)",
    ),
    Envelope(
        "syslog, RFC 5424",
        "<14>1 2026-03-01T10:00:05Z web1 shop 44 - - TEXT",
        rf"<(?P<priority>\d{{1,3}})>1 (?P<time>{_ISO}) (?P<host>\S++) (?P<app>\S++) "
        r"(?P<process>\S++) \S++ (?:-|(?:\[(?:[^\]\\]|\\.)*+\])++) ?",
    ),
    Envelope(
        "docker logs --timestamps",
        "2026-03-01T10:00:05.000111222Z TEXT",
        r"(?P<time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z)(?: |$)",
    ),
]
# For the prefilter: finds lines that must be read although they have no word such as ERROR.
HINT = r'^<\d+>|"PRIORITY" ?: ?"[0-3]"|"MESSAGE" ?: ?\[| std(?:out|err) P |[^n]","stream":"std'

_COLOUR = r"\x1b\[[0-9;]{0,20}m"
_UNWANTED = re.compile(rf"{_COLOUR}|[\0\r\ufeff]")
# rsyslog writes a control character as # and its number in octal.
_SYSLOG_ESCAPES = {"#012": "\n", "#011": "\t", "#015": ""}


def clean(text: str) -> str:
    """Remove colour codes, NULs and carriage returns, and make no-break spaces plain."""
    if not text.isascii():
        # No-break spaces come with text from a web page, and in Java's times before AM and PM.
        text = text.replace("\xa0", " ").replace("\u202f", " ")
    if "\x1b" in text or "\0" in text or "\ufeff" in text:
        return _UNWANTED.sub("", text)
    return text.replace("\r", "")


def clean_json_text(text: str) -> str:
    """Like `clean`, and replace lone surrogates, which JSON can spell and no warehouse takes."""
    return clean(text.encode(errors="replace").decode())


def unwrap(line: str) -> Entry:
    """Split a line into its text and its envelope's fields, if it has an envelope."""
    if line.startswith("{"):
        return _from_json(line) or Entry(line)
    entry = _from_prefix(line)
    # Compose and kubectl put their prefix before Docker's timestamp.
    if entry and not entry.time and (inner := _from_prefix(entry.text)) and inner.time:
        return inner._replace(writer=entry.writer, app=entry.app)
    return entry or Entry(line)


@functools.cache
def _patterns() -> list[re.Pattern[str]]:
    return [re.compile(envelope.pattern) for envelope in ENVELOPES]


def _from_prefix(line: str) -> Entry | None:
    for pattern in _patterns():
        if found := pattern.match(line):
            break
    else:
        return None
    fields, text = found.groupdict(), line[found.end() :]
    if "priority" in fields:
        for escape, character in _SYSLOG_ESCAPES.items():
            text = text.replace(escape, character)
    priority = fields.get("priority")
    return Entry(
        text,
        " ".join(filter(None, map(fields.get, ("host", "app", "process", "stream")))),
        fields.get("time", ""),
        SYSLOG_LEVELS[str(int(priority) % 8)] if priority else None,
        fields.get("app"),
        bool(fields.get("partial")),
    )


def _from_json(line: str) -> Entry | None:
    """Read a line of Docker's json-file driver or of `journalctl -o json`."""
    is_docker = '"stream"' in line and '"log"' in line
    if not (is_docker or '"__REALTIME_TIMESTAMP"' in line):
        return None
    try:
        record = json.loads(line, strict=False)
        return _from_docker(record) if is_docker else _from_journal(record)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _from_docker(record: dict[str, Any]) -> Entry:
    text = clean_json_text(record["log"])
    writer, time = str(record["stream"]), str(record["time"])
    return Entry(text.removesuffix("\n"), writer, time, is_partial=not text.endswith("\n"))


def _from_journal(record: dict[str, Any]) -> Entry:
    text = record["MESSAGE"] or ""
    # A message with control characters is a list of its bytes.
    text = clean_json_text(bytes(text).decode(errors="replace") if isinstance(text, list) else text)
    app = clean_json_text(record.get("CONTAINER_NAME") or record.get("SYSLOG_IDENTIFIER") or "")
    # Docker gives all that a container writes to stderr the priority of an error.
    priority = None if "CONTAINER_ID" in record else record.get("PRIORITY")
    return Entry(
        text,
        f"{record.get('_HOSTNAME')} {app} {record.get('_PID')}",
        str(record["__REALTIME_TIMESTAMP"]),
        SYSLOG_LEVELS.get(str(priority)),
        app or None,
    )
