"""From a dataset's fields to the typed table's columns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import etl
from etl.core import duck
from etl.core.receipt import digest
from etl.sfgov.settings import Dataset, Kind
from etl.sfgov.state import Known, Shape

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# In the SQL here, this stands for a field's text.
VALUE = "$value"

# Whatever else a portal has, such as a polygon, stays text.
_KINDS: dict[str, Kind] = {
    "number": "number",
    "double": "number",
    "money": "number",
    "percent": "number",
    "checkbox": "boolean",
    "calendar_date": "timestamp",
    "floating_timestamp": "timestamp",
    "fixed_timestamp": "timestamp",
    "date": "timestamp",
    "url": "url",
    "point": "point",
    "location": "location",
}
_SQL_TYPES = {
    "text": "VARCHAR",
    "integer": "BIGINT",
    "long integer": "DECIMAL(38,0)",
    "number": "DOUBLE",
    "decimal": "DECIMAL(38,12)",
    "boolean": "BOOLEAN",
    "timestamp": "TIMESTAMP",
}
_WIDENING = ["integer", "long integer", "number"]
_COORDINATE_FIELDS = [("lat", "long"), ("lat", "lon"), ("lat", "lng"), ("latitude", "longitude")]
# PostgreSQL's limit, less room for `_` and `_as_of`.
_LONGEST_NAME = 56

_LONG_INTEGER = r"-?\d{19,}(\.0*)?"
_FRACTION = r"[-+]?[\d,.]*(\.\d*[1-9]\d*|,\d\d?|,\d{4,}|\d[eE][-+]?\d+)"
# What an import's column is taken for, if all of its values match. Zero-led codes are text.
_GUESSES: dict[Kind, str] = {
    "number": r"-?(0|[1-9]\d*)(\.\d+)?",
    "timestamp": r"(\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4})([T ]\d\d?:\d\d[:.\d]*( [AP]M|Z)?)?",
    "boolean": "true|false",
    "url": r'\{.*"url":.*\}',
    "location": r'\{.*"latitude":.*\}',
    "point": r'POINT \(.*\)|\{.*"type": ?"Point".*\}',
}


@dataclass(frozen=True)
class Part:
    """A column of the typed table. A nested field has several."""

    field: str
    type: str
    sql: str = VALUE


@dataclass(frozen=True)
class Plan:
    """The typed table's design. When it changes, the table is built again."""

    columns: dict[str, Part]
    key: list[str]
    updated: str | None
    window: str | None
    # Pairs of latitude and longitude.
    places: list[tuple[str, str]]
    # The columns, split so that each batch has all or none of a group. All have the first.
    groups: list[list[str]]
    # The fields that the portal has, or had.
    served: list[str]


def kind_of(portal_type: str) -> Kind:
    return _KINDS.get(portal_type, "text")


def plan(name: str, dataset: Dataset, shape: Shape) -> Plan:
    kinds = {
        field: _kind(name, field, shape.fields.get(field, Known()), dataset)
        for field in [*shape.fields, *dataset.types]
    }
    key = shape.key(dataset)
    setting = f"sfgov.datasets.{name}"
    for field in key:
        if kinds.get(field) not in _SQL_TYPES:
            raise etl.EtlError(f"{setting}.key names {field}, which is no plain column of {name}.")
    for role, dated in (("updated", dataset.updated), ("window", dataset.window)):
        if dated in kinds and kinds[dated] != "timestamp":
            raise etl.EtlError(f"{setting}.{role} names {dated}, which does not hold dates.")

    columns: dict[str, Part] = {}
    places = [pair for pair in _COORDINATE_FIELDS if all(kinds.get(f) in _WIDENING for f in pair)]
    for field, kind in kinds.items():
        parts = {_name(field, end, kinds): part for end, part in _parts(field, kind).items()}
        columns |= parts
        if kind in ("point", "location"):
            latitude, longitude, *_ = parts
            places.append((latitude, longitude))
    updated, window = (
        column_name(f) if f and f in kinds else None for f in (dataset.updated, dataset.window)
    )
    groups = _groups(columns, [shape.served(), *shape.layouts] if key else [])
    return Plan(columns, [*map(column_name, key)], updated, window, places, groups, shape.served())


def column_name(field: str) -> str:
    if len(field) <= _LONGEST_NAME:
        return field
    return f"{field[: _LONGEST_NAME - 9]}_{digest(field)[:8]}"


