"""Parses single lines, with the user's patterns and then the built-in formats."""

import functools
import itertools
import re
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from etl.logs.formats import envelopes, first_line, json_and_logfmt, times
from etl.logs.formats.envelopes import Entry
from etl.logs.formats.first_line import Header
from etl.logs.formats.levels import ERROR_LEVELS, level_of
from etl.logs.settings import LogSettings

_MAX_EMBEDDED_TRIES = 8
_RECORD_OR_TIME = rf'\{{"|\[?{times.STAMP}'
_FRAME_STARTS = ("\t", "    ", '  File "')


class LineParser:
    def __init__(self, settings: LogSettings) -> None:
        self.encoding, self.patterns = settings.encoding, settings.patterns
        self.custom_levels = {word.upper(): level for word, level in settings.levels.items()}
        # The levels whose events may become rows.
        self.wanted_levels = {*ERROR_LEVELS, *settings.exception_levels}
        self.harmless = settings.harmless
        self._formats, self._zone = settings.time_formats, ZoneInfo(settings.timezone)

    def unwrap(self, line: str) -> Entry:
        """Remove the line's envelope, if it has one."""
        if first_line.USUAL_START.match(line):
            return Entry(line)
        entry = envelopes.unwrap(line)
        # A user's pattern may describe the envelope too.
        return Entry(line) if entry.text is not line and self.custom_fields(line) else entry

    def headers(self, text: str, *, is_enveloped: bool = False) -> list[Header]:
        """Return the header of each event that the line begins. OpenTelemetry may have several."""
        if not text or text.startswith(_FRAME_STARTS):
            return []
        if self.patterns and (fields := self.custom_fields(text)):
            level = level_of(fields["level"], self.custom_levels)
            origin: dict[str, Any] = {
                name: fields.get(name) or None for name in ("app", "module", "session_id")
            }
            message = fields.get("message", text).strip()
            return [Header(fields["time"], level, message, has_unknown_level=not level, **origin)]
        if text[0] == "{":
            return json_and_logfmt.read_json(text, self.custom_levels)
        header = (
            json_and_logfmt.read_logfmt(text, self.custom_levels)
            if json_and_logfmt.FIRST_KEY.match(text)
            else None
        )
        header = header or first_line.read_text(text, self.custom_levels, is_enveloped=is_enveloped)
        return [header] if header else []

    def headers_in(self, entry: Entry) -> list[Header]:
        return self.headers(entry.text, is_enveloped=bool(entry.time))

    def custom_fields(self, line: str) -> dict[str, str] | None:
        """Return the groups of the first of the user's patterns that matches."""
        for pattern in self.patterns:
            import pyarrow.compute as pc

            if groups := pc.extract_regex(line, f"^(?:{pattern})").as_py():
                return dict(groups)
        return None

    def find_embedded_error(self, line: str, header: Header | None) -> int:
        """Return the index at which a dated error begins in the middle of the line, or 0."""
        if line.startswith("{"):
            start, pattern = 1, r'\{"'
            is_possible = not (header and header.is_whole)
        elif key := json_and_logfmt.FIRST_KEY.match(line):
            start, pattern, is_possible = key.end(), re.escape(key[0]), True
        else:
            start = max(line.rfind(header.message), 1) if header else 1
            pattern = _RECORD_OR_TIME
            is_possible = line.count(":", start) > 1
        if not is_possible:
            return 0
        matches = _compiled(pattern).finditer(line, start)
        for match in itertools.islice(matches, _MAX_EMBEDDED_TRIES):
            for inner in self.headers(line[match.start() :]):
                if inner.time and inner.level in ERROR_LEVELS:
                    return match.start()
        return 0

    def time(self, text: str, written: datetime) -> datetime | None:
        """Return the time in `logs.timezone`, or None. `written` is the file's date."""
        moment = times.read_time(text, self._formats, written)
        if moment is None or not 1900 < moment.year < 3000:
            return None
        return moment.astimezone(self._zone).replace(tzinfo=None) if moment.tzinfo else moment


@functools.lru_cache(maxsize=64)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)
