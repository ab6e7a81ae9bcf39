"""Finds what users have added to a DuckDB table, and keeps it when columns change."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from etl.core import duck
from etl.warehouse.schema import Schema
from etl.warehouse.system_catalog import Addition, ColumnChange, Reference, SystemCatalog, named_in
from etl.warehouse.table_mark import TableMark

OWN = "database_name = current_database() AND schema_name = 'main'"
IS_MARK = "constraint_type = 'CHECK' AND starts_with(expression, '(''etl:')"
_OLD_ROWS = "_etl_old_rows"


def mark_constraint(mark: TableMark) -> str:
    """A check that always passes and holds the mark. The table's comment is left to users."""
    return f"CHECK ({duck.literal(str(mark))} <> '')"


class DuckDBCatalog(SystemCatalog):
    def _details(
        self, table: str, what: str, source: str, condition: str = "TRUE"
    ) -> Sequence[Any]:
        """Select `what` from a function such as `duckdb_indexes()`, for one table."""
        return self._run(
            f"SELECT {what} FROM duckdb_{source}() "
            f"WHERE {OWN} AND lower(table_name) = {self._literal(table)} AND {condition}"
        )

    def additions(self, table: str) -> list[Addition]:
        columns = list(self._session.columns(table))
        found = [
            Addition(f"the foreign key {each.name} of {each.table}", columns, survives_retype=False)
            for each in self.references(table)
        ]
        for name, expressions in self._details(table, "index_name, expressions", "indexes"):
            found.append(Addition(f"the index {name}", named_in(expressions, columns)))
        for name, sql in self._details(table, "trigger_name, sql", "triggers"):
            found.append(Addition(f"the trigger {name}", named_in(sql, columns)))
        what = "constraint_name, constraint_column_names, constraint_type"
        for name, used, kind in self._details(table, what, "constraints", f"NOT ({IS_MARK})"):
            needed = [] if kind == "NOT NULL" else used
            found.append(Addition(f"the constraint {name}", needed, kind != "FOREIGN KEY"))
        described = "(comment IS NOT NULL OR column_default IS NOT NULL)"
        for (column,) in self._details(table, "column_name", "columns", described):
            found.append(Addition(f"the comment or default of the column {column}"))
        [(comment,)] = self._details(table, "comment", "tables")
        if TableMark.removed_from(comment or ""):
            found.append(Addition("the table's comment"))
        return found + self._views(table, columns)

    def _views(self, table: str, columns: list[str]) -> list[Addition]:
        """The views that read the table, directly or through other views."""
        sql = "SELECT view_name, sql FROM duckdb_views() WHERE NOT internal"
        others, read, found = dict(self._run(sql)), [table], []
        while read := [view for view, text in others.items() if named_in(text, read)]:
            for view in read:
                used = named_in(others.pop(view), columns)
                found.append(Addition(f"the view {view}", used, survives_swap=True))
        return found

    def references(self, table: str) -> list[Reference]:
        found = self._run(
            "SELECT constraint_name, table_name, constraint_column_names, referenced_column_names "
            f"FROM duckdb_constraints() WHERE {OWN} "
            f"AND lower(referenced_table) = {self._literal(table)}"
        )
        return [
            Reference(name, self._name(holder), dict(zip(own, targets, strict=True)))
            for name, holder, own, targets in found
        ]

    def unique_keys(self, table: str) -> list[list[str]]:
        is_key = "constraint_type IN ('PRIMARY KEY', 'UNIQUE')"
        keys = self._details(table, "constraint_column_names", "constraints", is_key)
        indexes = self._details(table, "expressions::VARCHAR[]", "indexes", "is_unique")
        return [[column.strip('"') for column in key] for (key,) in [*keys, *indexes]]

    def generated_columns(self, table: str) -> list[str]:
        """None, since DuckDB cannot add a generated column to an existing table."""
        return []

    def prefers_copy(self, mark: TableMark, change: ColumnChange, partitions: int) -> bool:
        """Always, since filling a new table is quicker than emptying the old one."""
        return True

    def upgrade(self, mark: TableMark) -> None:
        if not (
            self._details(mark.table, "1", "constraints", IS_MARK) or self.references(mark.table)
        ):
            columns = self._session.columns(mark.table)
            self._recreate(mark, columns, list(columns))

    @contextlib.contextmanager
    def altering(self, mark: TableMark, change: ColumnChange, key: Sequence[str]) -> Iterator[None]:
        if change.dropped or change.retyped:
            kept = [column for column in change.before if key and column in change.after]
            after = change.incoming | {column: change.before[column] for column in change.theirs}
            self._recreate(mark, after, kept)
        else:
            self._session.add_columns(mark.table, change.added, [])
        yield

    def _recreate(self, mark: TableMark, schema: Schema, kept: Sequence[str]) -> None:
        """Recreate a table with this schema, keeping its additions and the `kept` columns' values.

        DuckDB's ALTER TABLE cannot add a check, and can drop or retype few columns of a table that
        has an index.
        """
        table, name = mark.table, self._name(mark.table)
        defaults = dict(self._details(table, "column_name, column_default", "columns"))
        required = {c for (c,) in self._details(table, "column_name", "columns", "NOT is_nullable")}
        parts = []
        for column, kind in schema.items():
            default = f" DEFAULT {defaults[column]}" if defaults.get(column) else ""
            not_null = " NOT NULL" if column in required else ""
            parts.append(f"{self._name(column)} {kind}{default}{not_null}")
        others = f"constraint_type <> 'NOT NULL' AND NOT ({IS_MARK})"
        parts += [
            text for (text,) in self._details(table, "constraint_text", "constraints", others)
        ]
        restoring = self._restore_statements(table, schema)
        if kept:
            self._run(f"CREATE TABLE {_OLD_ROWS} AS SELECT {self._session.names(kept)} FROM {name}")
        self._run(f"DROP TABLE {name}")
        self._run(f"CREATE TABLE {name} ({', '.join([*parts, mark_constraint(mark)])})")
        if kept:
            values = ", ".join(f"TRY_CAST({self._name(c)} AS {schema[c]})" for c in kept)
            self._run(
                f"INSERT INTO {name} ({self._session.names(kept)}) SELECT {values} FROM {_OLD_ROWS}"
            )
            self._run(f"DROP TABLE {_OLD_ROWS}")
        for statement in restoring:
            self._run(statement)

    def _restore_statements(self, table: str, schema: Schema) -> list[str]:
        """The statements that give a new table the indexes, triggers and comments of this one."""
        name = self._name(table)
        statements = [
            sql for part in ("indexes", "triggers") for (sql,) in self._details(table, "sql", part)
        ]
        comments = {f"TABLE {name}": self._details(table, "comment", "tables")[0][0]}
        for index, comment in self._details(table, "index_name, comment", "indexes"):
            comments[f"INDEX {self._name(index)}"] = comment
        for column, comment in self._details(table, "column_name, comment", "columns"):
            if column in schema:
                comments[f"COLUMN {name}.{self._name(column)}"] = comment
        return statements + [
            f"COMMENT ON {what} IS {self._literal(text)}" for what, text in comments.items() if text
        ]