def learn(
    db: "DuckDBPyConnection", rows: str, fields: Sequence[str], shape: Shape, dataset: Dataset
) -> None:
    """Add to `shape` what the text in `rows` shows: how wide numbers are, and undeclared types."""
    asked: dict[tuple[str, str], str] = {}
    for field in fields:
        known = shape.fields.setdefault(field, Known())
        value = f"nullif(trim({duck.name(field)}), '')"
        if not known.declared and field not in dataset.types and known.guessed != "text":
            for kind, pattern in _GUESSES.items():
                asked[field, kind] = f"bool_and({_matches(value, pattern)})"
        if known.declared in (None, "number") and field not in dataset.types:
            asked[field, "long"] = f"bool_or({_matches(value, _LONG_INTEGER)})"
            asked[field, "fraction"] = f"bool_or({_matches(value, _FRACTION)})"
    if not asked:
        return
    [answers] = db.execute(f"SELECT {', '.join(asked.values())} FROM ({rows})").fetchall()
    found = dict(zip(asked, answers, strict=True))
    for field in fields:
        known = shape.fields[field]
        if found.get((field, "fraction")):
            known.numbers = "number"
        elif found.get((field, "long")) and known.numbers == "integer":
            known.numbers = "long integer"
        # None means that the column has no values.
        if found.get((field, "number")) is not None:
            guess: Kind = next((kind for kind in _GUESSES if found[field, kind]), "text")
            agrees = known.guessed in (None, guess) or {guess, known.guessed} == {
                "point",
                "location",
            }
            known.guessed = (known.guessed or guess) if agrees else "text"


def _kind(name: str, field: str, known: Known, dataset: Dataset) -> str:
    if field in dataset.types:
        return dataset.types[field]
    if known.declared_before:
        raise etl.EtlError(
            f"The portal changed {field} of {name} from {known.declared_before} to "
            f"{known.declared}. Choose its type under [sfgov.datasets.{name}], as in "
            f'types = {{{field} = "{known.declared}"}}, and the table is built again.'
        )
    kind = known.declared or known.guessed or "text"
    return known.numbers if kind == "number" else kind


def _parts(field: str, kind: str) -> dict[str, Part]:
    """By the ending of their names. The API nests these values in JSON; CSV spells them out."""
    if kind in _SQL_TYPES:
        return {"": Part(field, _SQL_TYPES[kind])}
    if kind == "url":
        described = r"^(.*) \((\w+://.*)\)$"
        url = _json_or("$value ->> '$.url'", f"coalesce({_found(described, 2)}, $value)")
        description = _json_or("$value ->> '$.description'", _found(described, 1))
        return {
            "": Part(field, "VARCHAR", url),
            "_description": Part(field, "VARCHAR", description),
        }
    parts = {
        "_latitude": Part(field, "DOUBLE", _coordinate("latitude", 1)),
        "_longitude": Part(field, "DOUBLE", _coordinate("longitude", 0)),
    }
    if kind == "location":
        address = "($value ->> '$.human_address')"
        spelled = r"^(.*)\n(.*?),? ?([A-Z]{2})? ?([\d-]*)(\n\(.*\))?$"
        for nth, member in enumerate(["address", "city", "state", "zip"], 1):
            nested = f"nullif(try({address} ->> '$.{member}'), '')"
            parts[f"_{member}"] = Part(field, "VARCHAR", _json_or(nested, _found(spelled, nth)))
    return parts


def _coordinate(member: str, place: int) -> str:
    """`place` is its index in GeoJSON and in `POINT (lon lat)`. `(lat, lon)` has it reversed."""
    nested = f"coalesce($value ->> '$.{member}', $value ->> '$.coordinates[{place}]')"
    spelled = [
        _found(r"^POINT ?\((\S+) (\S+)\)$", place + 1),
        _found(r"\((\S+), ?(\S+)\)$", 2 - place),
        # An address alone has no coordinates. Anything else is left to fail as a number.
        "if(contains($value, chr(10)), NULL, $value)",
    ]
    return _json_or(nested, f"coalesce({', '.join(spelled)})")


def _json_or(nested: str, otherwise: str) -> str:
    return f"CASE WHEN $value ^@ '{{' AND json_valid($value) THEN {nested} ELSE {otherwise} END"


def _found(pattern: str, group: int) -> str:
    return f"nullif(regexp_extract($value, {duck.literal(pattern)}, {group}), '')"


def _matches(value: str, pattern: str) -> str:
    return f"regexp_full_match({value}, {duck.literal(pattern)})"


def _name(field: str, ending: str, fields: Collection[str]) -> str:
    name = field + ending
    # Some portals serve `location_city` as a field of its own, beside `location`.
    while ending and name in fields:
        name += "_"
    return column_name(name)


def _groups(columns: Mapping[str, Part], layouts: Iterable[list[str]]) -> list[list[str]]:
    field_sets = [set(layout) for layout in layouts if layout]
    everywhere = (True,) * len(field_sets)
    groups: dict[tuple[bool, ...], list[str]] = {everywhere: []}
    for name, part in columns.items():
        where = tuple(part.field in fields for fields in field_sets)
        # A column that no batch has is empty whichever row wins.
        groups.setdefault(where if any(where) else everywhere, []).append(name)
    return list(groups.values())
