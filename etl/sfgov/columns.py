"""From a dataset's fields to the typed table's columns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import etl
from etl import duck
from etl.sfgov.settings import Dataset, Kind
from etl.sfgov.state import Known, Shape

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

_LONG = r"-?\d{19,}(\.0*)?"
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
    return f"{field[: _LONGEST_NAME - 9]}_{etl.digest(field)[:8]}"


def learn(
    db: duck.Connection, rows: str, fields: Sequence[str], shape: Shape, dataset: Dataset
) -> None:
    """Add to `shape` what the text in `rows` shows: undeclared types, and how wide numbers are."""
    known = {field: shape.fields.setdefault(field, Known()) for field in fields}
    known = {field: known[field] for field in fields if field not in dataset.types}
    undeclared = [field for field in known if not known[field].declared]
    guesses = [(field, pattern) for field in undeclared for pattern in _GUESSES.values()]
    # The first rows rule out most guesses, which spares a pass over all the text.
    fits = _fitting(db, f"{rows} LIMIT 1000", "bool_and", guesses)
    fits |= _fitting(db, rows, "bool_and", [g for g in guesses if fits[g] is not False])
    for field in undeclared:
        # None means that the column has no values.
        if fits[field, _GUESSES["number"]] is not None:
            guess: Kind = next((k for k in _GUESSES if fits[field, _GUESSES[k]]), "text")
            earlier = known[field].guessed or guess
            agrees = guess == earlier or {guess, earlier} == {"point", "location"}
            known[field].guessed = earlier if agrees else "text"

    numbers = [field for field, k in known.items() if (k.declared or k.guessed) == "number"]
    wide = _fitting(db, rows, "bool_or", [(f, p) for f in numbers for p in (_FRACTION, _LONG)])
    for field in numbers:
        if wide[field, _FRACTION]:
            known[field].numbers = "number"
        elif wide[field, _LONG] and known[field].numbers == "integer":
            known[field].numbers = "long integer"


def _fitting(
    db: duck.Connection, rows: str, aggregate: str, asked: Sequence[tuple[str, str]]
) -> dict[tuple[str, str], bool | None]:
    """For each field and pattern, whether all of its values match, or any."""
    tests = ", ".join(
        f"{aggregate}(regexp_full_match(nullif(trim({duck.name(field)}), ''), {duck.literal(p)}))"
        for field, p in asked
    )
    answers = db.execute(f"SELECT {tests} FROM ({rows})").fetchall()[0] if asked else ()
    return dict(zip(asked, answers, strict=True))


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
