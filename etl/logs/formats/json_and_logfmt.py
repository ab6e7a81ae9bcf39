"""Reads JSON and logfmt records. `RECORDS` has an entry and a sample for each logger."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etl.logs.formats.envelopes import clean_json_text
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import SYSLOG_LEVELS, by_word, level_of
from etl.logs.formats.text_layouts import POSTGRES_LEVELS
from etl.logs.formats.times import STAMP


@dataclass(frozen=True)
class Record:
    """The keys that one logger uses. They match in any letter case, and `a.b` may be nested."""

    name: str
    # An error with the message `Boom`.
    sample: str
    # For each field of a `Header`, the keys that may hold it. Those of other entries apply too.
    keys: Mapping[str, str]
    # If set, this entry applies only to records that have this key, and comes first for them.
    only_with: str = ""
    levels: Mapping[str, str] = field(default_factory=dict)


_AT = '"2026-03-01T10:00:05Z"'
_OTEL_LEVELS = {
    str(4 * step + number): level
    for step, level in enumerate(["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"])
    for number in range(1, 5)
}

# Where a record has several keys for a field, the first here is used.
RECORDS = [
    Record(
        "log4j 2, logback",
        '{"instant": {"epochSecond": 1772359205}, "level": "ERROR", "formattedMessage": "Boom"}',
        {
            "time": "timeMillis instant.epochSecond",
            "message": "formattedMessage",
            "module": "loggerName",
            "exception": "thrown.name throwable.className",
            "trace": "thrown.extendedStackTrace",
        },
    ),
    Record(
        "ECS, Logstash",
        f'{{"@timestamp": {_AT}, "log.level": "error", "message": "Boom"}}',
        {
            "time": "@timestamp",
            "level": "log.level",
            "message": "message",
            "app": "service.name",
            "module": "log.logger logger_name",
            "session_id": "session.id",
            "exception": "error.type",
            "trace": "error.stack_trace stack_trace",
        },
    ),
    # Beside `levelname`, a `level` of 40 is Python's ERROR and not pino's WARN.
    Record(
        "python-json-logger",
        '{"asctime": "2026-03-01 10:00:05,000", "levelname": "ERROR", "message": "Boom"}',
        {"time": "asctime", "level": "levelname", "trace": "exc_info"},
    ),
    Record(
        "Monolog",
        f'{{"message": "Boom", "level": 400, "level_name": "ERROR", "datetime": {_AT}}}',
        {
            "time": "datetime.date datetime",
            "level": "level_name",
            "module": "channel",
            "exception": "context.exception.class",
            "trace": "context.exception.trace",
        },
    ),
    Record(
        "winston, structlog, Elasticsearch",
        f'{{"timestamp": {_AT}, "level": "error", "event": "Boom"}}',
        {
            "time": "timestamp",
            "level": "level",
            "message": "msg event",
            "app": "service app application",
            "module": "logger component",
            "session_id": "session_id sessionId",
            "trace": "stacktrace stack exception",
        },
    ),
    Record(
        "pino, Bunyan, zap, zerolog, slog, logrus",
        '{"time": 1772359205000, "level": 50, "msg": "Boom"}',
        {
            "time": "time ts",
            "module": "name",
            "exception": "err.type err.name",
            "trace": "err.stack error.stack",
        },
    ),
    Record(
        "logfmt",
        't=2026-03-01T10:00:05Z lvl=eror msg="Boom"',
        {"time": "t", "level": "lvl"},
    ),
    Record(
        "Google Cloud",
        f'{{"timestamp": {_AT}, "severity": "ERROR", "jsonPayload": {{"message": "Boom"}}}}',
        {
            "time": "timestamp.seconds",
            "level": "severity",
            "message": "textPayload jsonPayload.message",
        },
    ),
    Record(
        ".NET",
        f'{{"Timestamp": {_AT}, "LogLevel": "Error", "Category": "Shop", "Message": "Boom"}}',
        {"level": "LogLevel", "module": "Category"},
    ),
    Record(
        "Serilog",
        f'{{"Timestamp": {_AT}, "Level": "Error", "MessageTemplate": "Boom"}}',
        {"message": "RenderedMessage MessageTemplate", "module": "SourceContext"},
    ),
    Record(
        "Serilog's compact format",
        f'{{"@t": {_AT}, "@mt": "Boom", "@l": "Error"}}',
        {"time": "@t", "level": "@l", "message": "@m @mt", "trace": "@x"},
        only_with="@t",
        levels={"": "INFO"},
    ),
    Record(
        "HashiCorp's hclog",
        f'{{"@timestamp": {_AT}, "@level": "error", "@message": "Boom"}}',
        {"level": "@level", "message": "@message", "module": "@module"},
    ),
    Record(
        "Rust's tracing",
        f'{{"timestamp": {_AT}, "level": "ERROR", "fields": {{"message": "Boom"}}}}',
        {"message": "fields.message", "module": "target"},
    ),
    Record(
        "Loguru",
        '{"record": {"level": {"name": "ERROR"}, "message": "Boom", '
        '"time": {"timestamp": 1772359205.0}}}',
        {
            "time": "record.time.timestamp",
            "level": "record.level.name",
            "message": "record.message",
            "module": "record.name",
            "exception": "record.exception.type",
        },
        only_with="record",
    ),
    Record(
        "MongoDB",
        f'{{"t": {{"$date": {_AT}}}, "s": "E", "c": "NETWORK", "ctx": "conn1", "msg": "Boom"}}',
        {"time": "t.$date", "level": "s", "module": "c"},
        only_with="s",
        levels=by_word(DEBUG="D1 D2 D3 D4 D5"),
    ),
    Record(
        "PostgreSQL",
        '{"timestamp": "2026-03-01 10:00:05.000 UTC", "error_severity": "ERROR", '
        '"message": "Boom"}',
        {"level": "error_severity", "app": "application_name"},
        only_with="error_severity",
        levels=POSTGRES_LEVELS,
    ),
    Record(
        "MySQL",
        f'{{"prio": 1, "msg": "Boom", "time": {_AT}, "subsystem": "Server", "label": "Error"}}',
        {"level": "label", "module": "subsystem"},
        only_with="prio",
    ),
    Record(
        "GELF",
        '{"version": "1.1", "short_message": "Boom", "timestamp": 1772359205, "level": 3}',
        {"message": "short_message", "trace": "full_message"},
        only_with="short_message",
        levels=SYSLOG_LEVELS,
    ),
    *(
        Record(
            f"OpenTelemetry, with {key}",
            f'{{"timeUnixNano": "1772359205000000000", "{key}": {value}, "body": "Boom"}}',
            {
                "time": "timeUnixNano time_unix_nano timestamp observedTimeUnixNano",
                "level": "severityNumber severity_number severityText severity_text",
                "message": "body.stringValue body attributes.exception.message",
                "app": "resource.service.name",
                "module": "scope.name",
                "session_id": "attributes.session.id",
                "exception": "attributes.exception.type",
                "trace": "attributes.exception.stacktrace",
            },
            only_with=key.lower(),
            levels=_OTEL_LEVELS,
        )
        for key, value in [
            ("severityNumber", 17),
            ("severityText", '"ERROR"'),
            ("severity_text", '"ERROR"'),
        ]
    ),
]
# For the prefilter: finds errors whose level is a number or a letter. Docker escapes quotes.
HINT = (
    r"""(?i:level|lvl|severity\w*|"s|@l)\\?"?\s*[:=]\s*\\?["']?"""
    r"(?i:[0-3EF]|[56]0|1[7-9]|2[0-4])\b"
)
LEVEL_KEY = r"""(?i:level_?name|level|lvl|severity)(?:=|\\?" ?: ?)\\?["']?"""

_FIELDS = ("time", "level", "message", "app", "module", "session_id", "exception", "trace")
_CAUSE_KEYS = ("error.message", "err", "error", "err.message")
_KEY = r"[\w.@-]++"
# A format such as `msg=%(message)s` quotes nothing, so a bare message runs to the next key.
_WORDS = rf"(?:(?<=msg=)|(?<=message=))\S++(?: ++(?!{_KEY}=)\S++)*+"
_PAIR = rf"""(?<!\S)({_KEY})=(?:(["'])((?:(?!\2)[^\\]|\\.)*+)\2?|({_WORDS}|{STAMP}|\S*+))"""
FIRST_KEY = re.compile(f"{_KEY}=", re.ASCII)
_JSON_PAIR = re.compile(r'"([\w.@$-]++)"\s*+:\s*+(?:"((?:[^"\\\n]|\\.)*+)|([\d.]++))')
_ESCAPES = {"n": "\n", "t": "\t", '"': '"', "'": "'", "\\": "\\"}
_DECODER = json.JSONDecoder(strict=False)
_MAX_DEPTH = 3


def read_json(text: str, custom_levels: Mapping[str, str]) -> list[Header]:
    """Read the JSON object that `text` starts with. One that is cut off gives the fields it has."""
    try:
        record, end = _DECODER.raw_decode(text)
        is_whole = not text[end:].strip(" ,]\n")
        records = list(_otlp_records(record)) if "resourceLogs" in record else [record]
    except (ValueError, RecursionError, TypeError, AttributeError):
        pairs = reversed(_JSON_PAIR.findall(text))
        is_whole, records = False, [{key: quoted or bare for key, quoted, bare in pairs}]
    headers = []
    for values in map(_flattened, records):
        header = _header(values, custom_levels)
        message = header.message or _first_value(values, _CAUSE_KEYS) or ""
        # A level alone is not enough, since a request's body below an event may have one too.
        if header.time or (header.level and message):
            headers.append(header._replace(message=message, is_whole=is_whole))
    return headers


def read_logfmt(line: str, custom_levels: Mapping[str, str]) -> Header | None:
    values = {
        key.lower(): bare or re.sub(r"\\(.)", lambda sign: _ESCAPES.get(sign[1], sign[0]), quoted)
        for key, _, quoted, bare in reversed(_pair().findall(line))
    }
    header = _header(values, custom_levels)
    message = ": ".join(filter(None, [header.message, _first_value(values, _CAUSE_KEYS)]))
    # A level alone is not enough, since settings that are quoted below an event may have one too.
    if header.time and header.has_unknown_level:
        return header
    if header.level and (header.time or message or line.startswith(("level=", "lvl="))):
        return header._replace(message=message or line)
    return None


@functools.cache
def _pair() -> re.Pattern[str]:
    return re.compile(_PAIR, re.ASCII)


@functools.cache
def _keys(only_with: str) -> list[list[str]]:
    """Return the keys to try for each of `_FIELDS`, in order."""
    records = [record for record in RECORDS if record.only_with in ("", only_with)]
    records.sort(key=lambda record: not record.only_with)
    return [
        [key for record in records for key in record.keys.get(name, "").lower().split()]
        for name in _FIELDS
    ]


_SPECIAL = {record.only_with: record for record in RECORDS if record.only_with}


def _header(values: Mapping[str, Any], custom_levels: Mapping[str, str]) -> Header:
    for only_with in [*(key for key in _SPECIAL if key in values), ""]:
        time, word, message, *rest = (_first_value(values, keys) for keys in _keys(only_with))
        levels = _SPECIAL[only_with].levels if only_with else {}
        if level := level_of(word or "", custom_levels, levels):
            break
    origin: dict[str, Any] = dict(zip(_FIELDS[3:], rest, strict=True))
    is_unknown = bool(word and not level)
    return Header(time or "", level, message or "", has_unknown_level=is_unknown, **origin)


def _flattened(record: Mapping[str, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Return the record with a key such as `log.level` added for each nested value."""
    values = {prefix + key.lower(): value for key, value in record.items()}
    for key, value in list(values.items()):
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            values = _flattened(value, f"{key}.", depth + 1) | values
    return values


def _first_value(values: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    """Return the text of the first of these keys that has a value."""
    for key in keys:
        if (value := values.get(key)) is None or isinstance(value, bool):
            continue
        if isinstance(value, list):
            value = "\n".join(map(str, value))
        elif isinstance(value, dict):
            value = json.dumps(value, ensure_ascii=False) if key in ("message", "body") else ""
        # OpenTelemetry writes 0 for a time or a level that it does not know.
        if (text := str(value)) and (text != "0" or key == "level"):
            return clean_json_text(text)
    return None


def _otlp_records(export: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A line of OpenTelemetry's file exporter holds many records, by resource and scope."""

    def attributes(owner: Mapping[str, Any]) -> dict[str, Any]:
        pairs = owner.get("attributes", [])
        return {pair.get("key", ""): pair.get("value", {}).get("stringValue") for pair in pairs}

    for resource in export["resourceLogs"]:
        for scope in resource.get("scopeLogs", []):
            shared = {
                "resource": attributes(resource.get("resource", {})),
                "scope": scope.get("scope"),
            }
            for record in scope.get("logRecords", []):
                yield {**record, **shared, "attributes": attributes(record)}
