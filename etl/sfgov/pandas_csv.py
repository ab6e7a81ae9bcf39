"""Undoes what `DataFrame.to_csv()` does to an extract: Python's notation, and the index."""

from collections.abc import Sequence

from etl import duck
from etl.sources import tables

# How a portal's nested values start. Other text in braces is left as it is.
_NESTED = (
    r"^\{'(url|description|latitude|longitude|human_address|needs_recoding|type|coordinates"
    r"|phone_number|phone_type)': "
)
_TOKENS = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\w+|[^'"\w]+|."""
_CHARACTERS = r"""\\x..|\\U.{8}|\\.|"|[^\\"]+"""
# The reader's name for a column with no header, and pandas' own when it reads such a file again.
_INDEX_NAMES = ("column_1", "Unnamed: 0")


def nested_columns(db: duck.Connection, table: tables.FileRows) -> list[str]:
    """Return the columns that hold nested values in Python's notation."""
    texts = [name for name, kind in table.columns.items() if kind == "VARCHAR"]
    if table.is_json or not texts:
        return []
    tests = ", ".join(f"bool_or({_is_nested(duck.name(name))})" for name in texts)
    [found] = db.execute(f"SELECT {tests} FROM ({table.source})").fetchall()
    return [name for name, is_nested in zip(texts, found, strict=True) if is_nested]


def as_json(value: str) -> str:
    """Return SQL that turns a nested value into JSON. Other or damaged values stay as they are."""
    character = r"""
        CASE
            WHEN c = '"' THEN '\"'
            WHEN c = '\''' THEN ''''
            WHEN c ^@ '\x' THEN '\u00' || c[3:]
            WHEN c ^@ '\U' THEN try(chr(('0x' || c[3:])::INTEGER))
            ELSE c
        END"""
    string = _mapped("t[2:-2]", _CHARACTERS, "c", character)
    token = f"""
        CASE
            WHEN t[1] IN ('''', '"') THEN '"' || {string} || '"'
            WHEN t IN ('True', 'False') THEN lower(t)
            WHEN t IN ('None', 'nan') THEN 'null'
            ELSE t
        END"""
    converted = f"try(json({_mapped(value, _TOKENS, 't', token)})::VARCHAR)"
    return f"CASE WHEN {_is_nested(value)} THEN coalesce({converted}, {value}) ELSE {value} END"


def index_columns(db: duck.Connection, table: tables.FileRows) -> Sequence[str]:
    """Return the leading columns that have no name, and only number the rows from 0."""
    found = []
    for name in list(table.columns)[: len(_INDEX_NAMES)]:
        if name in _INDEX_NAMES and not table.is_json:
            counted = "(row_number() OVER (ORDER BY _row) - 1)::VARCHAR"
            differing = f"""
                SELECT 1 FROM ({table.source})
                QUALIFY {duck.name(name)}::VARCHAR <> {counted} LIMIT 1"""
            if not db.execute(differing).fetchall():
                found.append(name)
    return found


def _is_nested(value: str) -> str:
    return f"regexp_matches({value}, {duck.literal(_NESTED)})"


def _mapped(text: str, pattern: str, piece: str, expression: str) -> str:
    """Return SQL that replaces each match of the pattern, named `piece`, with `expression`."""
    pieces = f"regexp_extract_all({text}, {duck.literal(pattern)})"
    return f"array_to_string(list_transform({pieces}, lambda {piece}: {expression}), '')"
