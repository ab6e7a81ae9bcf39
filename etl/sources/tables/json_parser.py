"""Parses JSON, an array of objects or one to a line, into a Parquet file of text."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import columns, json_documents, json_numbers, text
from etl.sources.tables.spelling import Spelling

MAX_NESTING = 64
_RECORDS_ADVICE = (
    'If that is a document with the rows in a list, state etl.Spelling(records="data.items").'
)


def is_json(start: str) -> bool:
    """Whether text starts as JSON does, perhaps after a comment. `[id],[name]` does not."""
    return bool(re.match(r'\s*((#|//|```).*\n)?(\{\s*["}]|\[\s*([\[{"\]\d]|null\b|$))', start))


def convert(
    db: duck.Connection, start: str, rest: Iterator[str], file: str, to: Path, spelling: Spelling
) -> tuple[list[str], int]:
    """Write the objects' members as columns, and return their names and the number of rows."""
    import duckdb

    data = to.with_suffix(".json")
    chunks: Iterator[str] = itertools.chain([start], rest)
    if spelling.records:
        chunks = json_documents.items(chunks, spelling.records, file)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with data.open("w", encoding="utf-8") as copy:
        copy.writelines(map(newlines.decode, chunks))
    size = data.stat().st_size
    rows = f"""(
        SELECT *, CASE WHEN NOT json_valid(json) THEN 'the row is not valid JSON'
            WHEN NOT starts_with(ltrim(json, e' \t'), '{{') THEN 'the row is not a JSON object'
            END AS _fault
        FROM {_lines(data) if spelling.records else _values(start, data)}
            WITH ORDINALITY AS t(json, _row)
        WHERE regexp_matches(json, '\\S')
    )"""
    try:
        members, last_row = _members(db, rows, file, spelling)
        if last_row == 1 and spelling.records is None and size > text.MAX_ROW_BYTES:
            raise text.too_long(file, _RECORDS_ADVICE)
        select = _select(rows, members, spelling.decimal or ".")
        options = f"FORMAT parquet, {text.row_group(size, last_row)}"
        copied = db.execute(f"COPY ({select}) TO {duck.literal(str(to))} ({options})")
        [(count,)] = copied.fetchall()
    except duckdb.InvalidInputException as error:
        if re.search("maximum_object_size|Maximum line size", str(error)):
            raise text.too_long(file, _RECORDS_ADVICE) from None
        cause = re.sub(r'^.*?Error: | in file ".*?"', "", str(error).splitlines()[0])
        raise EtlError(f"{file} is not valid JSON, or is cut short: {cause}") from None
    data.unlink()
    return list(members), count


def _select(rows: str, members: dict[str, list[str]], decimal_mark: str) -> str:
    """A SELECT with a column of text for each member.

    If the file's text has decimal commas, its numbers get them too, so that one rule reads both.
    """
    # One call of json_transform() finds each member under its first key. Other keys are rare.
    usual = {keys[0].lower(): keys[0] for keys in members.values() if keys[0]}
    structure = json.dumps(dict.fromkeys(usual.values() or ["_"], "VARCHAR"))
    picks, values = "", ""
    for place, (name, keys) in enumerate(members.items()):
        lookups = [_member(key, is_usual=usual.get(key.lower()) == key) for key in keys]
        picks += f"coalesce({', '.join(lookups)}) AS m{place}, "
        values += f"{json_numbers.restored(f'm{place}', decimal_mark)} AS {duck.name(name)}, "
    good = json_numbers.quoted("json", every=decimal_mark == ",")
    return f"""
        SELECT {values} _fault, _text, _row FROM (
            SELECT {picks} _fault, if(_fault IS NULL, NULL, json) AS _text, _row FROM (
                SELECT *, json_transform(good, {duck.literal(structure)}) AS v
                FROM (SELECT *, if(_fault IS NULL, {good}, NULL) AS good FROM {rows})
            )
        )"""


