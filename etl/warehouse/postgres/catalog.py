"""Finds what users have added to a PostgreSQL table, and keeps it when columns change."""

import contextlib
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from etl.core import duck
from etl.warehouse.system_catalog import Addition, ColumnChange, Reference, SystemCatalog
from etl.warehouse.table_mark import TableMark

# The condition that a row of pg_class is in the schema of etl's tables.
OWN = "relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
# The name of a check that always passes. Its comment is the table's mark.
MARK = "_etl_mark"

_ADDITIONS = resources.files(__package__).joinpath("additions.sql").read_text()
# The names of the columns of a table whose numbers are in an array, in the array's order.
_NAMES = (
    "ARRAY(SELECT attname::text FROM unnest({numbers}) WITH ORDINALITY AS given (attnum, place) "
    "LEFT JOIN pg_attribute a ON a.attnum = given.attnum AND attrelid = {table} ORDER BY place)"
)
# Selects the statements that restore a column's NOT NULL, default, comment and grants.
_COLUMN_SETTINGS = """
    WITH a AS (
        SELECT *, attrelid::regclass AS t FROM pg_attribute
        WHERE attrelid = {table} AND attname = {column}
    )
    SELECT format('ALTER TABLE %s ALTER %I SET NOT NULL', t, attname) FROM a WHERE attnotnull
    UNION ALL
    SELECT format('ALTER TABLE %s ALTER %I SET DEFAULT %s', t, attname, pg_get_expr(adbin, adrelid))
    FROM a JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT format('COMMENT ON COLUMN %s.%I IS %L', t, attname, col_description(attrelid, attnum))
    FROM a
    UNION ALL
    SELECT format('GRANT %s (%I) ON %s TO %s %s', privilege_type, attname, t,
        coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
        CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
    FROM a, aclexplode(attacl)
"""


def marking(table: str, mark: TableMark) -> str:
    """The statements that put the mark on a table, without reading its rows."""
    name = duck.name(table)
    return (
        f"ALTER TABLE {name} ADD CONSTRAINT {MARK} CHECK (true) NOT VALID; "
        f"COMMENT ON CONSTRAINT {MARK} ON {name} IS {duck.literal(str(mark))}"
    )


class PostgresCatalog(SystemCatalog):
    def _oid(self, table: str) -> str:
        return f"{self._literal(self._name(table))}::regclass"

    def _attached(self, table: str) -> Sequence[Any]:
        return self._run(_ADDITIONS.replace("$table::regclass", self._oid(table)))

    def additions(self, table: str) -> list[Addition]:
        return [
            Addition(f"the {name}", columns, survives_retype=restoring is not None)
            for name, columns, restoring in self._attached(table)
        ]

    def references(self, table: str) -> list[Reference]:
        """The foreign keys that refer to the table or to one of its partitions."""
        own = _NAMES.format(numbers="conkey", table="conrelid")
        targets = _NAMES.format(numbers="confkey", table="confrelid")
        found = self._run(
            f"SELECT conname, conrelid::regclass::text, {own}, {targets}, "
            "confdeltype IN ('a', 'r') AND confupdtype IN ('a', 'r') FROM pg_constraint "
            "WHERE contype = 'f' AND conparentid = 0 "
            f"AND coalesce(pg_partition_root(confrelid), confrelid) = {self._oid(table)}"
        )
        return [
            Reference(name, holder, dict(zip(columns, pointed_at, strict=True)), is_enforced)
            for name, holder, columns, pointed_at, is_enforced in found
        ]

    def unique_keys(self, table: str) -> list[list[str]]:
        names = _NAMES.format(numbers="(indkey::int2[])[0:indnkeyatts - 1]", table="indrelid")
        found = self._run(
            f"SELECT {names} FROM pg_index WHERE indrelid = {self._oid(table)} AND indisunique "
            "AND indpred IS NULL AND indexprs IS NULL ORDER BY indisprimary DESC, indexrelid"
        )
        return [key for (key,) in found]

    def generated_columns(self, table: str) -> list[str]:
        sql = f"SELECT attname FROM pg_attribute WHERE attrelid = {self._oid(table)}"
        return [column for (column,) in self._run(f"{sql} AND attgenerated <> ''")]

    def prefers_copy(self, mark: TableMark, change: ColumnChange, partitions: int) -> bool:
        if not super().prefers_copy(mark, change, partitions):
            return False
        dropped = len(self._partitions(mark.table))
        return partitions + dropped <= self._session.most_new_partitions

    def _partitions(self, table: str) -> list[str]:
        """The tables that hold the rows: the table's partitions, or the table itself."""
        found = self._run(
            "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' "
            f"AND coalesce(pg_partition_root(oid), oid) = {self._oid(table)}"
        )
        return [name for (name,) in found]

    def upgrade(self, mark: TableMark) -> None:
        oid = self._oid(mark.table)
        if self._run(f"SELECT 1 FROM pg_constraint WHERE conrelid = {oid} AND conname = '{MARK}'"):
            return
        # A table that is in use is left for a later load.
        if self._session.try_alter(mark.table, marking(mark.table, mark)):
            # A table that is published for replication needs a replica identity for DELETE.
            lacking = self._run(
                "SELECT oid::regclass::text FROM pg_class WHERE relreplident = 'd' "
                f"AND coalesce(pg_partition_root(oid), oid) = {oid}"
            )
            for (name,) in lacking:
                self._run(f"ALTER TABLE {name} REPLICA IDENTITY FULL")

    @contextlib.contextmanager
    def altering(self, mark: TableMark, change: ColumnChange, key: Sequence[str]) -> Iterator[None]:
        """Retypes a column by replacing it. After ALTER TYPE, older snapshots would see no rows."""
        table, alter = mark.table, f"ALTER TABLE {self._name(mark.table)}"
        attached = self._attached(table) if change.retyped else []
        restoring = [
            statement
            for _, columns, statement in attached
            if not change.retyped.keys().isdisjoint(columns)
        ]
        for column in change.retyped:
            settings = _COLUMN_SETTINGS.format(table=self._oid(table), column=self._literal(column))
            restoring += [statement for (statement,) in self._run(settings)]
        for column in change.dropped:
            self._run(f"{alter} DROP {self._name(column)}")
        for column, kind in change.incoming.items():
            name, [definition] = self._name(column), self._session.definitions({column: kind})
            if column in change.retyped:
                self._run(f"{alter} RENAME {name} TO _etl_old; {alter} ADD {definition}")
                if column in key:
                    self._run(f"UPDATE {self._name(table)} SET {name} = _etl_old")
                self._run(f"{alter} DROP _etl_old")
            elif column in change.added:
                self._run(f"{alter} ADD {definition}")
        yield
        # A table cannot be altered while deferred checks of its rows are pending.
        self._run("SET CONSTRAINTS ALL IMMEDIATE")
        for statement in restoring:
            self._run(statement)
