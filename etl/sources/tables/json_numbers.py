"""SQL that keeps JSON numbers as they are written, where DuckDB would make floats of them.

Before DuckDB parses a row, `quoted()` turns such numbers into strings with a mark at each end.
Afterwards, `restored()` uses the marks to tell them from real strings, and removes the quotes.
"""

from etl.core import duck

# No file is expected to hold this, as it is Unicode's noncharacter followed by a name of our own.
_MARK = "\ufdd0etl"
# Valid JSON has no raw control character, so this can stand in for a mark while they are placed.
_PLACEHOLDER = "\x01"
_STRING = r'"(?:[^"\\]|\\.)*"'
_FRACTION = r"-?\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]?\d+)"
# The numbers that do not come back from a float as they were written: those with a zero at the
# end, an exponent, many leading zeros or more than 15 digits. A match within text does no harm.
_ALTERED = r"[:,\[]\s*-?(\d+(\.\d+0|(\.\d+)?[eE][-+]?\d+)\s*[,}\]]|0\.0000|[\d.]{17})"


def quoted(json: str, *, every: bool = False) -> str:
    """Valid JSON in which the numbers that a float would alter, or `every` fraction, are marked."""
    needed = rf"[:,\[]\s*{_FRACTION}" if every else _ALTERED
    return (
        f"CASE WHEN regexp_matches({json}, {duck.literal(needed)}) "
        f"THEN {_in_quotes(json, _MARK)} ELSE {json} END"
    )


def as_text(value: str) -> str:
    """Nested JSON with each fraction in quotes, so that `->>` gives its digits unchanged."""
    is_nested = f"regexp_matches({value}, '^[\\[{{]') AND json_valid({value})"
    return f"CASE WHEN {is_nested} THEN {_in_quotes(value, '')} ELSE {value} END"


def is_marked(value: str) -> str:
    """Whether a member of `quoted()` JSON is a number that has been put in quotes."""
    return f"starts_with({value}, {duck.literal(_MARK)})"


def restored(value: str, decimal_mark: str = ".") -> str:
    """A member of `quoted()` JSON, with its numbers as they were written."""
    mark = duck.literal(_MARK)
    alone = f"replace(replace({value}, {mark}, ''), '.', '{decimal_mark}')"
    nested = f"""replace(replace({value}, '"{_MARK}<', ''), '>{_MARK}"', '')"""
    return f"""CASE WHEN NOT contains({value}, {mark}) THEN {value}
        WHEN starts_with({value}, {mark}) THEN trim({alone}, '<>') ELSE {nested} END"""


def _in_quotes(json: str, mark: str) -> str:
    # The pattern matches strings too, to skip the digits in them. The one replacement then adds an
    # empty pair of placeholders after each string, which the next step removes.
    pair = f'"{_PLACEHOLDER}\\2{_PLACEHOLDER}"'
    pattern = duck.literal(f"({_STRING})|({_FRACTION})")
    paired = f"regexp_replace({json}, {pattern}, '\\1{pair}', 'g')"
    numbers = f"""replace({paired}, '"{_PLACEHOLDER * 2}"', '')"""
    opening, closing = (f"{mark}<", f">{mark}") if mark else ("", "")
    opened = f"""replace({numbers}, '"{_PLACEHOLDER}', '"{opening}')"""
    return f"replace({opened}, '{_PLACEHOLDER}', '{closing}')"
