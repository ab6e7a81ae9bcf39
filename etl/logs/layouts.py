"""Reads the line that begins an event: its time, level, origin and message.

The patterns here take linear time: their repeats are bounded, or never give back.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

ERROR_LEVELS = ("ERROR", "FATAL", "CRITICAL", "SEVERE")
_SPELLINGS = {
    "ERROR": "ERR ERRO EROR",
    "FATAL": "FTL FATA PANIC DPANIC EMERG EMERGENCY",
    "CRITICAL": "CRIT",
    "SEVERE": "",
    "WARN": "WARNING WRN",
    "INFO": "INFORMATION INF NOTICE CONFIG",
    "DEBUG": "DBG FINE",
    "TRACE": "VERBOSE VRB FINER FINEST",
}
# Each word for a level, with the level's name in the table.
LEVELS = {word: level for level, more in _SPELLINGS.items() for word in (level, *more.split())}
# These are levels only in a field of their own: pino's and Bunyan's numbers, and syslog's alert.
FIELD_LEVELS = {
    "20": "DEBUG",
    "30": "INFO",
    "40": "WARN",
    "50": "ERROR",
    "60": "FATAL",
    "ALERT": "FATAL",
}

_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_MONTH = "|".join(_MONTHS)
_LEVEL = "|".join(sorted(LEVELS, key=len, reverse=True))
_CLOCK = r"[012]\d:[0-5]\d:[0-6]\d(?:[.,:]\d{1,9})?(?:Z| ?[+-][01]\d:?[03-4][05])?"
_STAMP = (
    rf"(?:\d{{4}}[-/][01]\d[-/][0-3]\d[T ]{_CLOCK}"
    rf"|[0-3]?\d[ /-](?:{_MONTH})[ /-]\d{{4}}[ /:]{_CLOCK}"
    rf"|\d\d/[01]\d/[0-3]\d {_CLOCK}"
    r"|\d\d[01]\d[0-3]\d [012]\d[0-5]\d[0-5]\d\b)"
)
_LEAD = rf"(?:\[\[\]\] |\[?(?:{_LEVEL}) *\]?[ :|-]{{1,5}}(?:\[[^\]]*\] )?|time=\x22?)?\[?"

_KEYS = {
    "time": (
        *("@timestamp", "timestamp", "time", "ts", "asctime", "timeMillis", "epochSecond", "t"),
        *("@t", "Timestamp"),
    ),
    # Beside `levelname`, a `level` of 40 is Python's ERROR and not pino's WARN.
    "level": ("log.level", "levelname", "level", "severity", "lvl", "@l", "Level"),
    "message": (
        *("formattedMessage", "message", "msg", "event", "error.message"),
        *("@m", "@mt", "RenderedMessage", "MessageTemplate"),
    ),
    "app": ("service.name", "service", "app", "application"),
    "module": ("log.logger", "logger", "logger_name", "loggerName", "component", "name"),
    "session_id": ("session_id", "sessionId", "session.id"),
    "trace": (
        *("error.stack_trace", "stack_trace", "stacktrace", "stack", "err.stack", "error.stack"),
        *("exc_info", "exception", "thrown.extendedStackTrace", "@x", "Exception"),
    ),
    "exception": ("error.type", "err.type", "thrown.name", "throwable.className"),
}
_JSON_PAIRS = {
    field: re.compile(rf'"(?:{"|".join(keys)})"\s*+:\s*+(?:"((?:[^"\\\n]|\\.)*+)|([\d.]++))')
    for field, keys in _KEYS.items()
    if field in ("time", "level", "message")
}

# The starts run in RE2, over every line.
DULL_START = rf"(?:\[\[\]\] |\[)?{_STAMP}(?:[ |-]+|\]\[| \[(?:main|[\w-]*\d)\] +)"
_TIME_KEY, _LEVEL_KEY, _MESSAGE_KEY = (
    f"(?:{'|'.join(_KEYS[key])})" for key in ("time", "level", "message")
)
LEVEL_FIELD = rf"""{_LEVEL_KEY}(?:"\s*:\s*|=)["']?"""
_HAS_TIME, _HAS_LEVEL = (rf'"{key}"\s*:' for key in (_TIME_KEY, _LEVEL_KEY))
_JSON_START = rf"\{{.*(?:{_HAS_TIME}.*{_HAS_LEVEL}|{_HAS_LEVEL}.*{_HAS_TIME})|\{{\x22@t\x22:"
_PAIRS = r"(?:[\w.@-]+=.* )?"
_LOGFMT_START = rf"{_PAIRS}(?:{_TIME_KEY}=.* {_LEVEL_KEY}=|{_LEVEL_KEY}=.* {_TIME_KEY}=)"
START = f"{_LEAD}{_STAMP}|{_JSON_START}|{_LOGFMT_START}"
# A line in no known layout that still plainly begins an event: it has a clock near its start, is
# as Python's root logger, uvicorn or java.util.logging write by default, or is a timeless record.
STRAY_START = (
    rf"(?:[^\s:{{][^\t\n:{{]{{0,40}}| {{1,3}}\[?[\d/-]+[T ])?\d\d:\d\d:\d\d"
    rf"|(?:{_LEVEL}):(?:[\w.]+:|  )|(?:CRITICAL|SEVERE): "
    rf"|\{{.*{_HAS_LEVEL}|{_PAIRS}{_LEVEL_KEY}="
)

_KEY = r"[\w.@-]++"
# A format such as `msg=%(message)s` quotes nothing, so a bare message runs to the next key.
_WORDS = rf"(?:(?<=msg=)|(?<=message=))\S++(?: ++(?!{_KEY}=)\S++)*+"
_PAIR = re.compile(
    rf"""(?<!\S)({_KEY})=(?:(["'])((?:(?!\2)[^\\]|\\.)*+)\2?|({_WORDS}|{_STAMP}|\S*+))""", re.ASCII
)
_SAYS = re.compile(rf"{_LEVEL_KEY}=|(?:.* )?{_MESSAGE_KEY}=")
_CAUSE_KEYS = ("err", "error")
_STAMPED = re.compile(_STAMP, re.ASCII)
_CLOCKED = re.compile(_CLOCK, re.ASCII)
_UNTIMED = re.compile(rf"({_LEVEL}):(?:([\w.]++):)?(.*)")
_TIMED = re.compile(rf"({_LEAD})({_STAMP})", re.ASCII)
_LEVEL_FIRST = re.compile(rf"\[?({_LEVEL})")
# The first word that is a level: in capitals, or in any case where only a level would stand.
# A thread such as [ERROR-handler] is passed over whole, and so is a logger such as `config`.
_NOT_A_NAME = rf"(?![A-Z]*+[a-z]\w*+[\]\s:|-]++\[?(?:{'|'.join(ERROR_LEVELS)})(?![\w.]))"
_LEVEL_WORD = re.compile(
    rf"[\]\x22\s:|-]*+{_NOT_A_NAME}(?i:({_LEVEL}))(?![\w.]| [-|] (?:{_LEVEL}) ++[-|])"
    rf"|(?:\[(?!\s*+{_NOT_A_NAME}(?i:{_LEVEL})\s*+\])[^\[\]]*+\]|[\w.]++|[^\w.])*?"
    rf"(?:({_LEVEL})(?![\w.])|\w++\.({_LEVEL})(?=:)"
    rf"|(?:\[\s*+|level=\x22?){_NOT_A_NAME}(?i:({_LEVEL}))(?=\s*+\]|[\x22\s]))"
)
_BRACKETS = r"\[(?:[^\[\]]++|\[[^\[\]]*+\])*+\]"
_NAME = r"[\w.$<>/-]++(?::[\w.]++)*+"
# What follows the level. The first that matches is used.
_ORIGINS = [
    re.compile(pattern)
    for pattern in (
        # Spring Boot
        rf" ++\d*+ ?--- (?:\[(?P<app>[^\]]*+)\] (?=\[))?(?:{_BRACKETS} ?)++(?P<module>\S++) *+:",
        # Elasticsearch
        r" *+\]\[(?P<module>[^\] ]++) *+\] (?:\[[^\]]*+\])?",
        # ZooKeeper
        rf" ++\[(?=[^ ]*?(?P<module>[\w$]{{1,100}})@\d++\] -)(?:[^\[\]]++|{_BRACKETS})*+\] -",
        # Python logging
        r" *+[-|] (?P<module>[\w.:<>]++) [-|] ",
        # log4j and logback, with or without a thread before the logger
        rf"\]? ++(?:{_BRACKETS} ++)*+(?P<module>{_NAME})(?::| ++(?:--?|:))(?= |$)",
        # Tomcat
        rf" ++{_BRACKETS} (?P<module>\w++(?:\.[\w$<>]++)++) ",
        rf"[\]\x22]?(?: ++{_BRACKETS}(?= ))?[ :|-]*+",
    )
]
_MARKED = re.compile(
    r" ++(?:SessionId : (?:(?P<session_id>[^\s\[]++))? *+)?\[(?P<app>[^\]]*+)\] ++\S++ - "
    r"(?:service Exception (?P<module>[\w.-]++) : |Error : )?"
)
_LOGGER_FIRST = re.compile(r"[ \]|-]++(?:\[[^\]]*+\] )?(\w++(?:\.\w++)*+)[ |.-]++$")
_NUMBERS = re.compile(
    r"(?:(\d{4}|\d\d)[-/]?(\d\d)[-/]?(\d\d)|(\d\d?)[ /-](\w{3})[ /-](\d{4}))"
    r"[T /:](\d\d):?(\d\d):?(\d\d)(?:[.,:](\d++))? ?(?:(Z|[+-]\d\d:?\d\d)(?: [A-Z]++)?)?",
    re.ASCII,
)
_ESCAPES = {"n": "\n", "t": "\t", '"': '"', "'": "'", "\\": "\\"}
_HEADER_CHARS = 1000
_STRAY_TIME_CHARS = 70


class Header(NamedTuple):
    time: str
    level: str
    message: str
    app: str | None = None
    module: str | None = None
    session_id: str | None = None
    # Only a record has these apart from the lines that follow.
    trace: str | None = None
    exception: str | None = None


def read_text(line: str) -> Header | None:
    """None if the line has no time or no level."""
    if not (timed := _TIMED.match(line, 0, _HEADER_CHARS)):
        return None
    lead, time = timed.groups()
    if first := lead and _LEVEL_FIRST.match(lead):
        return _with_origin(line, timed.end(), time, first[1])
    return _after_time(line, timed.end(), time)


def read_stray(line: str, time_before: str) -> Header | None:
    """From a line that matches STRAY_START. With no date, it has the time of the event before."""
    if record := read_record(line):
        # A JSON body or settings that are quoted below an event may have a level too.
        is_event = record.message if line.startswith("{") else _SAYS.match(line)
        return record._replace(time=record.time or time_before) if is_event else None
    if untimed := _UNTIMED.match(line):
        level, module, message = untimed.groups()
        return Header(time_before, LEVELS[level], message.strip(), module=module)
    if stamp := _STAMPED.search(line, 0, _STRAY_TIME_CHARS):
        return _after_time(line, stamp.end(), stamp[0])
    clock = _CLOCKED.search(line, 0, _STRAY_TIME_CHARS)
    return clock and _after_time(line, clock.end(), time_before)


def _after_time(line: str, start: int, time: str) -> Header | None:
    if not (word := _LEVEL_WORD.match(line, start, _HEADER_CHARS)):
        return None
    level = word.lastindex or 0
    logger = _LOGGER_FIRST.match(line, start, word.start(level))
    return _with_origin(line, word.end(), time, word[level], logger and logger[1])


def _with_origin(line: str, start: int, time: str, level: str, module: str | None = None) -> Header:
    for pattern in [_MARKED, *_ORIGINS] if line.startswith("[[]] ") else _ORIGINS:
        if origin := pattern.match(line, start, _HEADER_CHARS):
            break
    assert origin
    fields = {"module": module} | origin.groupdict()
    return Header(time, LEVELS[level.upper()], line[origin.end() :].strip(), **fields)


def time_of(line: str) -> str:
    """The time of a line that begins an event, even if it has no level."""
    timed = _TIMED.match(line, 0, _HEADER_CHARS)
    return timed[2] if timed else ""


def read_own(groups: Mapping[str, str], line: str) -> Header | None:
    """From the groups of a user's pattern."""
    if not (level := _level(groups["level"])):
        return None
    fields = {name: groups.get(name) or None for name in ("app", "module", "session_id")}
    return Header(groups["time"], level, groups.get("message", line).strip(), **fields)


def read_record(text: str) -> Header | None:
    """From JSON or logfmt. None if `text` begins with neither, or it has no level."""
    if text.startswith("{"):
        fields = _json_fields(text)
    elif _PAIR.match(text):
        fields = _logfmt_fields(text.partition("\n")[0])
    else:
        return None
    time, level, message = (fields.pop(field) or "" for field in ("time", "level", "message"))
    return Header(time, known, message, **fields) if (known := _level(level)) else None


def _logfmt_fields(line: str) -> dict[str, str | None]:
    pairs = {
        key: bare or re.sub(r"\\(.)", lambda sign: _ESCAPES.get(sign[1], sign[0]), quoted)
        for key, _, quoted, bare in reversed(_PAIR.findall(line))
    }
    fields = {field: _member(pairs, keys) for field, keys in _KEYS.items()}
    said = [fields["message"], _member(pairs, _CAUSE_KEYS)]
    return fields | {"message": ": ".join(filter(None, said)) or line}


def _json_fields(text: str) -> dict[str, str | None]:
    """Of the object that `text` begins with. One that is cut off gives what it has."""
    try:
        record, _ = json.JSONDecoder(strict=False).raw_decode(text)
        fields = {field: _member(record, keys) for field, keys in _KEYS.items()}
        # Serilog's compact format leaves out the level of plain information.
        fields["level"] = fields["level"] or ("INFO" if "@t" in record else None)
        return fields | {"message": fields["message"] or _member(record, _CAUSE_KEYS)}
    except (ValueError, RecursionError):
        pairs = {field: pattern.search(text) for field, pattern in _JSON_PAIRS.items()}
        return {field: pair and (pair[1] or pair[2]) for field, pair in pairs.items()}


def _level(word: str) -> str | None:
    # Go's slog writes a level between two of its own as ERROR+4.
    name = word.partition("+")[0].strip().upper()
    return LEVELS.get(name) or FIELD_LEVELS.get(name)


def _member(record: dict[str, Any], keys: Sequence[str]) -> str | None:
    """The first of these keys that has text, flat as `log.level` or nested."""
    for key in keys:
        outer, _, inner = key.partition(".")
        nested = record.get(outer if inner else "instant")
        value = record.get(key, nested.get(inner or key) if isinstance(nested, dict) else None)
        if isinstance(value, list):
            value = "\n".join(map(str, value))
        elif isinstance(value, dict) and key == "message":
            value = json.dumps(value, ensure_ascii=False)
        if value and not isinstance(value, dict | bool):
            # JSON can spell a NUL and half a character, which no warehouse takes.
            return str(value).encode(errors="replace").decode().replace("\0", "")
    return None


def read_time(text: str, formats: Sequence[str] = ()) -> datetime | None:
    """The moment, with its offset if it has one. None if it is no real date."""
    for time_format in formats:
        with contextlib.suppress(ValueError, re.error):
            return datetime.strptime(text, time_format)
    with contextlib.suppress(ValueError, OverflowError):
        if text[4:5] == "-":
            with contextlib.suppress(ValueError):
                return datetime.fromisoformat(text)
        if found := _NUMBERS.fullmatch(text):
            year, month, day, named_day, name, named_year, *clock, fraction, zone = found.groups()
            if name:
                year, month, day = named_year, str(_MONTHS.index(name) + 1), named_day
            date = f"{year if len(year) == 4 else '20' + year}-{month:0>2}-{day:0>2}"
            return datetime.fromisoformat(f"{date}T{':'.join(clock)}.{fraction or 0}{zone or ''}")
        if epoch := re.fullmatch(r"(\d{10})\.?(\d{0,9})", text):
            return datetime.fromtimestamp(float(f"{epoch[1]}.{epoch[2]}"), UTC)
    return None
