"""One connection to a DuckDB file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.parquet_types import WIDEST_INTEGER
from etl.sources.rows import Rows
from etl.warehouse.base import Chunks
from etl.warehouse.dialect import Dialect
from etl.warehouse.duckdb.catalog import IS_MARK, OWN, mark_constraint
from etl.warehouse.schema import Schema
from etl.warehouse.session import Session
from etl.warehouse.table_mark import TableMark

# A model's column keeps the type that its query gives, except these. They would lose digits in
# Parquet, or depend on the reader's time zone.
_STORED_AS = {
    "HUGEINT": WIDEST_INTEGER,
    "UHUGEINT": WIDEST_INTEGER,
    "TIMESTAMP WITH TIME ZONE": "TIMESTAMP",
    '"NULL"': "INTEGER",
}
# Statements that cannot create, drop or rename a table.
_NOT_DDL = ("SELECT", "DESCRIBE", "EXPLAIN", "INSERT", "DELETE", "UPDATE", "COPY", "COMMIT")


class DuckDBSession(Session):
    """The session has the file to itself, and writes everything in one transaction."""

    dialect = Dialect()
    for_update = ""
    receipts_definition = (
        "(id VARCHAR, table_name VARCHAR, table_id VARCHAR, partition_key VARCHAR, receipt VARCHAR)"
    )

    def __init__(self, connection: duck.Connection) -> None:
        super().__init__()
        self._connection = connection
        # Cached, since listing them takes as long as the rest of a small load.
        self._marks: dict[str, str] | None = None

    def run(self, sql: str) -> Sequence[Any]:
        if not sql.startswith(_NOT_DDL):
            self._marks = None
        return self._connection.execute(sql).fetchall()

    def change(self, sql: str) -> int:
        # DuckDB splits a statement with a PIVOT into several, and then returns no count.
        return sum(count for (count,) in self.run(sql))

    def forbid_writes(self) -> None:
        # A read-only connection could still write other files, and attach other databases.
        self.run("SET enable_external_access = false; SET lock_configuration = true")

    def select(self, statement: str) -> Chunks:
        from etl.warehouse import arrow_results

        yield from arrow_results.streamed(self._connection, statement)

    def commit(self) -> None:
        """Do nothing: the session commits once, at its end."""

    def lock(self, table: str, part: str) -> None:
        """Do nothing: the whole file is locked."""

    def lock_loads(self, table: str, *, shared: bool) -> None:
        """Do nothing: the whole file is locked."""

    def marks(self, *tables: str) -> dict[str, str]:
        if self._marks is None:
            self._marks = self._all_marks()
        return {name: text for name, text in self._marks.items() if name in tables or not tables}

    def _all_marks(self) -> dict[str, str]:
        found = self.run(
            f"SELECT lower(table_name), coalesce(comment, '') FROM duckdb_tables() WHERE {OWN} "
            f"UNION ALL SELECT lower(view_name), '' FROM duckdb_views() WHERE {OWN}"
        )
        constraints = self.run(
            "SELECT lower(table_name), expression FROM duckdb_constraints() "
            f"WHERE {OWN} AND {IS_MARK}"
        )
        return dict([*found, *constraints])

    def columns(self, table: str) -> Schema:
        return {row[0]: row[1] for row in self.run(f"DESCRIBE {duck.name(table)}")}

    def create(self, table: str, schema: Schema, mark: TableMark) -> None:
        parts = [*self.definitions(schema), mark_constraint(mark)]
        self.run(f"CREATE TABLE {duck.name(table)} ({', '.join(parts)})")

    def result_columns(self, select: str) -> list[tuple[str, str]]:
        # Only the error of a statement quotes the line that it is about.
        self.run(f"EXPLAIN {select}")
        result = self._connection.sql(select)
        kinds = (_STORED_AS.get(kind, kind) for kind in map(str, result.types))
        return list(zip(result.columns, kinds, strict=True))

    def index(self, table: str, mark: TableMark, key: Schema) -> None:
        """Do nothing: scanning the key's columns is quicker than maintaining an index."""

    def send(self, table: str, rows: Rows, columns: Sequence[str]) -> int:
        return self.copy_within(table, rows.sql, columns)

    def create_temporary(self, name: str, schema: Schema, key: Schema) -> None:
        self.run(
            f"CREATE OR REPLACE TEMPORARY TABLE {name} ({', '.join(self.definitions(schema))})"
        )

    def copy_out(self, select: str, schema: Schema, path: Path) -> None:
        self.run(f"COPY ({select}) TO {duck.literal(str(path))}")
