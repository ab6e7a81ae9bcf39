"""The `[logs]` section."""

import re
from typing import Annotated, ClassVar
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field

import etl
from etl.logs.formats.levels import ERROR_LEVELS, LEVELS
from etl.sources.sftp import Address, SshOptions

_ASCII = "10:00:05 ERROR [main]\n"


def checked_source(source: str) -> str:
    """Return a valid source. It may not hold a password, since it shows in task ids and logs."""
    if "://" in source:
        if re.search(r"://[^/@]*:.*@", source):
            raise ValueError("must not hold a password. Put that in the setting logs.ssh.password")
        try:
            Address.parse(source)
        except etl.EtlError:
            raise ValueError("should be a folder, or sftp://user@host:port/folder") from None
    elif re.match(r"[^/]+@[^/]+:|[^/]+:[^/]*@", source):
        raise ValueError("should be written as sftp://user@host:port/folder")
    elif not source.strip():
        raise ValueError("is empty")
    return source


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("should be a time zone such as UTC or Europe/Zurich") from None
    return name


def _lower_level(word: str) -> str:
    level = LEVELS.get(word.upper())
    if level is None or level in ERROR_LEVELS:
        raise ValueError("should be a level below ERROR, such as WARN")
    return level


def _pattern(pattern: str) -> str:
    import pyarrow.compute

    try:
        groups = pyarrow.compute.extract_regex(pyarrow.array([""]), pattern).type.names
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{error}. Use RE2's syntax, with (?P<name>...) or (?:...)") from None
    optional = ("message", "app", "module", "session_id")
    if set(groups) - set(optional) != {"time", "level"}:
        raise ValueError(f"needs the groups time and level, and may have {', '.join(optional)}")
    return pattern


def _time_format(text: str) -> str:
    if not re.search(r"%[djcx]", text):
        raise ValueError("should hold a day, as in %d.%m.%Y %H:%M:%S")
    return text


def _level(word: str) -> str:
    if word.upper() not in LEVELS:
        raise ValueError("should be a level, such as ERROR or INFO")
    return LEVELS[word.upper()]


def _encoding(name: str) -> str:
    """Require an encoding that keeps ASCII as it is, since lines are filtered before decoding."""
    try:
        keeps_ascii = _ASCII.encode().decode(name) == _ASCII
    except (LookupError, ValueError):
        keeps_ascii = False
    if not keeps_ascii:
        raise ValueError(
            "should be an encoding that keeps ASCII as it is, such as cp1252 or shift_jis. "
            "UTF-16 is known by its byte order mark, and needs no setting"
        )
    return name


class LogSettings(etl.PipelineSettings):
    section: ClassVar[str] = "logs"

    source: etl.Many[Annotated[str, AfterValidator(checked_source)]] = ()
    files: etl.Many[str] = ("*.log", "*.out", "*.json", "*.jsonl")
    exclude: etl.Many[str] = ()
    ssh: SshOptions = SshOptions()
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"
    exception_levels: etl.Many[Annotated[str, AfterValidator(_lower_level)]] = ()
    patterns: etl.Many[Annotated[str, AfterValidator(_pattern)]] = ()
    time_formats: etl.Many[Annotated[str, AfterValidator(_time_format)]] = ()
    levels: dict[str, Annotated[str, AfterValidator(_level)]] = Field(default_factory=dict)
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    harmless: etl.Many[Annotated[str, Field(min_length=1)]] = ()
    threshold: int = Field(default=3, ge=1)

    def parsing(self) -> dict[str, object]:
        """Return the settings that decide which rows a log gives."""
        keys = {"timezone", "exception_levels", "patterns", "time_formats", "levels", "encoding"}
        return self.model_dump(include=keys)
