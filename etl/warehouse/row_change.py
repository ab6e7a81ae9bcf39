"""Writes a load's rows into a table that exists, and harms nothing that users hung on its rows.

Mostly the old rows are deleted and the new ones inserted. That would lose the values of users' own
columns, and set off their foreign keys. Where there are such, rows are updated in place by a key.
"""

from collections.abc import Mapping, Sequence

from etl.core import duck
from etl.core.errors import EtlError
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.portable import require_key
from etl.warehouse.prepared_load import PreparedLoad
from etl.warehouse.schema import Schema, added_columns, match_columns, widest
from etl.warehouse.session import KEYS, Session
from etl.warehouse.system_catalog import ColumnChange, Reference, SystemCatalog
from etl.warehouse.table_mark import TableMark

_STAGED_PREFIX = "_etl_rows_"


class RowChange:
    def __init__(
        self,
        session: Session,
        catalog: SystemCatalog,
        mark: TableMark,
        loads: Sequence[PreparedLoad],
        partition: Mapping[str, object],
        columns: ColumnChange,
    ) -> None:
        """The `loads` are one for this partition, or all those that replace the whole table."""
        self._session = session
        self._catalog = catalog
        self._mark = mark
        self._loads = loads
        self._partition = partition
        self._columns = columns
        self._mode = loads[0].load.mode
        self._table = session.dialect.name(mark.table)
        # The columns that the load sets. It empties those of etl's that its rows lack.
        after = columns.after
        self._written = {c: after[c] for c in after if c not in columns.theirs} | columns.incoming
        # For a merge: the temporary table of the keys that it takes out, and its columns.
        self._keys = ""
        self._merged_by: Schema = {}
        # The temporary table of the new rows, if there is one.
        self._staged = ""
        # The columns by which rows are updated in place, if they are.
        self.key: list[str] = []
        # The number of rows of each load, once they are staged or written.
        self.counts: list[int] = []

    def check(self, number: int, *, stage: bool = False) -> None:
        """Raise if the load would do harm. `number` sets it apart from the commit's other loads."""
        session, table, first = self._session, self._mark.table, self._loads[0]
        if first.deleted_keys:
            self._merged_by = part(self._columns.after, first.load.key, table)
            added_columns(table, self._merged_by, first.deleted_keys.columns)
            self._keys = f"{KEYS}_{number}"
            session.hold_keys(first.deleted_keys, list(self._merged_by), self._keys)
        references, theirs = [], []
        if self._mode != "append" and not session.is_empty(table, self._partition):
            references = self._catalog.references(table)
            generated = self._catalog.generated_columns(table) if self._columns.theirs else []
            theirs = [column for column in self._columns.theirs if column not in generated]
        if references or theirs:
            self.key = self._find_key()
        if not self.key:
            self._require_unfilled(theirs)
        if self.key or stage:
            self._stage(f"{_STAGED_PREFIX}{number}")
        for reference in references:
            self._require_unharmed(reference)

    def write(self) -> int:
        """Returns the number of rows that the table gains."""
        session, mark, removed = self._session, self._mark, 0
        if self._mode != "append":
            removed = session.delete(mark, self._is_leaving(self.key), self._merged_by, self._keys)
        if self._staged:
            return self._write_staged() - removed
        self.counts = [
            session.fill(mark.table, mark, each.load.partition, each.rows, self._columns.after)
            for each in self._loads
        ]
        return sum(self.counts) - removed

    # Checking

    def _find_key(self) -> list[str]:
        """The load's own key, or else one that a user has put on the table."""
        first, before, incoming = self._loads[0].load, self._columns.before, self._columns.incoming
        own = match_columns(first.key, incoming, "the rows")
        for key in [own, *self._catalog.unique_keys(self._mark.table)]:
            whole = list(
                dict.fromkeys([*match_columns(list(first.partition), incoming, "the rows"), *key])
            )
            if key and all(
                c in before and c in incoming and widest(before[c], incoming[c]) for c in whole
            ):
                if key is not own:
                    self._require_unique(key)
                return whole
        return []

    def _require_unique(self, key: Sequence[str]) -> None:
        names = self._session.names(key)
        has_null = " OR ".join(f"{name} IS NULL" for name in map(duck.name, key))
        for each in self._loads:
            if not isinstance(each.rows, BuiltRows):
                with duck.connect(each.load.scratch, shared=True) as engine:
                    require_key(each.rows, engine, key)
            elif self._session.run(
                f"SELECT {names} FROM {each.rows.subquery} r GROUP BY {names} "
                f"HAVING count(*) > 1 OR {has_null} LIMIT 1"
            ):
                raise EtlError(
                    f"{self._mark.table} has a unique index on ({', '.join(key)}), which repeats "
                    "or is NULL in the new rows. Nothing was changed."
                )

    def _require_unfilled(self, theirs: Sequence[str]) -> None:
        session, table = self._session, self._mark.table
        for column in theirs:
            if is_filled(session, table, column, self._partition):
                raise EtlError(
                    f"{table} has values in the column {column}, which the new rows lack, and no "
                    "key by which to keep them. Nothing was changed. Give the load a primary_key "
                    f"or the table a unique index. If the values can go, drop the column {column}."
                )

    def _require_unharmed(self, reference: Reference) -> None:
        if reference.is_enforced:
            return
        session, name = self._session, self._session.dialect.name
        targets = [column for column in reference.columns.values() if column in self._written]
        leaving = self._is_leaving(self.key and [*self.key, *targets])
        rows = f"{self._table} t{f', {self._keys} k' * bool(self._merged_by)}"
        # So that no row can begin to point at them between this check and their deletion.
        locked = f"SELECT 1 AS one FROM {rows} WHERE {leaving} {session.for_update}"
        session.run(f"SELECT count(*) FROM ({locked}) locked")
        points = " AND ".join(f"r.{name(a)} = t.{name(b)}" for a, b in reference.columns.items())
        if session.run(
            f"SELECT 1 FROM {rows}, {reference.table} r WHERE {leaving} AND {points} LIMIT 1"
        ):
            remedy = "" if self.key else ", give the load a primary_key"
            raise EtlError(
                f"The load would remove or change rows of {self._mark.table} that the foreign key "
                f"{reference.name} of {reference.table} points at. Nothing was changed. Remove "
                f"the rows that point at them{remedy}, or drop the foreign key."
            )

    def _is_leaving(self, key: Sequence[str]) -> str:
        """The condition for the old rows that go: those with no new row equal in these columns."""
        replaced = self._session.same(self._partition, self._merged_by)
        if not key:
            return replaced
        successor = f"SELECT 1 FROM {self._staged} n WHERE {self._session.same({}, key, 'n')}"
        return f"{replaced} AND NOT EXISTS ({successor})"

    # Writing

    def _stage(self, name: str) -> None:
        session, table = self._session, self._mark.table
        session.create_temporary(name, self._written, part(self._written, self.key, table))
        self.counts = [
            session.insert(
                name, each.rows, match_columns(list(each.rows.columns), self._written, table)
            )
            for each in self._loads
        ]
        session.analyze(name)
        self._staged = name

    def _write_staged(self) -> int:
        """Returns the number of rows inserted."""
        session, name = self._session, self._session.dialect.name
        values = ", ".join(f"n.{name(column)}" for column in self._written)
        insert = f"INSERT INTO {self._table} ({session.names(self._written)}) SELECT {values}"
        if not self.key:
            return session.change(f"{insert} FROM {self._staged} n")
        matches = session.same(self._partition, self.key, "n")
        [(matched,)] = session.run(
            f"SELECT count(*) FROM {self._staged} n JOIN {self._table} t ON {matches}"
        )
        if others := [column for column in self._written if column not in self.key]:
            differs = " OR ".join(
                session.differs.format(f"t.{c}", f"n.{c}") for c in map(name, others)
            )
            # Values of different types cannot be compared exactly.
            changed = matches if self._columns.retyped else f"{matches} AND ({differs})"
            session.update(self._mark.table, self._staged, others, changed)
        inserted = session.change(
            f"{insert} FROM {self._staged} n LEFT JOIN {self._table} t ON {matches} "
            f"WHERE t.{name(self.key[-1])} IS NULL"
        )
        if matched + inserted != sum(self.counts):
            raise EtlError(
                f"The key ({', '.join(self.key)}) repeats in the rows of {self._mark.table}, "
                "so they cannot be updated in place. Nothing was changed. Delete the extra rows."
            )
        return inserted


def is_filled(session: Session, table: str, column: str, partition: Mapping[str, object]) -> bool:
    within, name = session.dialect.within(partition), session.dialect.name(column)
    return session.has_row(table, f"{within} AND t.{name} IS NOT NULL")


def part(schema: Schema, columns: Sequence[str], table: str) -> Schema:
    return {column: schema[column] for column in match_columns(columns, schema, table)}
