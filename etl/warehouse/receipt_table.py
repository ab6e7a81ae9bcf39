"""The table `_etl_loads`, which holds the receipt of each table and partition.

A receipt's `table_id` tells its state:

- the id in its table's mark: the receipt is valid;
- `void:` and that id: its rows are still there, and have to be built again;
- `emptied:` and that id: its rows were lost when the table was emptied;
- any other: its rows were lost when the table was dropped.
"""

import json
from collections.abc import Mapping, Sequence

from etl.core.digests import digest
from etl.core.receipt import Receipt
from etl.warehouse.base import parse_receipt
from etl.warehouse.prepared_load import partition_key
from etl.warehouse.session import Session
from etl.warehouse.table_mark import TableMark

RECEIPTS = "_etl_loads"
_VOID = "void:"
_EMPTIED = "emptied:"
# Sets of states, as the prefixes of `table_id`.
_VALID = ("",)
_PRESENT = ("", _VOID)
_ANY_STATE = ("", _VOID, _EMPTIED)

# The table's name, the partition's key, and the receipt as JSON.
StoredReceipt = tuple[str, str, str]


class ReceiptTable:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._literal = session.dialect.literal

    # Reading

    def current(
        self, table: str | None = None, key: str | None = None, *, with_void: bool = False
    ) -> list[StoredReceipt]:
        """The valid receipts: all, those of a table, or that of one partition `key`."""
        texts = self._session.marks(table, RECEIPTS) if table else self._session.marks()
        marks = (TableMark.read(name, text) for name, text in texts.items())
        ours = [mark for mark in marks if mark]
        if not ours or RECEIPTS not in texts:
            return []
        by_table: dict[str, list[StoredReceipt]] = {}
        for row in self._select(ours, key, _PRESENT if with_void else _VALID):
            by_table.setdefault(row[0], []).append(row)
        found = []
        for rows in by_table.values():
            is_emptied = self._is_emptied(rows)
            found += [row for row in rows if not (is_emptied and _records_rows(row))]
        return found

    def lost(self) -> list[StoredReceipt]:
        """The receipts of rows that were lost with a dropped or emptied table, and not reloaded."""
        if not self._session.marks(RECEIPTS):
            return []
        held = {(name, key) for name, key, _ in self.current(with_void=True)}
        rows = self._session.run(f"SELECT table_name, partition_key, receipt FROM {RECEIPTS}")
        lost = {(name, key): text for name, key, text in rows if (name, key) not in held}
        return [(name, key, lost[name, key]) for name, key in sorted(lost)]

    def of(
        self, mark: TableMark, key: str | None = None, *, any_state: bool = False
    ) -> list[Receipt]:
        """The receipts of a table or partition, without checking that the table has rows."""
        rows = self._select([mark], key, _ANY_STATE if any_state else _VALID)
        return [receipt for _, _, text in rows if (receipt := parse_receipt(text, mark.table))]

    def _select(
        self, marks: Sequence[TableMark], key: str | None, states: Sequence[str], limit: str = ""
    ) -> list[StoredReceipt]:
        ids = [state + mark.id for mark in marks for state in states]
        wanted = f"table_id IN {self._literal(ids)}"
        if key is not None:
            wanted += f" AND id = '{_id(marks[0], key)}'"
        sql = f"SELECT table_name, partition_key, receipt FROM {RECEIPTS} WHERE {wanted} {limit}"
        return [(name, key, text) for name, key, text in self._session.run(sql)]

    def _is_emptied(self, rows: Sequence[StoredReceipt]) -> bool:
        """Whether the table is empty, although one of these receipts of it records rows."""
        sample = next(filter(_records_rows, rows), None)
        return sample is not None and self._is_empty(sample)

    def _is_empty(self, sample: StoredReceipt) -> bool:
        # Look at one partition first. That usually decides it, without opening thousands.
        table, key, _ = sample
        is_empty = self._session.is_empty
        return (not key or is_empty(table, json.loads(key))) and is_empty(table, {})

    # Writing

    def record(self, mark: TableMark, texts: Mapping[str, str]) -> None:
        """Store the receipt of each partition key."""
        # Deleting a row that is not there can lock its neighbours in MySQL.
        ids = self._literal([_id(mark, key) for key in texts])
        found = self._session.run(f"SELECT partition_key FROM {RECEIPTS} WHERE id IN {ids}")
        self._change(mark, [key for (key,) in found], f"DELETE FROM {RECEIPTS}")
        for key, text in texts.items():
            values = self._literal([_id(mark, key), mark.table, mark.id, key, text])
            self._session.run(f"INSERT INTO {RECEIPTS} VALUES {values}")
            self._session.changed_receipts.add((mark.table, key))

    def void(self, mark: TableMark, key: str) -> None:
        if self._select([mark], key, _VALID):
            self._change(mark, [key], f"UPDATE {RECEIPTS} SET table_id = '{_VOID}{mark.id}'")

    def note_if_emptied(self, mark: TableMark) -> None:
        """If someone has emptied the table, mark its receipts as `emptied:`.

        Call this before a load. Once the table has rows again, nothing else would show it.
        """
        sample = self._select([mark], None, _PRESENT, limit="LIMIT 1")
        if not (sample and self._is_empty(sample[0])):
            return
        rows = self._select([mark], None, _PRESENT)
        # Check again, since another partition's load may have committed meanwhile.
        if self._is_emptied(rows):
            keys = [row[1] for row in rows if _records_rows(row)]
            self._change(mark, keys, f"UPDATE {RECEIPTS} SET table_id = '{_EMPTIED}{mark.id}'")

    def erase(self, mark: TableMark, keeping: Sequence[Mapping[str, object]]) -> None:
        """Delete the receipts of a table's present rows, except those of these partitions."""
        keys = {key for _, key, _ in self._select([mark], None, _PRESENT)}
        gone = sorted(keys.difference(map(partition_key, keeping)))
        self._change(mark, gone, f"DELETE FROM {RECEIPTS}")

    def erase_lost(self, mark: TableMark, partitions: Sequence[Mapping[str, object]]) -> None:
        """Delete the lost receipts of these partitions, and any of another partitioning.

        The other lost receipts stay, to show which partitions are still missing.
        """
        keys, columns = set(map(partition_key, partitions)), set(partitions[0])
        lost = self._session.run(
            f"SELECT id, partition_key FROM {RECEIPTS} WHERE table_name = '{mark.table}' "
            f"AND table_id NOT IN ('{mark.id}', '{_VOID}{mark.id}')"
        )
        ids = [id_ for id_, key in lost if key in keys or set(json.loads(key or "{}")) != columns]
        if ids:
            self._session.run(f"DELETE FROM {RECEIPTS} WHERE id IN {self._literal(ids)}")

    def _change(self, mark: TableMark, keys: Sequence[str], statement: str) -> None:
        # By id, so that MySQL locks no row of another table's load.
        if ids := [_id(mark, key) for key in keys]:
            self._session.run(f"{statement} WHERE id IN {self._literal(ids)}")
            self._session.changed_receipts.update((mark.table, key) for key in keys)


def _id(mark: TableMark, key: str) -> str:
    return digest([mark.id, key])


def _records_rows(row: StoredReceipt) -> bool:
    receipt = parse_receipt(row[2], row[0])
    return bool(receipt and receipt.stored.get("rows"))
