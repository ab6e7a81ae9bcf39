"""The base class of the warehouses that have transactions: DuckDB, PostgreSQL and MySQL."""

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.engine.walk import cached_lookup
from etl.sources.rows import Rows, new_file, scan
from etl.warehouse.base import Chunks, Receipts, Warehouse, parse_receipt
from etl.warehouse.portable import portable
from etl.warehouse.prepared_load import PreparedLoad, columns_of, list_their_columns, partition_key
from etl.warehouse.receipt_table import RECEIPTS, ReceiptTable, StoredReceipt
from etl.warehouse.row_change import part
from etl.warehouse.schema import Schema, added_columns
from etl.warehouse.session import KEYS, Session
from etl.warehouse.system_catalog import SystemCatalog
from etl.warehouse.table_change import DEFINITION, WholeTableChange, change_for, commit
from etl.warehouse.table_mark import TableMark

# After this many look-ups, one query for all receipts is quicker than a query for each.
_MOST_SINGLE_LOOKUPS = 5


class Database(Warehouse):
    """A warehouse that keeps its receipts in the table `_etl_loads`."""

    catalog: ClassVar[type[SystemCatalog]]

    @abc.abstractmethod
    def _session(
        self, scratch: Path | None = None, *, write: bool = False
    ) -> contextlib.AbstractContextManager[Session]:
        """Open a connection that raises EtlError. Temporary files go to `scratch`."""

    def _select(self, statement: str) -> Chunks:
        with self._session() as session:
            session.forbid_writes()
            yield from session.select(statement)

    def fetch_rows(self, sql: str, values: Mapping[str, object]) -> list[tuple[Any, ...]]:
        """Run one of etl's own small queries. Unlike `query()`, this does not import Arrow."""
        with self._session() as session:
            return list(session.run(self.dialect.read_only(sql, values)))

    def _commit(self, loads: Sequence[PreparedLoad]) -> int:
        with self._session(loads[0].load.scratch, write=True) as session:
            catalog = self.catalog(session)
            changes = [change_for(each.load)(session, catalog, [each]) for each in loads]
            return commit(session, changes)

    def writing(self, scratch: Path) -> contextlib.AbstractContextManager[Session]:
        """Open a connection on which a model can build its rows."""
        return self._session(scratch, write=True)

    def _rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        with self._session(loads[0].load.scratch, write=True) as session:
            return commit(session, [WholeTableChange(session, self.catalog(session), loads)])

    def keep_copy(self, table: str, name: str) -> None:
        with self._session(write=True) as session, session.transaction():
            if session.marks(name):
                raise EtlError(f"{self} has a table {name} already. Rename or drop it.")
            session.keep_copy(table, name)

    def wait_for_writes(self, table: str, partition: Mapping[str, object]) -> None:
        with self._session(write=True) as session:
            for locked in (DEFINITION, partition_key(partition)):
                with session.transaction():
                    session.lock(table, locked)

    def receipts(self, table: str | None = None) -> Receipts:
        parsed = {(name, key): parse_receipt(text, name) for name, key, text in self._stored(table)}
        return {place: receipt for place, receipt in parsed.items() if receipt}

    def receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        finder = cached_lookup((self, _ReceiptFinder), lambda: _ReceiptFinder(self._stored))
        text = finder.find(table, partition_key(partition))
        return parse_receipt(text, table) if text else None

    def last_receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        if table not in self.tables():
            return None
        with self._session() as session:
            found = ReceiptTable(session).current(table, partition_key(partition), with_void=True)
        return parse_receipt(found[0][2], table) if found else None

    def count_partitions(self, table: str) -> int:
        return len(self._stored(table))

    def last_receipts(self, table: str) -> list[Receipt]:
        if table not in self.tables():
            return []
        with self._session() as session:
            rows = ReceiptTable(session).current(table, with_void=True)
        return [receipt for _, _, text in sorted(rows) if (receipt := parse_receipt(text, table))]

    def lost_receipts(self) -> list[tuple[str, Receipt]]:
        with self._session() as session:
            rows = ReceiptTable(session).lost()
        lost = [(name, parse_receipt(text, name)) for name, _, text in rows]
        return [(name, receipt) for name, receipt in lost if receipt]

    def remove_lost_receipt(self, table: str, partition: Mapping[str, object]) -> None:
        with self._session(write=True) as session, session.transaction():
            session.lock(table, DEFINITION)
            receipts = ReceiptTable(session)
            if mark := _mark_of(session, table):
                receipts.note_if_emptied(mark)
            receipts.erase_lost(mark or TableMark(table, []), [partition])

    def _stored(self, table: str | None = None, key: str | None = None) -> list[StoredReceipt]:
        """The valid receipts as text: all, those of a table, or that of one partition `key`."""
        with self._session() as session:
            return ReceiptTable(session).current(table, key)

    def void_receipt(self, table: str, partition: Mapping[str, object]) -> None:
        key = partition_key(partition)
        with self._session(write=True) as session, session.transaction():
            session.lock_loads(table, shared=True)
            session.lock(table, key)
            if mark := _mark_of(session, table):
                ReceiptTable(session).void(mark, key)

    def tables(self) -> list[str]:
        with self._session() as session:
            return sorted(name for name in session.marks() if not name.startswith("_etl_"))

    def _columns(self, table: str) -> Schema:
        with self._session() as session:
            return session.columns(table)

    def loaded_columns(self, table: str, partition: Mapping[str, object]) -> Schema:
        if table not in self.tables():
            return {}
        with self._session() as session:
            return _loaded_columns(session, table, partition)

    def _matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object]
    ) -> Rows:
        wanted = None
        if keys:
            with duck.connect(scratch, shared=True) as engine:
                given = portable(keys, engine)
            wanted = Rows(f"SELECT DISTINCT * FROM {given.subquery}", columns=given.columns)
        with self._session(scratch) as session:
            schema, key = _loaded_columns(session, table, partition), {}
            source = f"{self.dialect.name(table)} t"
            if wanted:
                key = part(schema, list(wanted.columns), table)
                added_columns(table, key, wanted.columns)
                session.hold_keys(wanted, list(key))
                source += f", {KEYS} k"
            columns = ", ".join(f"t.{self.dialect.name(column)}" for column in schema) or "t.*"
            select = f"SELECT {columns} FROM {source} WHERE {session.same(partition, key)}"
            path = new_file(scratch)
            session.copy_out(select, session.readable_types(table, schema), path)
        return scan(path)


