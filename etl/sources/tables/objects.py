"""Parses JSON, an array of objects or one to a line, into a Parquet file of text."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import columns, json_numbers, text, wrapped
from etl.sources.tables.spelling import Spelling

MAX_NESTING = 64
_WRAPPED = (
    'If that is a document with the rows in a list, state etl.Spelling(records="data.items").'
)


def is_json(start: str) -> bool:
    """A CSV may start with a bracket too, as in `[id],[name]`. A remark may come first."""
    return bool(re.match(r'\s*((#|//|```).*\n)?(\{\s*["}]|\[\s*([\[{"\]\d]|null\b|$))', start))


def convert(
    db: duck.Connection, start: str, rest: Iterator[str], file: str, to: Path, stated: Spelling
) -> tuple[list[str], int]:
    """Write the objects' members as columns, and return their names and the number of rows."""
    import duckdb

    data, chunks = to.with_suffix(".json"), itertools.chain([start], rest)
    with data.open("w", encoding="utf-8") as copy:
        held = ""
        for chunk in wrapped.items(chunks, stated.records, file) if stated.records else chunks:
            # A chunk may end between the two characters of a line end.
            whole = held + chunk
            held = "\r" * whole.endswith("\r")
            copy.write(whole.removesuffix("\r").replace("\r\n", "\n").replace("\r", "\n"))
    # Where text has decimal commas, numbers are given them too, so that one rule reads both.
    mark = stated.decimal or "."
    rows = f"""(
        SELECT *, CASE WHEN NOT json_valid(json) THEN 'the row is not valid JSON'
            WHEN NOT starts_with(ltrim(json, e' \t'), '{{') THEN 'the row is not a JSON object'
            END AS _fault
        FROM {_lines(data) if stated.records else _values(start, data)}
            WITH ORDINALITY AS t(json, _row)
        WHERE regexp_matches(json, '\\S')
    )"""
    try:
        members, count = _members(db, rows, file, stated)
        if count == 1 and stated.records is None and data.stat().st_size > text.MAX_ROW_BYTES:
            raise text.too_long(file, _WRAPPED)
        # One pass over an object finds all its members. Only rare spellings are looked up singly.
        usual = {names[0].lower(): names[0] for names in members.values() if names[0]}
        shape = duck.literal(json.dumps(dict.fromkeys(usual.values() or ["_"], "VARCHAR")))
        picks = "".join(
            f"coalesce({', '.join(_member(s, usual.get(s.lower()) == s) for s in spellings)}) "
            f"AS m{place}, "
            for place, spellings in enumerate(members.values())
        )
        values = "".join(
            f"{json_numbers.restored(f'm{place}', mark)} AS {duck.name(name)}, "
            for place, name in enumerate(members)
        )
        good = json_numbers.quoted("json", every=mark == ",")
        row_group = text.row_group(data.stat().st_size, count)
        [(count,)] = db.execute(f"""
            COPY (
                SELECT {values} _fault, _text, _row FROM (
                    SELECT {picks} _fault, if(_fault IS NULL, NULL, json) AS _text, _row FROM (
                        SELECT *, json_transform(good, {shape}) AS v
                        FROM (SELECT *, if(_fault IS NULL, {good}, NULL) AS good FROM {rows})
                    )
                )
            ) TO {duck.literal(str(to))} (FORMAT parquet, {row_group})
        """).fetchall()
    except duckdb.InvalidInputException as error:
        if re.search("maximum_object_size|Maximum line size", str(error)):
            raise text.too_long(file, _WRAPPED) from None
        cause = re.sub(r'^.*?Error: | in file ".*?"', "", str(error).splitlines()[0])
        raise EtlError(f"{file} is not valid JSON, or is cut short: {cause}") from None
    data.unlink()
    return list(members), count


