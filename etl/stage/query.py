"""A user's query over typed tables, as SQL that any connection can run."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import FileRows

PLACE = {"_file": "VARCHAR", "_row": "BIGINT"}


class Query:
    """A user's query. Its `sql` gives its `columns`, and each row's place in `_file` and `_row`.

    The place is NULL until `trace()` has found it. The views have those two columns only if they
    are asked for, since they would change the result of `SELECT DISTINCT *`.
    """

    def __init__(
        self,
        db: duck.Connection,
        views: Mapping[str, Sequence[FileRows]],
        text: str | None,
        parameters: Mapping[str, object],
        *,
        has_faults: bool,
        positions: bool,
    ) -> None:
        self._db, self._views, self._has_faults = db, views, has_faults
        self._text = (
            _bound(db, text, parameters) if text else f"FROM {duck.name(next(iter(views)))}"
        )
        self._tree = self._parsed(self._text)
        named = re.search(r'"(_file|_row)"', json.dumps(self._tree), re.IGNORECASE)
        self.sql, self.columns = self._over_views(
            self._text, placed=positions or not text or bool(named)
        )
        self._is_traced = not text
        if positions:
            self.trace()

    def trace(self) -> None:
        """Carry each row's place through the query, unless that changes the query's result."""
        if self._is_traced:
            return
        self._is_traced = True
        if (sql := self._with_places()) and self._checksum(sql) == self._checksum(self.sql):
            self.sql = sql

    def _with_places(self) -> str | None:
        """The query, with the place of the first table's row added. None if it aggregates."""
        import duckdb

        tree = json.loads(json.dumps(self._tree))
        node = tree["statements"][0]["node"]
        if node["type"] != "SELECT_NODE" or node["aggregate_handling"] != "STANDARD_HANDLING":
            return None
        first = node["from_table"]
        while first["type"] == "JOIN":
            first = first["left"]
        table = first["alias"] or first.get("table_name")
        within = f"{duck.name(table)}." if table else ""
        places = self._parsed(f"SELECT {within}_file AS _of_file, {within}_row AS _of_row")
        node["select_list"] += places["statements"][0]["node"]["select_list"]
        text = self._value(f"json_deserialize_sql({duck.literal(json.dumps(tree))})")
        picks = ", ".join(map(duck.name, self.columns))
        text = f"SELECT {picks}, _of_file AS _file, _of_row AS _row FROM (\n{text}\n)"
        try:
            return self._over_views(text, placed=True)[0]
        except duckdb.BinderException:
            return None

    def _over_views(self, text: str, *, placed: bool) -> tuple[str, list[str]]:
        views = {
            name: " UNION ALL BY NAME ".join(self._rows(table, placed) for table in tables)
            for name, tables in self._views.items()
        }
        for name, rows in views.items():
            self._db.execute(f"CREATE OR REPLACE VIEW {duck.name(name)} AS {rows}")
        # Bound on its own, so that an error quotes the query as it was written.
        names = [name for name, *_ in self._db.execute(f"DESCRIBE {text}").fetchall()]
        lowered = [name.lower() for name in names]
        if len(set(lowered)) < len(names):
            twice = next(name for name in names if lowered.count(name.lower()) > 1)
            raise EtlError(f"The query has two columns named {twice}. Rename or leave out one.")
        lacking = "".join(f", NULL::{kind} AS {n}" for n, kind in PLACE.items() if n not in lowered)
        sql = duck.over(f"SELECT *{lacking} FROM (\n{text}\n)", views)
        return sql, [name for name in names if name.lower() not in PLACE]

    def _rows(self, table: FileRows, placed: bool) -> str:
        if not table.columns:
            raise EtlError(f"{table.name} has no rows with names, and so no columns. Declare them.")
        names = ", ".join(map(duck.name, [*table.columns, *(PLACE if placed else ())]))
        return f"SELECT {names} FROM ({table.good if self._has_faults else table.traced})"

    def _checksum(self, sql: str) -> Any:
        row = ", ".join(map(duck.name, self.columns))
        return self._db.execute(f"SELECT count(*), sum(hash({row})) FROM ({sql})").fetchall()

    def _parsed(self, sql: str) -> Any:
        tree = json.loads(self._value(f"json_serialize_sql({duck.literal(sql)})"))
        if tree["error"]:
            raise EtlError(f"The query must be one SELECT: {tree['error_message']}")
        return tree

    def _value(self, expression: str) -> Any:
        return self._db.execute(f"SELECT {expression}").fetchall()[0][0]


def _bound(db: duck.Connection, sql: str, parameters: Mapping[str, object]) -> str:
    if [statement.type.name for statement in db.extract_statements(sql)] != ["SELECT"]:
        raise EtlError("The query must be one SELECT. A PIVOT must list its values, with IN.")
    return duck.bound(sql, parameters)
