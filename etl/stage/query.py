"""What staging needs to know of a user's query."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from etl.core import duck
from etl.core.errors import EtlError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@dataclass(frozen=True)
class Query:
    sql: str
    # The values of the parameters that it uses.
    values: dict[str, object]
    # It has no join, grouping or window, so its rows come in one order however many threads run.
    is_row_wise: bool = True
    # The same query with each row's `_file` and `_row` added, if its shape allows that.
    placed: str | None = None


def parse(db: "DuckDBPyConnection", sql: str, parameters: Mapping[str, object]) -> Query:
    import duckdb

    statements = db.extract_statements(sql)
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise EtlError("The query must be one SELECT.")
    used = statements[0].named_parameters
    if unknown := sorted(used - parameters.keys()):
        known = ", ".join(f"${name}" for name in parameters) or "none"
        raise EtlError(f"The query uses ${unknown[0]}, and the parameters are: {known}.")
    # The last token is where a closing semicolon is, whatever comments follow it.
    encoded = sql.encode()
    ends = [at for at, _ in duckdb.tokenize(sql) if encoded[at : at + 1] == b";"]
    sql = encoded[: ends[0]].decode() if ends else sql

    tree = _tree(db, sql)
    node = tree["statements"][0]["node"]
    text = json.dumps(tree)
    is_row_wise = _is_plain(node) and text.count('_NODE"') == 1 and '"WINDOW' not in text
    is_row_wise = (
        is_row_wise and node["from_table"]["type"] == "BASE_TABLE" and not node["modifiers"]
    )
    placed = None
    if _is_plain(node):
        node["select_list"] += _tree(db, "SELECT _file, _row")["statements"][0]["node"][
            "select_list"
        ]
        [(placed,)] = db.execute(
            f"SELECT json_deserialize_sql({duck.literal(json.dumps(tree))})"
        ).fetchall()
    return Query(sql, {name: parameters[name] for name in used}, is_row_wise, placed)


def _tree(db: "DuckDBPyConnection", sql: str) -> Any:
    [(text,)] = db.execute(f"SELECT json_serialize_sql({duck.literal(sql)})").fetchall()
    return json.loads(text)


def _is_plain(node: Any) -> bool:
    """Whether one more column in the SELECT would leave its rows as they are."""
    return (
        node["type"] == "SELECT_NODE"
        and node["aggregate_handling"] == "STANDARD_HANDLING"
        and not node["group_expressions"]
        and all(modifier["type"] != "DISTINCT_MODIFIER" for modifier in node["modifiers"])
    )
