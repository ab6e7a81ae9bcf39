"""Works out the typed table's columns from the dataset's fields.

A *field* is what the portal serves, as text. A *column* is in the table. A nested field, such as a
location, gives several columns.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import etl
from etl import duck
from etl.sfgov.settings import Dataset, Kind
from etl.sfgov.state import Digits, FieldInfo, Shape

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
_NUMBERS = ["integer", "long integer", "number"]
_COORDINATE_FIELDS = [("lat", "long"), ("lat", "lon"), ("lat", "lng"), ("latitude", "longitude")]
# PostgreSQL's limit, less room for `_` and `_as_of`.
_LONGEST_NAME = 56
# What a DECIMAL holds in every warehouse.
MAX_DIGITS, MAX_PLACES = 38, 30
# There are few scales, since each change of scale rebuilds the table.
_SCALES = (2, 6, 12, 18, 24, MAX_PLACES)


@dataclass(frozen=True)
class Column:
    """A column of the typed table, with the SQL that takes its text from its field."""

    field: str
    type: str
    sql: str = VALUE


@dataclass(frozen=True)
class OptionalColumns:
    """Columns that some imported files lack. Each batch has either all of them or none."""

    columns: list[str]
    # The column that holds the update time of these values. The rest of the row may be newer.
    as_of: str | None


@dataclass(frozen=True)
class Schema:
    """The design of the typed table. When it changes, the table is rebuilt."""

    columns: dict[str, Column]
    key: list[str]
    updated: str | None
    window: str | None
    # Pairs of latitude and longitude.
    places: list[tuple[str, str]]
    optional_groups: list[OptionalColumns]
    # The fields that the portal has, or had.
    served: list[str]


def kind_of(portal_type: str) -> Kind:
    return _KINDS.get(portal_type, "text")


def schema_of(name: str, dataset: Dataset, shape: Shape) -> Schema:
    kinds = {
        field: _kind(name, field, shape.fields.get(field, FieldInfo()), dataset)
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

    columns: dict[str, Column] = {}
    places = [pair for pair in _COORDINATE_FIELDS if all(kinds.get(f) in _NUMBERS for f in pair)]
    for field, kind in kinds.items():
        parts = {_unique_name(field, end, kinds): part for end, part in _parts(field, kind).items()}
        # Fractions get an exact DECIMAL, except for coordinates and for types in the settings.
        is_exact = field not in dataset.types and not any(field in pair for pair in places)
        if kind == "number" and is_exact and (digits := shape.fields[field].digits):
            parts = {name: replace(p, type=_decimal_type(digits)) for name, p in parts.items()}
        columns |= parts
        if kind in ("point", "location"):
            latitude, longitude, *_ = parts
            places.append((latitude, longitude))
    updated = column_name(dataset.updated) if dataset.updated in kinds else None
    window = column_name(dataset.window) if dataset.window in kinds else None
    values = {name: column for name, column in columns.items() if column.field not in key}
    groups = [
        OptionalColumns(names, f"_{names[0]}_as_of" if updated else None)
        for names in _optional_groups(values, [shape.served(), *shape.layouts] if key else [])
    ]
    return Schema(
        columns, [*map(column_name, key)], updated, window, places, groups, shape.served()
    )


def column_name(field: str) -> str:
    """Return a field's name, shortened if it is too long for a column."""
    if len(field) <= _LONGEST_NAME:
        return field
    return f"{field[: _LONGEST_NAME - 9]}_{etl.digest(field)[:8]}"


def _decimal_type(digits: Digits) -> str:
    scale = next(scale for scale in _SCALES if scale >= digits.places)
    return f"DECIMAL({MAX_DIGITS},{min(scale, MAX_DIGITS - digits.whole)})"


def _kind(name: str, field: str, known: FieldInfo, dataset: Dataset) -> str:
    """Return a field's type: from the settings, or else the portal, or else its values."""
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


def _parts(field: str, kind: str) -> dict[str, Column]:
    """Return a field's columns, by the suffix of their names.

    The API sends a nested value as JSON, and a CSV export as text such as `POINT (1 2)`.
    """
    if kind in _SQL_TYPES:
        return {"": Column(field, _SQL_TYPES[kind])}
    if kind == "url":
        described = r"^(.*) \((\w+://.*)\)$"
        url = _json_or("$value ->> '$.url'", f"coalesce({_captured(described, 2)}, $value)")
        description = _json_or("$value ->> '$.description'", _captured(described, 1))
        return {
            "": Column(field, "VARCHAR", url),
            "_description": Column(field, "VARCHAR", description),
        }
    parts = {
        "_latitude": Column(field, "DOUBLE", _coordinate("latitude", 1)),
        "_longitude": Column(field, "DOUBLE", _coordinate("longitude", 0)),
    }
    if kind == "location":
        address = "($value ->> '$.human_address')"
        spelled = r"^(.*)\n(.*?),? ?([A-Z]{2})? ?([\d-]*)(\n\(.*\))?$"
        for nth, member in enumerate(["address", "city", "state", "zip"], 1):
            nested = f"nullif(try({address} ->> '$.{member}'), '')"
            parts[f"_{member}"] = Column(
                field, "VARCHAR", _json_or(nested, _captured(spelled, nth))
            )
    return parts


def _coordinate(member: str, index: int) -> str:
    """Return SQL for a coordinate. `index` is its position in GeoJSON and in `POINT (lon lat)`."""
    nested = f"coalesce($value ->> '$.{member}', $value ->> '$.coordinates[{index}]')"
    spelled = [
        _captured(r"^POINT ?\((\S+) (\S+)\)$", index + 1),
        _captured(r"\((\S+), ?(\S+)\)$", 2 - index),
        # An address alone has no coordinates. Anything else is left to fail as a number.
        "if(contains($value, chr(10)), NULL, $value)",
    ]
    return _json_or(nested, f"coalesce({', '.join(spelled)})")


def _json_or(nested: str, otherwise: str) -> str:
    return f"CASE WHEN $value ^@ '{{' AND json_valid($value) THEN {nested} ELSE {otherwise} END"


def _captured(pattern: str, group: int) -> str:
    return f"nullif(regexp_extract($value, {duck.literal(pattern)}, {group}), '')"


def _unique_name(field: str, ending: str, fields: Collection[str]) -> str:
    name = field + ending
    # Some portals serve `location_city` as a field of its own, beside `location`.
    while ending and name in fields:
        name += "_"
    return column_name(name)


def _optional_groups(
    columns: Mapping[str, Column], layouts: Iterable[list[str]]
) -> list[list[str]]:
    """Group the columns that only some `layouts` have, by the layouts that have them."""
    field_sets = [set(layout) for layout in layouts if layout]
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name, column in columns.items():
        where = tuple(column.field in fields for fields in field_sets)
        # A column that no batch has is empty whichever row wins.
        if any(where) and not all(where):
            groups.setdefault(where, []).append(name)
    return list(groups.values())
