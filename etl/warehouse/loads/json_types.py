"""The column type that holds all the JSON values that a field has had, without loss."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

from etl.core import duck
from etl.sources.tables import json_numbers

# The most that every warehouse's DECIMAL holds.
_MOST_DIGITS, _MOST_PLACES = 38, 30


class Kind(enum.IntFlag):
    BOOLEAN = 1
    NUMBER = 2
    # Also lists and objects, which stay JSON.
    TEXT = 4


@dataclass(frozen=True)
class Seen:
    """What a field's values have been. It only grows, so the split into batches does not matter."""

    kinds: int = 0
    # Of numbers: the most digits before and after the point.
    whole: int = 0
    places: int = 0
    exceeds_bigint: bool = False
    # Looked for only once no DECIMAL will do, which rebuilds the table and so sees all values.
    exceeds_double: bool = False

    @property
    def type(self) -> str:
        if self.kinds == Kind.BOOLEAN:
            return "BOOLEAN"
        if self.kinds != Kind.NUMBER or self.exceeds_double:
            return "VARCHAR"
        if not (self.places or self.exceeds_bigint):
            return "BIGINT"
        if self.places <= _MOST_PLACES and self.whole + self.places <= _MOST_DIGITS:
            return f"DECIMAL({_MOST_DIGITS},{self.places})"
        return "DOUBLE"

    @property
    def is_mixed(self) -> bool:
        return self.kinds.bit_count() > 1


def kind_of(json_type: str, value: str) -> str:
    """SQL for the `Kind` of a member of `json_numbers.quoted()` JSON, or 0 for null."""
    return f"""CASE
        WHEN {value} IS NULL THEN 0
        WHEN {json_type} = 'BOOLEAN' THEN {Kind.BOOLEAN}
        WHEN {json_type} IN ('UBIGINT', 'BIGINT', 'DOUBLE') OR {json_numbers.is_marked(value)}
            THEN {Kind.NUMBER}
        ELSE {Kind.TEXT} END::UTINYINT"""


def survey(db: duck.Connection, rows: str, known: Mapping[int, Seen]) -> dict[int, Seen]:
    """Add to what is `known` of each field N its values `vN`, of the kinds `kN`, in `rows`."""

    def measured(fields: list[int], measure: str) -> dict[int, object]:
        picks = ", ".join(measure.replace("#", str(n)) for n in fields)
        found = db.execute(f"SELECT {picks} FROM ({rows})").fetchall()[0] if fields else ()
        return dict(zip(fields, found, strict=True))

    seen = dict(known)
    for n, kinds in measured(list(seen), "coalesce(bit_or(k#), 0)").items():
        assert isinstance(kinds, int)
        seen[n] = replace(seen[n], kinds=seen[n].kinds | kinds)
    numbers = [n for n in seen if seen[n].kinds == Kind.NUMBER]
    for n, sizes in measured(numbers, _SIZES).items():
        assert isinstance(sizes, list)
        old = [seen[n].whole, seen[n].places, seen[n].exceeds_bigint]
        whole, places, exceeds = (max(a, b or 0) for a, b in zip(old, sizes, strict=True))
        seen[n] = replace(seen[n], whole=whole, places=places, exceeds_bigint=bool(exceeds))
    floats = [n for n in numbers if seen[n].type == "DOUBLE"]
    is_altered = f"{_digits('v#')} <> {_digits('TRY_CAST(v# AS DOUBLE)::VARCHAR')}"
    for n, exceeds_double in measured(floats, f"bool_or({is_altered})").items():
        seen[n] = replace(seen[n], exceeds_double=bool(exceeds_double))
    return seen


def _digits(number: str) -> str:
    """SQL for the significant digits of a number that is given as text."""
    return f"trim(replace(split_part(lower({number}), 'e', 1), '.', ''), '-0')"


_HAS_EXPONENT = "contains(v#, 'e') OR contains(v#, 'E')"
_MANTISSA = f"if({_HAS_EXPONENT}, split_part(lower(v#), 'e', 1), v#)"
_EXPONENT = (
    f"if({_HAS_EXPONENT}, coalesce(TRY_CAST(split_part(lower(v#), 'e', 2) AS SMALLINT), 999), 0)"
)
_SIZES = f"""[
    max(strlen(split_part({_MANTISSA}, '.', 1)) - starts_with(v#, '-')::INTEGER + {_EXPONENT}),
    max(strlen(split_part({_MANTISSA}, '.', 2)) - {_EXPONENT}),
    (count(v#) > count(TRY_CAST(v# AS BIGINT)))::BIGINT
]"""
