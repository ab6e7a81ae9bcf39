"""Finds what users have added to a MySQL or MariaDB table, and keeps it when columns change."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pymysql

from etl.core import duck
from etl.core.errors import EtlError
from etl.warehouse.schema import Schema, widest
from etl.warehouse.session import INDEX_PREFIX, Session
from etl.warehouse.system_catalog import Addition, ColumnChange, Reference, SystemCatalog, named_in
from etl.warehouse.table_mark import TableMark

# Not AUTO_INCREMENT, whose table lock would make loads run in turn.
ROW_NUMBER = "_etl_row BIGINT UNSIGNED NOT NULL DEFAULT (uuid_short()) INVISIBLE"

# In a column's line of SHOW CREATE TABLE: its name and type, and then its other settings.
_COLUMN = re.compile(
    r'  "((?:[^"]|"")+)" \w+(?:\([^)]*\))?(?: unsigned)?'
    r"(?: CHARACTER SET \w+)?(?: COLLATE \w+)?(.*?),?"
)


def marked_row_number(mark: TableMark) -> str:
    """The definition of the column `_etl_row`, whose comment is the table's mark."""
    return f"{ROW_NUMBER} COMMENT {duck.literal(str(mark))}"


def table_info(
    session: Session, table: str, what: str, source: str, rest: str = ""
) -> Sequence[Any]:
    """Select `what` from a view of the information schema, for one table."""
    return session.run(
        f"SELECT {what} FROM information_schema.{source} WHERE table_schema = database() "
        f"AND table_name = {session.dialect.literal(table)} {rest}"
    )


def indexes(session: Session, table: str, condition: str = "TRUE") -> dict[str, list[str]]:
    """The columns of each of the table's indexes, by the index's name."""
    found: dict[str, list[str]] = {}
    rest = f"AND {condition} ORDER BY index_name, seq_in_index"
    for name, column in table_info(session, table, "index_name, column_name", "statistics", rest):
        found.setdefault(name, []).append(column)
    return found


def adding_columns(session: Session, added: Schema, order: Sequence[str]) -> list[str]:
    """The clauses of ALTER TABLE that add columns, each after the one before it in `order`."""
    places = dict(zip(order, ["FIRST", *(f"AFTER {duck.name(c)}" for c in order)], strict=False))
    definitions = zip(added, session.definitions(added), strict=True)
    return [f"ADD COLUMN {text} {places.get(column, '')}" for column, text in definitions]


