"""The steps in which loads commit with their receipts, on any database that has transactions."""

from collections.abc import Collection, Mapping, Sequence

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.prepared_load import (
    Load,
    PreparedLoad,
    columns_of,
    list_their_columns,
    partition_key,
)
from etl.warehouse.receipt_table import RECEIPTS, ReceiptTable
from etl.warehouse.row_change import RowChange, is_filled, part
from etl.warehouse.schema import Schema, added_columns, union
from etl.warehouse.session import COPY_PREFIX, Session
from etl.warehouse.system_catalog import ColumnChange, SystemCatalog
from etl.warehouse.table_mark import TableMark

# The name of the lock that is held while a table's definition changes.
DEFINITION = "definition"


def commit(session: Session, changes: Sequence["TableChange"]) -> int:
    """Take all changes through each step, and commit them together. Returns the rows written."""
    changes = sorted(changes, key=lambda change: (change.table, partition_key(change.partition)))
    with session.transaction():
        if not session.marks(RECEIPTS):
            session.lock(RECEIPTS, DEFINITION)
            session.run(f"CREATE TABLE IF NOT EXISTS {RECEIPTS} {session.receipts_definition}")
    with session.transaction():
        session.drop_abandoned_copies()
    # These commit separately. Holding their locks would keep partitions from loading in parallel.
    for change in changes:
        change.define()
    with session.transaction():
        for change in changes:
            change.lock()
        for number, change in enumerate(changes):
            change.check(number)
        for change in changes:
            change.write()
        # Lock all tables at once, so that readers of one do not wait while we wait for another.
        session.lock_readers([change.table for change in changes if change.blocks_readers])
        for change in changes:
            change.finish()
    with session.transaction():
        for change in changes:
            change.clean_up()
    return sum(change.written for change in changes)


def change_for(load: Load) -> type["TableChange"]:
    if load.is_unchanged:
        return ReceiptChange
    return WholeTableChange if load.is_whole else TableChange


class TableChange:
    """A load that changes some of a table's rows: a partition's replace, an append or a merge."""

    def __init__(
        self, session: Session, catalog: SystemCatalog, loads: Sequence[PreparedLoad]
    ) -> None:
        self._session = session
        self._catalog = catalog
        self._receipts = ReceiptTable(session)
        self._loads = loads
        self._first = loads[0].load
        self.table = self._first.table
        self.partition: Mapping[str, object] = self._first.partition
        self._incoming = union(self.table, (each.rows.columns for each in loads))
        self.blocks_readers = False
        self.written = 0

    def define(self) -> None:
        """Create the table, or add the columns, the partition and the index that it lacks."""
        session, load = self._session, self._first
        with session.transaction():
            session.lock(self.table, DEFINITION)
            if mark := self._existing_mark():
                mark.require_partitioning(load.partition)
                self._catalog.upgrade(mark)
                self._receipts.note_if_emptied(mark)
                self._add_columns(mark, added_columns(self.table, self._columns(), self._incoming))
            else:
                load.require_following(None)
                mark = TableMark(self.table, list(load.partition))
                session.create(self.table, self._incoming, mark)
            session.add_partition(self.table, mark, load.partition)
            self._index(self.table, mark)

    def lock(self) -> None:
        self._session.lock_loads(self.table, shared=True)
        self._session.lock(self.table, partition_key(self.partition))

    def check(self, number: int) -> None:
        """Raise if the load cannot be made. Nothing that readers can see has changed yet.

        `number` is the load's position in the commit, which keeps its temporary tables apart.
        """
        if not (mark := self._existing_mark()):
            raise EtlError(f"{self.table} was dropped while it was being loaded. Run again.")
        self._mark = mark
        self._rows = self._row_change(mark)
        self._rows.check(number)

    def write(self) -> None:
        """Write whatever can be written without blocking readers."""
        load, mark, key = self._first, self._mark, partition_key(self.partition)
        ours = self._own_columns(mark)
        if load.mode == "replace":
            self._rows.write()
            self._write_receipts(mark, self._rows.counts, ours)
        else:
            previous = next(iter(self._receipts.of(mark, key)), None)
            load.require_following(previous)
            # The last receipt saves counting the table's rows.
            held = previous.stored["rows"] if previous else self._count()
            self._write_receipts(mark, [held + self._rows.write()], ours)
        self._receipts.erase_lost(mark, [self.partition])
        self.written = sum(self._rows.counts)

    def finish(self) -> None:
        """Write the rest, while readers are locked out."""

    def clean_up(self) -> None:
        """Drop the tables in which models built their rows."""
        for each in self._loads:
            if isinstance(each.rows, BuiltRows):
                self._session.drop(each.rows.table)

    def _existing_mark(self) -> TableMark | None:
        return TableMark.claim(self.table, self._session.marks(self.table))

    def _columns(self) -> Schema:
        return self._session.columns(self.table)

    def _count(self) -> int:
        dialect = self._session.dialect
        rows = f"{dialect.name(self.table)} t WHERE {dialect.within(self.partition)}"
        return int(self._session.run(f"SELECT count(*) FROM {rows}")[0][0])

    def _index(self, table: str, mark: TableMark) -> None:
        if key := self._first.key:
            self._session.index(table, mark, part(self._session.columns(table), key, self.table))

    def _add_columns(self, mark: TableMark, added: Schema) -> None:
        if added:
            self._session.lock_loads(self.table, shared=False)
            # A load that will be refused must not leave its columns behind.
            self._row_change(mark).check(0)
            self._session.add_columns(self.table, added, self._column_order())

    def _column_order(self) -> list[str]:
        """The order that added columns should follow. If empty, they go last."""
        return []

    def _last_receipts(self, mark: TableMark, *, any_state: bool) -> list[Receipt]:
        """The receipts of the rows that this load replaces or adds to."""
        return self._receipts.of(mark, partition_key(self.partition), any_state=any_state)

    def _own_columns(self, mark: TableMark) -> set[str]:
        return columns_of(self._last_receipts(mark, any_state=True))

    def _column_change(self, mark: TableMark) -> ColumnChange:
        ours = self._own_columns(mark)
        return ColumnChange.of(self._columns(), self._incoming, ours, whole=False)

    def _row_change(self, mark: TableMark, columns: ColumnChange | None = None) -> RowChange:
        columns = columns or self._column_change(mark)
        self._refuse_overwriting_user_column(mark, columns)
        return RowChange(self._session, self._catalog, mark, self._loads, self.partition, columns)

    def _refuse_overwriting_user_column(self, mark: TableMark, columns: ColumnChange) -> None:
        """Raise if the new rows have a column with the name of one that a user has filled."""
        if not list_their_columns(self._last_receipts(mark, any_state=False)):
            return
        ours = self._own_columns(mark)
        for column in columns.incoming:
            is_theirs = column in columns.before and column.lower() not in ours
            if is_theirs and is_filled(self._session, self.table, column, self.partition):
                raise EtlError(
                    f"The new rows have a column {column}, and {self.table} has one with values "
                    "that etl did not load. Nothing was changed. Rename one of the two."
                )

    def _write_receipts(
        self, mark: TableMark, counts: Sequence[int], ours: Collection[str] = ()
    ) -> None:
        """Store each load's receipt. `ours` are columns that etl wrote in earlier loads."""
        texts = {}
        for each, count in zip(self._loads, counts, strict=True):
            key = partition_key(each.load.partition)
            texts[key] = each.keeping_columns(ours).receipt_json(count)
        self._receipts.record(mark, texts)


