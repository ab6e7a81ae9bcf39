"""Reads an API's records as a table: each field is a column, in its own JSON type."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.log import log
from etl.sources import records, tables
from etl.sources.rows import Rows
from etl.sources.tables import columns as column_names
from etl.sources.tables import json_numbers
from etl.sources.tables.columns import DELETED, MAX_COLUMNS, Declaration, declared
from etl.storage.batches import Batch
from etl.warehouse.loads import json_types
from etl.warehouse.loads.json_types import Seen
from etl.warehouse.loads.rules import MustRebuild

# For each field, in order of appearance, the values of its `Seen`. It is kept in the receipt.
Fields = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Flat:
    """Records as a table, with the text of field N in the column `vN`."""

    name: str
    sql: str
    fields: Mapping[str, Seen]
    # Other columns for the table, with their types.
    extra: Mapping[str, str]
    files: Sequence[str]
    rows: int
    size: int
    scratch: Path

    def stored_fields(self) -> Fields:
        return {name: astuple(seen) for name, seen in self.fields.items()}


def of_batches(
    batches: Sequence[Batch], known: Fields | None, lists: Collection[str], scratch: Path
) -> Flat:
    """The batches' records. `known` are the table's fields so far.

    A record has a fault if a path in `lists` holds something other than a list.
    """
    faults = "".join(
        f"WHEN json_type({records.RECORD}, {records.pointer(path, nested=True)}) "
        f"NOT IN ('ARRAY', 'NULL') THEN {duck.literal(f'{path} is not a list')} "
        for path in lists
    )
    keys = {name: astuple(Seen()) for batch in batches[-1:] for name in records.key_fields(batch)}
    flat = flatten(
        records.rows(batches),
        keys if known is None else known,
        scratch,
        faults=faults,
        extra={DELETED: "BOOLEAN"} if any(batch.key for batch in batches) else {},
        files=[tables.label(batch.path) for batch in batches],
    )
    return flat if known is None else require_same_types(flat, known)


def flatten(
    rows: str,
    known: Fields,
    scratch: Path,
    *,
    extra: Mapping[str, str],
    files: Sequence[str],
    faults: str = "",
) -> Flat:
    """Split records into fields. `rows` have `_record`, `_file`, `_row`, `_deleted` and `extra`."""
    name = files[0] if files else "no batch"
    if len(files) > 1:
        name += f" and {len(files) - 1:,} more"
    record = records.RECORD
    with duck.connect(scratch, shared=True) as db:
        fields = list(dict.fromkeys([*known, *_field_names(db, rows)]))
        if len(fields) > MAX_COLUMNS:
            raise EtlError(f"{name} has more than {MAX_COLUMNS:,} fields, which is the limit.")
        pointers = f"[{', '.join(map(records.pointer, fields or ['']))}]"
        picks = "".join(
            f"{json_numbers.restored(f'v[{n}]')} AS v{n}, "
            # A deletion's key is stored as text, whatever it was.
            f"if({DELETED}, 0, {json_types.kind_of(f't[{n}]', f'v[{n}]')}) AS k{n}, "
            for n in range(1, len(fields) + 1)
        )
        fault = rf"""CASE
            WHEN NOT starts_with({record}, '{{') THEN 'the record is not a JSON object'
            WHEN contains({record}, '\u0000') AND contains(array_to_string(v, ''), chr(0))
                THEN 'the record holds a NUL character, which not every warehouse can store'
            {faults} END"""
        parsed = f"""
            SELECT *, json_extract_string(exact, {pointers}) AS v, json_type(exact, {pointers}) AS t
            FROM (SELECT *, {json_numbers.quoted(record)} AS exact FROM ({rows}))"""
        flat = Rows(f"""
            SELECT {picks} {"".join(f"{duck.name(column)}, " for column in extra)} _file, _row,
                _fault, if(_fault IS NULL, NULL, {record}) AS _text
            FROM (SELECT *, {fault} AS _fault FROM ({parsed}))""").stored(db, scratch)
        before = {n: Seen(*known.get(field, ())) for n, field in enumerate(fields, 1)}
        seen = json_types.survey(db, flat.sql, before)
        [(count, size)] = db.execute(
            f"SELECT count(*), coalesce(sum(strlen({record})), 0) FROM ({rows})"
        ).fetchall()
    by_name = dict(zip(fields, seen.values(), strict=True))
    return Flat(name, flat.sql, by_name, extra, files, count, size, scratch)


def require_same_types(flat: Flat, known: Fields) -> Flat:
    """A field whose type has widened needs all its earlier values read again."""
    if any(Seen(*was).type != flat.fields[name].type for name, was in known.items()):
        raise MustRebuild
    return flat


def typed(
    flat: Flat,
    columns: Declaration,
    spelling: tables.Spelling | None,
    left_out: Collection[str] = (),
) -> list[tables.FileRows]:
    """The declared columns in their types, and the other fields in their own."""
    wanted = declared(columns)
    names = _column_names(flat, wanted, left_out)
    places = {field: n for n, field in enumerate(flat.fields, 1)}
    types, picks = dict(flat.extra), [duck.name(column) for column in flat.extra]
    for field, column in names.items():
        seen = flat.fields[field]
        types[column] = "VARCHAR" if column in wanted else seen.type
        picks.append(f"TRY_CAST(v{places[field]} AS {types[column]}) AS {duck.name(column)}")
        if seen.is_mixed and column not in wanted and flat.rows:
            log.warning(
                "The field %s has values of several JSON types, so its column is text. Declare "
                "its type in `columns` to quarantine the others.",
                field,
            )
    sql = f"SELECT {', '.join([*picks, *column_names.OWN])} FROM ({flat.sql})"

    def table(rows: str) -> tables.FileRows:
        read = tables.FileRows.as_read(
            flat.name,
            types,
            flat.rows,
            rows,
            flat.scratch,
            is_json=True,
            size=flat.size,
        )
        if not wanted:
            return read
        own = {name: replace(c, aliases=(), required=False) for name, c in wanted.items()}
        # A declared column that no record has must not be matched with a similar name again.
        blanks = dict.fromkeys(own.keys() - types.keys(), "VARCHAR")
        nulls = "".join(f", NULL::VARCHAR AS {duck.name(name)}" for name in blanks)
        read = replace(read, columns=types | blanks, relation=f"SELECT *{nulls} FROM ({rows})")
        others = {name: kind for name, kind in types.items() if name not in own}
        return read.typed({**flat.extra, **own, **others}, spelling, others=False)

    together = table(sql)
    if not (together.is_spelling_inferred and flat.files[1:]):
        return [together]
    # How dates and numbers are read must not depend on which batches come together.
    return [table(f"FROM ({sql}) WHERE _file = {duck.literal(file)}") for file in flat.files]


def _field_names(db: duck.Connection, rows: str) -> list[str]:
    found = db.execute(f"""
        WITH shapes AS (
            SELECT json_keys({records.RECORD}) AS keys, min((_file, _row)) AS first
            FROM ({rows}) WHERE NOT {DELETED} GROUP BY keys
        )
        SELECT key
        FROM (SELECT *, unnest(keys) AS key, generate_subscripts(keys, 1) AS place FROM shapes)
        GROUP BY key ORDER BY min((first, place)) LIMIT {MAX_COLUMNS + 1}""").fetchall()
    return [name for (name,) in found]


def _column_names(
    flat: Flat, wanted: Mapping[str, tables.Column], left_out: Collection[str]
) -> dict[str, str]:
    """Each field's column. Two fields never share one, as a value would be lost."""
    fields = [field for field in flat.fields if field not in left_out]
    names: dict[str, str] = {}
    for name, column in wanted.items():
        exact = [each for each in (name, *column.aliases) if each in fields and each not in names]
        names |= dict.fromkeys(exact[:1], name)
    unmatched = {
        column_names.key(each): name
        for name, column in wanted.items()
        for each in (name, *column.aliases)
        if name not in names.values()
    }
    by_column = defaultdict(list)
    for place, field in enumerate(fields, 1):
        plain = records.column_name(field) or f"column_{place}"
        name = names.get(field) or unmatched.get(column_names.key(field), plain)
        by_column[name.lower()].append(field)
        names[field] = name
    for name, (first, *others) in by_column.items():
        if others:
            other = others[0] if first == name else first
            raise EtlError(
                f"The fields {first!r} and {others[0]!r} would both be the column {name}. Give one "
                f'another name, as in columns = {{"other_{name}": etl.Column("VARCHAR", '
                f'aliases=["{other}"])}}.'
            )
    # A name that no record has is more likely a typing mistake than a field that is left out.
    missing = [name for name, c in wanted.items() if c.required and name not in names.values()]
    if missing and any(seen.kinds for seen in flat.fields.values()):
        raise EtlError(
            f"No record in {flat.name} has a field {missing[0]}. Their fields are: "
            f"{', '.join(fields)[:800]}. If it may be absent, declare it with "
            "etl.Column(TYPE, required=False)."
        )
    return {field: names[field] for field in fields}