class _ReceiptFinder:
    """Looks up receipts one at a time, and fetches them all once several have been asked for.

    A build needs a few receipts among thousands, while the start of a run needs most of them.
    """

    def __init__(self, stored: Callable[[str | None, str | None], list[StoredReceipt]]) -> None:
        self._stored = stored
        self._texts: dict[tuple[str, str], str | None] = {}
        self._has_all = False
        self._error: EtlError | None = None

    def find(self, table: str, key: str) -> str | None:
        if self._error:
            # A server that is down would make each task wait for its timeout.
            raise self._error
        if not (self._has_all or (table, key) in self._texts):
            self._has_all = len(self._texts) >= _MOST_SINGLE_LOOKUPS
            try:
                found = self._stored(None, None) if self._has_all else self._stored(table, key)
            except EtlError as error:
                self._error = error
                raise
            self._texts |= {(table, key): None, **{(name, k): text for name, k, text in found}}
        return self._texts.get((table, key))


def _mark_of(session: Session, table: str) -> TableMark | None:
    """The table's mark. None if etl did not create it, or there is no table of receipts."""
    texts = session.marks(table, RECEIPTS)
    return TableMark.read(table, texts.get(table, "")) if RECEIPTS in texts else None


def _loaded_columns(session: Session, table: str, partition: Mapping[str, object]) -> Schema:
    """A table's columns without those that users added, which a merge must not overwrite."""
    schema, mark = session.columns(table), _mark_of(session, table)
    # The partition's own receipt usually lists them all, which saves reading the others.
    for key in (partition_key(partition), None):
        receipts = ReceiptTable(session).of(mark, key, any_state=True) if mark else []
        ours = columns_of(receipts)
        for receipt in receipts:
            ours.update(map(str.lower, receipt.stored.get("columns", ())))
        if ours.issuperset(map(str.lower, schema)):
            return schema
    if not list_their_columns(receipts):
        return schema
    return {column: kind for column, kind in schema.items() if column.lower() in ours}