class ReceiptChange(TableChange):
    """A load whose rows the table holds already. Only its receipt is written."""

    def check(self, number: int) -> None:
        mark, key = self._existing_mark(), partition_key(self.partition)
        receipts = self._receipts.of(mark, key) if mark else []
        self._first.require_following(receipts[0] if receipts else None)
        assert mark
        self._mark = mark

    def write(self) -> None:
        self._write_receipts(
            self._mark, [self._loads[0].contents.rows], self._own_columns(self._mark)
        )


class WholeTableChange(TableChange):
    """Loads that replace all of a table's rows, and its columns with them.

    A filled copy is swapped in if that loses nothing. Otherwise the table is changed in place.
    """

    def __init__(
        self, session: Session, catalog: SystemCatalog, loads: Sequence[PreparedLoad]
    ) -> None:
        super().__init__(session, catalog, loads)
        self.partition = {}
        self._partitions = [each.load.partition for each in loads]
        self._new_mark = TableMark(self.table, list(self._first.partition))
        # The name of the filled copy, if there is one.
        self._copy = ""

    def define(self) -> None:
        session = self._session
        with session.transaction():
            session.lock(self.table, DEFINITION)
            if not (mark := self._existing_mark()):
                if len(self._loads) <= session.most_new_partitions:
                    return
                mark = TableMark(self.table, self._new_mark.partitioned_by)
                session.create(self.table, self._incoming, mark)
            if self._should_swap(mark, columns := self._column_change(mark)):
                return
            self._catalog.upgrade(mark)
            # Where ALTER commits by itself, add the columns first. The rows can then commit
            # together with those of other tables.
            adds_ahead = not (session.defines_in_transactions or columns.dropped or columns.retyped)
            if adds_ahead:
                self._add_columns(mark, columns.added)
            if adds_ahead or not columns.alters:
                self._index(self.table, mark)
        for start in range(0, len(self._loads), session.most_new_partitions):
            with session.transaction():
                session.lock(self.table, DEFINITION)
                for partition in self._partitions[start : start + session.most_new_partitions]:
                    session.add_partition(self.table, mark, partition)

    def lock(self) -> None:
        self._session.lock(self.table, DEFINITION)
        self._session.lock_loads(self.table, shared=False)

    def check(self, number: int) -> None:
        self._old = mark = self._existing_mark()
        if mark:
            self._change = self._column_change(mark)
        if not mark or self._should_swap(mark, self._change):
            self.blocks_readers = mark is not None
            self._fill_copy()
            return
        self._mark, self.blocks_readers = mark, self._change.alters
        self._rows = self._row_change(mark, self._change)
        # Readers wait less if the rows are sent to the server before the table is locked.
        self._rows.check(number, stage=self.blocks_readers)

    def write(self) -> None:
        if not (self._copy or self.blocks_readers):
            self._rows.write()
            self._write_receipts(self._mark, self._rows.counts)
            self._erase_old_receipts(self._mark)
            self.written = sum(self._rows.counts)

    def finish(self) -> None:
        if self._copy:
            self._swap()
        elif self.blocks_readers:
            self._alter_in_place()

    def _column_order(self) -> list[str]:
        return list(self._incoming)

    def _last_receipts(self, mark: TableMark, *, any_state: bool) -> list[Receipt]:
        return self._receipts.of(mark, any_state=any_state)

    def _column_change(self, mark: TableMark) -> ColumnChange:
        ours = self._own_columns(mark)
        return ColumnChange.of(self._columns(), self._incoming, ours, whole=True)

    def _should_swap(self, mark: TableMark, columns: ColumnChange) -> bool:
        """Whether to fill a copy and swap it in, rather than change the table in place.

        Raises if both ways would lose something that users have added.
        """
        partitioning = set(self._new_mark.partitioned_by)
        is_repartitioned = partitioning != set(mark.partitioned_by)
        needs_copy = is_repartitioned or not partitioning.isdisjoint(columns.retyped)
        prefers_copy = self._catalog.prefers_copy(mark, columns, len(self._loads))
        if not (needs_copy or prefers_copy or columns.alters):
            return False
        additions = self._catalog.additions(self.table)
        columns.require_harmless(self.table, additions)
        lost = [addition.name for addition in additions if not addition.survives_swap]
        lost += [f"the column {column}" for column in columns.theirs]
        if needs_copy and lost:
            raise EtlError(
                f"{self.table} is partitioned in another way now, and has to be created anew, "
                f"which would lose {lost[0]}. Nothing was changed. Remove that, or drop the table."
            )
        if lost or not (needs_copy or prefers_copy):
            return False
        self._refuse_overwriting_user_column(mark, columns)
        return True

    def _fill_copy(self) -> None:
        """Fill the copy. Its receipts have the copy's id, so they become valid at the swap."""
        session, mark, rows = self._session, self._new_mark, self._loads[0].rows
        if isinstance(rows, BuiltRows) and rows.mark:
            self._copy, self._new_mark, counts = rows.table, rows.mark, [rows.contents.rows]
        else:
            # A new table gets its final name at once if nobody can see it before the commit.
            # Logical replication would send a temporary name to subscribers.
            is_unseen = not self._old and session.defines_in_transactions
            self._copy = self.table if is_unseen else COPY_PREFIX + self.table
            session.create(self._copy, self._incoming, mark)
            counts = [self._fill(each) for each in self._loads]
        self._index(self._copy, self._new_mark)
        self._write_receipts(self._new_mark, counts)
        self.written = sum(counts)

    def _fill(self, each: PreparedLoad) -> int:
        session, mark, partition = self._session, self._new_mark, each.load.partition
        session.add_partition(self._copy, mark, partition)
        return session.fill(self._copy, mark, partition, each.rows, self._incoming)

    def _swap(self) -> None:
        if self._old and not self._should_swap(self._old, self._column_change(self._old)):
            raise EtlError(f"Something was added to {self.table} during its load. Run again.")
        if self._copy != self.table:
            self._session.swap(self._copy, self.table, self._old is not None)
        self._erase_old_receipts(self._new_mark)

    def _alter_in_place(self) -> None:
        # Where ALTER commits by itself, the new receipts are written for a new mark. They become
        # valid when the last ALTER puts that mark on the table.
        mark = self._mark
        if not self._session.defines_in_transactions:
            mark = TableMark(self.table, mark.partitioned_by)
        self._write_receipts(mark, self._rows.counts)
        with self._catalog.altering(mark, self._change, self._rows.key):
            self._rows.write()
        self._index(self.table, mark)
        self._erase_old_receipts(mark)
        self.written = sum(self._rows.counts)

    def _erase_old_receipts(self, mark: TableMark) -> None:
        if self._old:
            keeping = self._partitions if self._old.id == mark.id else []
            self._receipts.erase(self._old, keeping)
        self._receipts.erase_lost(mark, self._partitions)
