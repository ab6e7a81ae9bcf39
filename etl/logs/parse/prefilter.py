"""Finds the few lines that could be errors with NumPy and RE2, so that Python parses no others."""

from typing import Any, NamedTuple

from etl.logs.formats import envelopes, json_and_logfmt, stack_traces, text_layouts
from etl.logs.formats.levels import ERROR_LEVELS, FIELD_LEVELS, LEVELS
from etl.logs.parse.line_parser import LineParser

_TIME = r"[\d/-]{8,10}[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,6})?(?:Z|[+-]\d\d:?\d\d)?"
_MARKED_TIME = r"\[\[\]\] \d\d [A-Z][a-z]{2} \d{4}/\d\d:\d\d:\d\d,\d{3}"
_BEFORE_LEVEL = r"(?:[ |-]+|\]\[| \[(?:main|[\w-]*\d)\] +)"
# Keeps the temporary arrays small.
_STRIDE = 1 << 20


class FilteredBlock(NamedTuple):
    # The offset at which each line starts, and then the end of the last line.
    bounds: Any
    # For each line, whether its start shows that it begins a non-error event.
    is_skippable: Any
    # The indexes of the lines that have to be parsed.
    candidates: list[int]


class Prefilter:
    def __init__(self, parser: LineParser, encoding: str) -> None:
        known = {**LEVELS, **parser.custom_levels}
        lower_levels = "|".join(word for word in LEVELS if known[word] not in parser.wanted_levels)
        start = rf"^(?:\[?{_TIME}|{_MARKED_TIME}){_BEFORE_LEVEL}(?:{lower_levels})[ \]:]"
        self._skippable = start if lower_levels and not parser.patterns else ""
        # Lower levels have too many spellings to look for.
        self._hints = _hints(parser, encoding) if parser.wanted_levels == {*ERROR_LEVELS} else ""
        # A line with an unknown word for its level may be an error too.
        self._level_field = r"^\S" if parser.patterns else json_and_logfmt.LEVEL_KEY
        before = r"(?:^|\W)" if parser.patterns else json_and_logfmt.LEVEL_KEY
        words = known if parser.patterns else {**FIELD_LEVELS, **known}
        named = "|".join(filter(None, (_as_byte_pattern(word, encoding) for word in words)))
        self._named_level = rf"{before}(?:{named})(?:[^\w.]|$)"

    def apply(self, data: memoryview) -> FilteredBlock:
        """Split a block into lines, and classify them."""
        import numpy
        import pyarrow

        breaks, clocks = _breaks_and_clocks(numpy.frombuffer(data, numpy.uint8))
        ends = [] if not data or data[-1] == ord("\n") else [len(data)]
        bounds = numpy.concatenate([[0], breaks + 1, ends]).astype(numpy.int32)
        buffers = [None, pyarrow.py_buffer(bounds), pyarrow.py_buffer(data)]
        lines = pyarrow.Array.from_buffers(pyarrow.binary(), len(bounds) - 1, buffers)
        is_skippable = numpy.zeros(len(lines), bool)
        if self._skippable and len(lines):
            # A second time in a line may be that of an error that was written on to its end.
            times = numpy.diff(numpy.searchsorted(clocks, bounds))
            is_skippable = _matching(lines, self._skippable) & (times < 2)
        others = numpy.flatnonzero(~is_skippable)
        if self._hints and len(others):
            remaining = lines.take(_as_arrow(others))
            is_candidate = _matching(remaining, self._hints)
            if (has_field := _matching(remaining, self._level_field)).any():
                is_candidate |= has_field & ~_matching(remaining, self._named_level)
            others = others[is_candidate]
        return FilteredBlock(bounds.data, is_skippable.tobytes(), others.tolist())


def _hints(parser: LineParser, encoding: str) -> str:
    """Return a pattern that matches at least every line that is an error or looks like one."""
    tables = [FIELD_LEVELS, text_layouts.POSTGRES_LEVELS, parser.custom_levels]
    words = {word for table in tables for word, level in table.items() if level in ERROR_LEVELS}
    # A single letter or number would match most lines, so each layout gives its own hint for those.
    short = {word for word in words if word.isascii() and len(word) < 3}
    hints = [envelopes.HINT, json_and_logfmt.HINT, stack_traces.HINT]
    hints += [layout.hint for layout in text_layouts.FIXED if layout.hint]
    hints += [_as_byte_pattern(word, encoding) for word in sorted(words - short)]
    own = short if parser.patterns else short & parser.custom_levels.keys()
    hints += [rf"(?:^|\W){_as_byte_pattern(word, encoding)}(?:\W|$)" for word in sorted(own)]
    return "|".join(filter(None, hints))


def _as_byte_pattern(word: str, encoding: str) -> str:
    """Return a pattern for the word's bytes, or "" if the encoding cannot spell the word."""
    forms = {word} if word.isascii() else {word, word.lower(), word.title()}
    spellings = (form.encode(encoding, "ignore") for form in sorted(forms))
    patterns = [
        "".join(rf"\x{byte:02x}" for byte in form) for form in spellings if len(form) >= len(word)
    ]
    flags = "i" if word.isascii() else ""
    return f"(?{flags}:{'|'.join(patterns)})" if patterns else ""


def _breaks_and_clocks(data: Any) -> tuple[Any, Any]:
    """Return the offsets of line breaks, and of times: colons with another three bytes later."""
    import numpy

    breaks, clocks = [numpy.empty(0, int)], [numpy.empty(0, int)]
    for start in range(0, len(data), _STRIDE):
        breaks.append(numpy.flatnonzero(data[start : start + _STRIDE] == ord("\n")) + start)
        colons = data[start : start + _STRIDE + 3] == ord(":")
        clocks.append(numpy.flatnonzero(colons[:-3] & colons[3:]) + start)
    return numpy.concatenate(breaks), numpy.concatenate(clocks)


# pyarrow's own conversions from and to NumPy import pandas, which a fetch can do without.


def _as_arrow(indexes: Any) -> Any:
    import pyarrow

    return pyarrow.Array.from_buffers(
        pyarrow.int64(), len(indexes), [None, pyarrow.py_buffer(indexes)]
    )


def _matching(lines: Any, pattern: str) -> Any:
    import numpy
    import pyarrow.compute as pc

    bits = numpy.frombuffer(pc.match_substring_regex(lines, pattern).buffers()[1], numpy.uint8)
    return numpy.unpackbits(bits, count=len(lines), bitorder="little").view(bool)