def _values(start: str, data: Path) -> str:
    """A table function that gives the text of each value in the file."""
    source = f"{duck.files(data)}, hive_partitioning = false"
    is_array = start.lstrip().startswith("[")
    first_lines = start.lstrip().split("\n", 2)[:2]
    if not is_array and any(map(_is_object, first_lines)):
        # JSON lines are read as text, so that a bad line is quarantined and the others are kept.
        return _lines(data)
    return (
        f"read_json_objects({source}, format = '{'array' if is_array else 'unstructured'}', "
        f"maximum_object_size = {text.MAX_ROW_BYTES})"
    )


def _lines(data: Path) -> str:
    """A table function that gives each line. Its separator is one that no JSON can hold."""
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
    db: duck.Connection, rows: str, file: str, spelling: Spelling
) -> tuple[dict[str, list[str]], int]:
    """Return each column's name with the keys that spell it, and the number of the last row."""
    found = db.execute(f"""
        WITH shapes AS (
            SELECT json_keys(json) AS keys, min(_row) AS first, max({_depth("json")}) AS depth,
                max(_row) AS last,
                list_unique(list_transform(keys, lambda k: lower(k))) < list_unique(keys)
                    AS has_case_clash
            FROM {rows} WHERE _fault IS NULL GROUP BY keys
        )
        SELECT key, max(depth), min(first) FILTER (has_case_clash), max(last)
        FROM (SELECT *, unnest(keys) AS key, generate_subscripts(keys, 1) AS place FROM shapes)
        GROUP BY key ORDER BY min((first, place)) LIMIT {columns.MAX_COLUMNS + 1}
    """).fetchall()
    if any(depth > MAX_NESTING for _, depth, *_ in found):
        raise EtlError(f"{file} is nested more than {MAX_NESTING} deep, which is the limit.")
    keys = [key for key, *_ in found]
    members: dict[str, list[str]] = {}
    for key in keys:
        members.setdefault(" ".join(key.lower().split()), []).append(key)
    # `Name` in one row and `name` in another are one column, unless some row has both.
    clash_row = min((row for _, _, row, _ in found if row), default=None)
    if clash_row and spelling.number_repeated_names:
        members = {key: [key] for key in keys}
    elif clash_row:
        clash = next(spellings for spellings in members.values() if len(spellings) > 1)
        raise EtlError(
            f"Row {clash_row:,} of {file} has two members whose names differ only in letter case, "
            f"as {clash[0]!r} and {clash[1]!r} do. Rename one, or state "
            "etl.Spelling(number_repeated_names=True)."
        )
    columns.require_within_limit(len(keys), file)
    firsts = [spellings[0] for spellings in members.values()]
    names = columns.usable(firsts, file, number_repeats=spelling.number_repeated_names)
    last_row = max((last for *_, last in found), default=0)
    return dict(zip(names, members.values(), strict=True)), last_row


def _depth(value: str) -> str:
    """SQL for how deep a value is nested. It gives 0 if there are too few brackets to matter."""
    brackets = rf"""regexp_replace({value}, '"(?:[^"\\]|\\.)*"|[^\[\]{{}}"]+', '', 'g')"""
    steps = f"list_transform(split({brackets}, ''), lambda b: [if(b IN ('[', '{{'), 1, -1), 0])"
    deepest = f"list_reduce({steps}, lambda a, b: [a[1] + b[1], greatest(a[2], a[1] + b[1])])[2]"
    opened = f"2 * strlen({value}) - strlen(replace({value}, '[', ''))"
    opened += f" - strlen(replace({value}, '{{', ''))"
    return f"CASE WHEN {opened} > {MAX_NESTING} THEN {deepest} ELSE 0 END"


def _member(name: str, *, is_usual: bool) -> str:
    if is_usual:
        return f"v.{duck.name(name)}"
    pointer = "/" + name.replace("~", "~0").replace("/", "~1")
    return f"json_extract_string(good, {duck.literal(pointer)})"