def _values(start: str, data: Path) -> str:
    """A table function with the text of each value. Lines are read as such, to keep bad ones."""
    source = f"{duck.files(data)}, hive_partitioning = false"
    is_array = start.lstrip().startswith("[")
    if is_array or not any(map(_is_object, start.lstrip().split("\n", 3)[:2])):
        return (
            f"read_json_objects({source}, format = '{'array' if is_array else 'unstructured'}', "
            f"maximum_object_size = {text.MAX_ROW_BYTES})"
        )
    return _lines(data)


def _lines(data: Path) -> str:
    return (
        f"read_csv({duck.files(data)}, hive_partitioning = false, "
        "columns = {json: 'VARCHAR'}, auto_detect = false, header = false, "
        f"delim = '\x01\x02\x03\x04', quote = '', escape = '', new_line = '\\n', "
        f"max_line_size = {text.MAX_ROW_BYTES})"
    )


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line.partition("\r")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _members(
    db: duck.Connection, rows: str, file: str, stated: Spelling
) -> tuple[dict[str, list[str]], int]:
    """The columns in order of appearance, each with the ways it is capitalised, and the count."""
    found = db.execute(f"""
        WITH shapes AS (
            SELECT json_keys(json) AS keys, min(_row) AS first, max({_depth("json")}) AS depth,
                max(_row) AS last,
                list_unique(list_transform(keys, lambda k: lower(k))) < list_unique(keys)
                    AS has_twins
            FROM {rows} WHERE _fault IS NULL GROUP BY keys
        )
        SELECT key, max(depth), min(first) FILTER (has_twins), max(last)
        FROM (SELECT *, unnest(keys) AS key, generate_subscripts(keys, 1) AS place FROM shapes)
        GROUP BY key ORDER BY min((first, place)) LIMIT {columns.MAX_COLUMNS + 1}
    """).fetchall()
    if any(depth > MAX_NESTING for _, depth, *_ in found):
        raise EtlError(f"{file} is nested more than {MAX_NESTING} deep, which is the limit.")
    members: dict[str, list[str]] = {}
    for key, *_ in found:
        members.setdefault(" ".join(key.lower().split()), []).append(key)
    row = min((row for _, _, row, _ in found if row), default=None)
    if row and stated.number_repeated_names:
        members = {key: [key] for key, *_ in found}
    elif row:
        twins = next(spellings for spellings in members.values() if spellings[1:])
        raise EtlError(
            f"Row {row:,} of {file} has two members whose names differ only in letter case, "
            f"as {twins[0]!r} and {twins[1]!r} do. Rename one, or state "
            "etl.Spelling(number_repeated_names=True)."
        )
    firsts = [key for key, *_ in found] if len(found) > columns.MAX_COLUMNS else None
    firsts = firsts or [spellings[0] for spellings in members.values()]
    names = columns.usable(firsts, file, number_repeats=stated.number_repeated_names)
    count = max((last for *_, last in found), default=0)
    return dict(zip(names, members.values(), strict=True)), count


def _depth(value: str) -> str:
    """How deep a value is nested, worked out only if it has enough brackets to be too deep."""
    brackets = rf"""regexp_replace({value}, '"(?:[^"\\]|\\.)*"|[^\[\]{{}}"]+', '', 'g')"""
    steps = f"list_transform(split({brackets}, ''), lambda b: [if(b IN ('[', '{{'), 1, -1), 0])"
    deepest = f"list_reduce({steps}, lambda a, b: [a[1] + b[1], greatest(a[2], a[1] + b[1])])[2]"
    opened = f"2 * strlen({value}) - strlen(replace({value}, '[', ''))"
    opened += f" - strlen(replace({value}, '{{', ''))"
    return f"CASE WHEN {opened} > {MAX_NESTING} THEN {deepest} ELSE 0 END"


def _member(name: str, is_usual: bool) -> str:
    if is_usual:
        return f"v.{duck.name(name)}"
    pointer = "/" + name.replace("~", "~0").replace("/", "~1")
    return f"json_extract_string(good, {duck.literal(pointer)})"
