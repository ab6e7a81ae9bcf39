"""Infers from the values a type for each field that has none, and the size of numbers."""

from collections.abc import Sequence
from pathlib import Path

import etl
from etl import duck
from etl.sfgov import batches
from etl.sfgov.batches import TextRows
from etl.sfgov.columns import MAX_DIGITS, MAX_PLACES
from etl.sfgov.settings import Dataset, Kind
from etl.sfgov.state import Digits, FieldInfo, Shape

_LONG = r"-?\d{19,}(\.0*)?"
# Signs, currencies and brackets may surround a number. `1,234` is taken for a whole one.
_FRACTION = r"\D*[\d,.' ]*(\.\d*[1-9]\d*|,\d\d?|,\d{4,}|\d[eE][-+]?\d+)\D*"
# A number's whole part, its decimals without trailing zeros, and its exponent.
_NUMBER_PARTS = r"^\D*?([\d,.' ]*?)(?:[.,](\d*?)0*)?(?:[eE]([-+]?\d{1,4}))?\D*$"
# An imported column has the first kind that all its values match. Codes such as 007 stay text.
_GUESSES: dict[Kind, str] = {
    "number": r"-?(0|[1-9]\d*)(\.\d+)?([eE]-\d\d?)?",
    "timestamp": r"(\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4})([T ]\d\d?:\d\d[:.\d]*( [AP]M|Z)?)?",
    "boolean": "(?i)true|false",
    "url": r'\{.*"url":.*\}',
    "location": r'\{.*"latitude":.*\}',
    "point": r'POINT \(.*\)|\{.*"type": ?"Point".*\}',
}


def shape_after(db: duck.Connection, new: TextRows, raw: etl.Batches, dataset: Dataset) -> Shape:
    """Return the dataset's shape once the `new` rows are added to the batches in `raw`."""
    shape = new.state.shape.model_copy(deep=True)
    fields = {field: shape.fields.setdefault(field, FieldInfo()) for field in new.state.fields}
    fields = {field: info for field, info in fields.items() if field not in dataset.types}
    undeclared = [field for field, info in fields.items() if not info.declared]
    for field, guess in _guesses(db, new.sql, undeclared).items():
        earlier = fields[field].guessed or guess
        agrees = guess == earlier or {guess, earlier} == {"point", "location"}
        fields[field].guessed = earlier if agrees else "text"

    numbers = [f for f, info in fields.items() if (info.declared or info.guessed) == "number"]
    wide = _matches(db, new.sql, "bool_or", [(f, p) for f in numbers for p in (_FRACTION, _LONG)])
    for field in numbers:
        if wide[field, _FRACTION]:
            fields[field].numbers = "number"
        elif wide[field, _LONG] and fields[field].numbers == "integer":
            fields[field].numbers = "long integer"

    shape = with_digits(shape, raw, new.scratch)
    for field, info in shape.fields.items():
        if info.digits and field in new.state.fields:
            info.digits = _most_digits(db, [new], field, at_least=info.digits)
    return shape


def with_digits(shape: Shape, raw: etl.Batches, scratch: Path) -> Shape:
    """Return the shape with the missing digit counts, taken from all the batches.

    A count is missing when a field gets its first fraction, and in batches of release 0.1.0.
    """
    shape = shape.model_copy(deep=True)
    uncounted = {f: i for f, i in shape.fields.items() if i.numbers == "number" and not i.digits}
    if uncounted:
        stored = batches.read(raw.after(), scratch)
        with duck.connect(scratch, shared=True) as db:
            for field, info in uncounted.items():
                info.digits = _most_digits(db, stored, field, at_least=Digits(0, 0))
    return shape


def _guesses(db: duck.Connection, rows: str, fields: Sequence[str]) -> dict[str, Kind]:
    """Return the kind that all of a field's values fit. A field with no values is left out."""
    asked = [(field, pattern) for field in fields for pattern in _GUESSES.values()]
    # The first rows rule out most guesses, which spares a pass over all the text.
    fits = _matches(db, f"{rows} LIMIT 1000", "bool_and", asked)
    fits |= _matches(db, rows, "bool_and", [pair for pair in asked if fits[pair] is not False])
    return {
        field: next((kind for kind, pattern in _GUESSES.items() if fits[field, pattern]), "text")
        for field in fields
        if fits[field, _GUESSES["number"]] is not None
    }


def _matches(
    db: duck.Connection, rows: str, aggregate: str, asked: Sequence[tuple[str, str]]
) -> dict[tuple[str, str], bool | None]:
    """Test fields against patterns with `bool_and` or `bool_or`. None means no values."""
    tests = ", ".join(
        f"{aggregate}(regexp_full_match(nullif(trim({duck.name(field)}), ''), {duck.literal(p)}))"
        for field, p in asked
    )
    answers = db.execute(f"SELECT {tests} FROM ({rows})").fetchall()[0] if asked else ()
    return dict(zip(asked, answers, strict=True))


def _most_digits(
    db: duck.Connection, texts: Sequence[TextRows], field: str, *, at_least: Digits
) -> Digits:
    """Return the most digits that a field's values have on each side of the decimal mark.

    A value that no DECIMAL can hold is left out, since it goes to the quarantine.
    """
    found = [at_least]
    for text in (text for text in texts if field in text.state.fields):
        [(whole, places)] = db.execute(
            f"""
            SELECT coalesce(max(whole), 0), coalesce(max(places), 0)
            FROM (
                SELECT
                    coalesce(TRY_CAST(p.exponent AS INTEGER), 0) AS shift,
                    length(ltrim(regexp_replace(p.before, '\\D', '', 'g'), '0')) + shift AS whole,
                    length(p.after) - shift AS places
                FROM (
                    SELECT regexp_extract(
                        {duck.name(field)}, {duck.literal(_NUMBER_PARTS)},
                        ['before', 'after', 'exponent']
                    ) AS p
                    FROM ({text.sql})
                )
            )
            WHERE places <= {MAX_PLACES} AND whole + greatest(places, 0) <= {MAX_DIGITS}"""
        ).fetchall()
        found.append(Digits(whole, places))
    return Digits(*map(max, zip(*found, strict=True)))
