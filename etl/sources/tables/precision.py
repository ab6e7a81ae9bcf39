"""Builds SQL that tells whether a type would drop some of a value's digits."""

import re

from etl.core import duck
from etl.sources.tables.text_sql import let

# A double holds every decimal of up to this many digits.
DOUBLE_DIGITS = 15

_DECIMAL = re.compile(r"DECIMAL\((\d+),(\d+)\)")
_SECOND_DIGITS = {"S": 0, "MS": 3, "NS": 9}


def decimal_size(kind: str) -> tuple[int, int] | None:
    """A DECIMAL's precision and scale."""
    found = _DECIMAL.fullmatch(kind)
    return (int(found[1]), int(found[2])) if found else None


def second_digits(kind: str) -> int | None:
    """How many decimals of a second a TIME or TIMESTAMP type holds. None for other types."""
    found = re.fullmatch(r"TIME(?:STAMP)?(?:TZ)?(?:_(\w+)| WITH TIME ZONE)?", kind)
    return _SECOND_DIGITS.get(found[1], 6) if found else None


def has_more_decimals(text: str, scale: int) -> str:
    """Whether a number may have more than `scale` decimals. This is quicker than `fits_scale()`.

    It is also true of floating-point noise, and of any number with an exponent.
    """
    return _contains(text, rf"\.\d{{{scale}}}\d*[1-9]|[eE]")


def fits_scale(text: str, scale: int) -> str:
    """Whether a plain number has nothing but floating-point noise past `scale` decimals."""
    parts = f"regexp_extract({text}, '(\\d*)\\.?(\\d*)(?:[eE](.*))?$', ['whole', 'part', 'power'])"
    kept = f"length(q.whole) + coalesce(TRY_CAST(q.power AS SMALLINT), 0) + {scale}"
    rest = "('0.0' || substr(q.whole || q.part, greatest(k, 0) + 1))::DOUBLE"
    # What rounding would drop, and the number itself, in units of the last decimal that is kept.
    dropped = let("q", parts, let("k", kept, f"{rest} * pow(10, least(k, 0) + 1)"))
    size = f"abs(TRY_CAST({text} AS DOUBLE)) * 1e{scale}"
    # Noise starts at the 16th significant digit, or earlier in a difference such as 100.1 - 100.
    noise = f"least(greatest({size} * 2e-15, 1e-8), 0.01)"
    is_noise = let("d", dropped, f"least(d, 1 - d) <= {noise}")
    return f"CASE WHEN {has_more_decimals(text, scale)} THEN {is_noise} ELSE true END"


def has_finer_seconds(text: str, digits: int) -> str:
    """Whether a time has more than this many decimals of a second."""
    return _contains(text, rf":\d\d[.,]\d{{{digits}}}\d*[1-9]")


def looks_too_precise(text: str, digits: int) -> str:
    """Whether a rejected value, in any format, has too many decimals. This picks its message."""
    return _contains(text, rf"[.,]\d{{{digits + 1},}}(\D*|[-+][\d:]+)$|\d[eE]-\d")


def _contains(text: str, pattern: str) -> str:
    return f"regexp_matches({text}, {duck.literal(pattern)})"
