"""The views and functions that users have made in a warehouse. A query may read tables in them."""

import contextlib
import re
from collections import defaultdict

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.warehouse.base import Warehouse
from etl.warehouse.database import Database
from etl.warehouse.models.query import NamedTable

# Hive has no entry here. Its functions are programs, and its views are not looked into.
_VIEW = {
    "duckdb": """
        SELECT sql FROM duckdb_views() WHERE lower(view_name) = $name
            AND lower(schema_name) = coalesce($schema, current_schema())""",
    "postgres": """
        SELECT pg_get_viewdef(oid) FROM pg_class
        WHERE oid = to_regclass($spelled) AND relkind = 'v'""",
    "mysql": """
        SELECT view_definition FROM information_schema.views
        WHERE table_name = $name AND table_schema = coalesce($schema, database())""",
}
# MySQL shows a function's body only to its owner.
_HIDDEN = "(hidden)"
_FUNCTIONS = {
    "duckdb": "SELECT function_name, macro_definition FROM duckdb_functions() WHERE NOT internal",
    "postgres": """
        SELECT proname::text, pg_get_functiondef(p.oid) FROM pg_proc p
        WHERE prokind = 'f'
            AND pronamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')
            AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = p.oid AND deptype = 'e')""",
    "mysql": f"""
        SELECT routine_name, coalesce(routine_definition, concat('{_HIDDEN} ', last_altered))
        FROM information_schema.routines
        WHERE routine_type = 'FUNCTION' AND routine_schema NOT IN ('sys', 'mysql')""",
}
_CALL = re.compile(r"(\w+)[\"`]?\s*\(")
_READS = re.compile(r"\b(from|execute)\b", re.IGNORECASE)


def view(warehouse: Warehouse, table: NamedTable) -> str:
    """Its query. Empty if it is no view, or if the warehouse does not show that to this user."""
    schema = table.qualifier.rpartition(".")[2] or None
    values = {"name": table.name, "schema": schema, "spelled": table.spelled}

    def ask() -> str:
        rows = _rows(warehouse, _VIEW.get(warehouse.dialect.family), values)
        sql = (rows[0][0] or "") if rows else ""
        # MySQL spells a quote within text as \'.
        return re.sub(r"\\.", "", sql) if warehouse.dialect.family == "mysql" else sql

    return run.current().once((warehouse, "view", table.spelled), ask)


def functions_called(warehouse: Warehouse, sql: str) -> dict[str, str]:
    """The text of each of the users' functions that the SQL calls, directly or through another."""
    defined, called, texts = _functions(warehouse), {}, [sql]
    for text in texts:
        for name in map(str.lower, _CALL.findall(text)):
            if name in defined and name not in called:
                called[name] = defined[name]
                texts.append(defined[name])
    return called


def may_read_tables(function: str) -> bool:
    return _HIDDEN in function or bool(_READS.search(function))


def _functions(warehouse: Warehouse) -> dict[str, str]:
    def ask() -> dict[str, str]:
        overloads = defaultdict(list)
        # A DuckDB file may not exist yet.
        with contextlib.suppress(EtlError):
            for name, text in _rows(warehouse, _FUNCTIONS.get(warehouse.dialect.family), {}):
                overloads[name.lower()].append(text or "")
        return {name: "\n".join(sorted(texts)) for name, texts in overloads.items()}

    return run.current().once((warehouse, "functions"), ask)


def _rows(
    warehouse: Warehouse, sql: str | None, values: dict[str, str | None]
) -> list[tuple[str, ...]]:
    # An environment has no views or functions of its own.
    own = warehouse.production
    if sql is None or not isinstance(own, Database):
        return []
    with observation.untracked():
        return own.fetch_rows(sql, values)
