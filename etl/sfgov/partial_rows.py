"""Combines the versions of a key when some come from an import that lacks columns.

Each column takes its value from the newest version that has that column.
"""

from collections.abc import Mapping, Sequence

from etl import duck
from etl.sfgov.columns import Schema
from etl.sfgov.state import State


def combined(versions: str, schema: Schema, states: Mapping[str, State]) -> str:
    """Return one row for each key in `versions`. `states` are the new batches', by `_file`."""
    keys, updated = _listed(schema.key), duck.name(schema.updated) if schema.updated else "NULL"
    group_columns, joins = [], ""
    for group in schema.optional_groups:
        field = schema.columns[group.columns[0]].field
        # An extract has every field that the portal ever had: one that it has dropped is empty.
        lacking = [
            file
            for file, state in states.items()
            if field not in (state.fields if state.imported else schema.served)
        ]
        having = f"FROM ({versions}) WHERE _file IS NULL OR _file NOT IN {duck.literal(lacking)}"
        names = [*group.columns, *filter(None, [group.as_of])]
        newest = _newest(having, keys, duck.name(group.as_of) if group.as_of else "NULL")
        joins += f" LEFT JOIN (SELECT {keys}, {_listed(names)} FROM ({newest})) USING ({keys})"
        group_columns += names
    common = (
        f"SELECT * EXCLUDE ({_listed(group_columns)}) FROM ({_newest(versions, keys, updated)})"
    )
    return f"SELECT * FROM ({common}){joins}"


def _newest(rows: str, keys: str, updated: str) -> str:
    # Only keys and positions are sorted. The wide rows stream past them.
    return f"""
        FROM ({rows}) SEMI JOIN (
            SELECT {keys}, _arrival, _row FROM ({rows})
            QUALIFY 1 = row_number() OVER (
                PARTITION BY {keys} ORDER BY {updated} DESC NULLS LAST, _arrival DESC, _row DESC
            )
        ) USING ({keys}, _arrival, _row)"""


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(duck.name, columns))