class MySQLCatalog(SystemCatalog):
    def additions(self, table: str) -> list[Addition]:
        session, columns = self._session, list(self._session.columns(table))
        found = [
            Addition(
                f"the foreign key {each.name} of {each.table}",
                each.columns.values(),
                survives_retype=False,
            )
            for each in self.references(table)
        ]
        keys = "AND referenced_table_name IS NOT NULL"
        for name, column in table_info(
            session, table, "constraint_name, column_name", "key_column_usage", keys
        ):
            found.append(Addition(f"the foreign key {name}", [column], survives_retype=False))
        for name, used in indexes(session, table).items():
            if not (name.startswith(INDEX_PREFIX) or (name == "PRIMARY" and "_etl_row" in used)):
                found.append(Addition(f"the index {name}", used))
        return (
            found
            + self._settings(table, columns)
            + self._triggers(table, columns)
            + self._views(table, columns)
        )

    def _settings(self, table: str, columns: list[str]) -> list[Addition]:
        found = []
        for line in self._definition(table):
            if check := re.match(r'  CONSTRAINT "(.+?)" CHECK (.*)', line):
                found.append(Addition(f"the check {check[1]}", named_in(check[2], columns)))
        # The columns of a partition are in the primary key, which makes them NOT NULL.
        in_key = indexes(self._session, table).get("PRIMARY", [])
        for column, rest in self._column_settings(table).items():
            if rest not in ("", " DEFAULT NULL") and not (column in in_key and rest == " NOT NULL"):
                needed = named_in(rest, columns) if "GENERATED" in rest else []
                found.append(Addition(f"the definition of the column {column}", needed))
        [(comment, options)] = table_info(
            self._session, table, "table_comment, create_options", "tables"
        )
        if TableMark.removed_from(comment):
            found.append(Addition("the table's comment"))
        if options.lower() not in ("", "row_format=dynamic"):
            found.append(Addition(f"the table's options {options}"))
        return found

    def _triggers(self, table: str, columns: list[str]) -> list[Addition]:
        triggers = self._run(
            "SELECT trigger_name, action_statement FROM information_schema.triggers "
            f"WHERE trigger_schema = database() AND event_object_table = {self._literal(table)}"
        )
        found = [
            Addition(f"the trigger {name}", named_in(sql or "", columns)) for name, sql in triggers
        ]
        [(database,)] = self._run("SELECT database()")
        right = rf"GRANT .*(ALL PRIVILEGES|TRIGGER).* ON (\*|.{re.escape(database)}.)\.\* "
        if not any(
            re.match(right, grant.replace("\\", "")) for (grant,) in self._run("SHOW GRANTS")
        ):
            found.append(Addition("any trigger that is hidden from a user with no TRIGGER right"))
        return found

    def _views(self, table: str, columns: list[str]) -> list[Addition]:
        """The views that read the table. The server stores their SQL with fully qualified names."""
        [(database,)] = self._run("SELECT database()")
        views = self._run(
            "SELECT table_name, view_definition FROM information_schema.views WHERE table_schema "
            "NOT IN ('sys', 'mysql')"
        )
        # Not a dict: views in two databases may have one name.
        texts = [(name, sql.replace('"', "`")) for name, sql in views]
        return [
            Addition(
                f"the view {name}", [c for c in columns if f".`{c}`" in sql], survives_swap=True
            )
            for name, sql in texts
            if f"`{database}`.`{table}`" in sql
        ]

    def _definition(self, table: str) -> list[str]:
        [(_, text)] = self._run(f"SHOW CREATE TABLE {self._name(table)}")
        return list(text.split("\n"))

    def _column_settings(self, table: str) -> dict[str, str]:
        """What follows each column's type, such as its default and its comment."""
        matches = filter(None, map(_COLUMN.fullmatch, self._definition(table)))
        found = {match[1].replace('""', '"'): _unescaped(match[2]) for match in matches}
        found.pop("_etl_row", None)
        return found

    def references(self, table: str) -> list[Reference]:
        columns: dict[tuple[str, str], dict[str, str]] = {}
        for name, schema, holder, column, target in self._run(
            "SELECT constraint_name, table_schema, table_name, column_name, referenced_column_name "
            "FROM information_schema.key_column_usage WHERE referenced_table_schema = database() "
            f"AND referenced_table_name = {self._literal(table)}"
        ):
            referencing = f"{self._name(schema)}.{self._name(holder)}"
            columns.setdefault((name, referencing), {})[column] = target
        return [Reference(name, holder, pairs) for (name, holder), pairs in columns.items()]

    def unique_keys(self, table: str) -> list[list[str]]:
        return list(indexes(self._session, table, "non_unique = 0").values())

    def generated_columns(self, table: str) -> list[str]:
        is_generated = "AND generation_expression <> ''"
        return [
            c for (c,) in table_info(self._session, table, "column_name", "columns", is_generated)
        ]

    def prefers_copy(self, mark: TableMark, change: ColumnChange, partitions: int) -> bool:
        """Not if columns are only added: an older snapshot can read that table, but not a copy."""
        kept = [column for column in change.incoming if column in change.before]
        return bool(change.retyped) or kept != list(change.before)

    def upgrade(self, mark: TableMark) -> None:
        unmarked = "AND column_name = '_etl_row' AND column_comment = ''"
        # A table that is in use is left for a later load.
        if table_info(self._session, mark.table, "1", "columns", unmarked):
            self._session.try_alter(
                mark.table, f"ALTER TABLE {self._name(mark.table)} MODIFY {marked_row_number(mark)}"
            )

    @contextlib.contextmanager
    def altering(self, mark: TableMark, change: ColumnChange, key: Sequence[str]) -> Iterator[None]:
        """Widen the table to hold both the old rows and the new, and narrow it afterwards.

        The table is locked throughout, since each ALTER commits.
        """
        session, table, name = self._session, mark.table, self._name(mark.table)
        settings = self._column_settings(table)

        def alter(*clauses: str) -> None:
            if clauses:
                self._run(f"ALTER TABLE {name} {', '.join(clauses)}")

        def retyping(old: Schema, new: Schema) -> list[str]:
            changed = {c: new[c] for c in change.retyped if old[c] != new[c]}
            definitions = zip(changed, session.definitions(changed), strict=True)
            return [f"MODIFY {text}{settings[column]}" for column, text in definitions]

        def dropping(columns: Sequence[str]) -> list[str]:
            return [f"DROP COLUMN {self._name(column)}" for column in columns]

        both = {
            c: widest(change.before[c], kind) or "VARCHAR" for c, kind in change.retyped.items()
        }
        outdated = [
            f"DROP INDEX {index}"
            for index, used in indexes(session, table).items()
            if index.startswith(INDEX_PREFIX) and set(used) & {*change.dropped, *change.retyped}
        ]
        session.alter(table, f"LOCK TABLES {name} WRITE, {name} AS t WRITE")
        adding = adding_columns(session, change.added, list(change.incoming))
        alter(*outdated, *retyping(change.before, both), *adding)
        try:
            yield
        except (pymysql.Error, EtlError):
            with contextlib.suppress(pymysql.Error):
                self._run("ROLLBACK")
                alter(*retyping(both, change.before), *dropping(list(change.added)))
            raise
        # This statement also commits the rows, so a kill cannot separate them from the mark.
        marking = f"MODIFY {marked_row_number(mark)}"
        alter(*retyping(both, change.retyped), *dropping(change.dropped), marking)
        self._run("UNLOCK TABLES")


def _unescaped(sql: str) -> str:
    """Undo SHOW's backslash escapes, which etl's sessions do not interpret."""
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "r": "\r"}.get(match[1], match[1]), sql)
