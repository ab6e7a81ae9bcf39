"""A load of rows into a table, and the receipt that is computed for it before it commits."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from etl.core import duck
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.sources.rows import Rows
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.portable import only, portable, require_key
from etl.warehouse.schema import Schema, added_columns

Mode = Literal["replace", "append", "merge"]


def partition_key(partition: Mapping[str, object]) -> str:
    """A partition's values as one string. That of a whole table is empty."""
    return json.dumps(partition, sort_keys=True, default=str) if partition else ""


def as_stored(partition: Mapping[str, object]) -> dict[str, Any]:
    """A partition's values as JSON holds them, with dates as text."""
    return dict(json.loads(partition_key(partition) or "{}"))


class TableReader(Protocol):
    """The methods of `Warehouse` that preparing a load needs."""

    def loaded_columns(self, table: str, partition: Mapping[str, object]) -> Schema: ...

    def matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object] | None
    ) -> Rows: ...


@dataclass(frozen=True)
class Load:
    """Rows for a table, or for a partition of it, as a task hands them over."""

    mode: Mode
    table: str
    rows: Rows
    scratch: Path
    partition: Mapping[str, object] = field(default_factory=dict)
    # The columns that identify a row. A merge needs them; a replace indexes them for later merges.
    key: Sequence[str] = ()
    # For a merge: the keys of the rows to delete before `rows` are written.
    deletions: Rows | None = None
    # For an append or a merge: the receipt that the table had when `rows` were computed.
    follows: Receipt | None = None
    # For a merge: the old rows that it replaces or deletes, if known. That saves reading them.
    removed: Rows | None = None
    # Whether it builds on earlier loads that the raw layer cannot replay. If so, it is logged.
    is_accumulating: bool = False
    # Whether its batches are one complete read of their source.
    is_snapshot: bool = False
    # If the table keeps history: a summary of the current versions after the load.
    current: ContentSummary | None = None
    # Whether the table holds these very rows already, so that only the receipt is written.
    is_unchanged: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the load replaces the whole table."""
        return self.mode == "replace" and not self.partition

    def prepared(self, receipt: Receipt, reader: TableReader) -> "PreparedLoad":
        """Convert the rows to portable types, check the key, and complete the receipt."""
        if isinstance(self.rows, BuiltRows):
            prepared = self._with_receipt(
                receipt, self.rows, None, self.rows.columns, self.rows.contents
            )
            return prepared.with_stored(is_resident=True)
        if self.mode == "merge" and not self.key:
            raise EtlError(f"A merge into {self.table} needs a key.")
        with duck.connect(self.scratch, shared=True) as engine:
            rows, deleted_keys = portable(self.rows, engine, self.partition), None
            if self.key:
                require_key(rows, engine, self.key)
            if self.mode == "merge":
                keys: Rows = only(rows, self.key)
                if self.deletions:
                    deleted = only(portable(self.deletions, engine, self.partition), self.key)
                    keys = Rows(f"{keys.subquery} UNION {deleted.subquery}")
                deleted_keys = portable(keys, engine)
            columns, contents = self._state_after(engine, rows, deleted_keys, reader)
        return self._with_receipt(receipt, rows, deleted_keys, columns, contents)

    def _with_receipt(
        self,
        receipt: Receipt,
        rows: Rows,
        deleted_keys: Rows | None,
        columns: Schema,
        contents: ContentSummary,
    ) -> "PreparedLoad":
        summary = [list(columns.items()), contents.rows, contents.checksum]
        prepared = PreparedLoad(
            self, rows, deleted_keys, replace(receipt, digest=digest(summary)), contents
        )
        return prepared.with_stored(columns=columns, contents=vars(contents))

    def _state_after(
        self, engine: duck.Connection, rows: Rows, deleted_keys: Rows | None, reader: TableReader
    ) -> tuple[Schema, ContentSummary]:
        """The columns and a summary of the rows that the table will have after the load."""
        held: Schema = {}
        if self.mode != "replace" and self.follows:
            held = self.follows.stored["columns"]
        elif self.mode != "replace":
            held = reader.loaded_columns(self.table, self.partition)
        columns = held | added_columns(self.table, held, rows.columns)
        own = {name: kind for name, kind in columns.items() if name not in self.partition}
        added = ContentSummary.of(engine, rows.subquery, own)
        if not held:
            return columns, added

        def present(keys: Rows | None) -> ContentSummary:
            found = reader.matching(self.table, keys, self.scratch, self.partition)
            return ContentSummary.of(engine, found.subquery, own)

        before = ContentSummary.stored_in(self.follows.stored) if self.follows else None
        if not before or columns != held or before.hash_version != added.hash_version:
            before = present(None)
        if self.removed:
            before = before.plus(ContentSummary.of(engine, self.removed.subquery, own), -1)
        elif deleted_keys:
            before = before.plus(present(deleted_keys), -1)
        return columns, before.plus(added)

    def require_following(self, previous: Receipt | None) -> None:
        """Raise if the table's receipt is no longer the one that this load builds on."""
        if self.follows and self.follows != previous:
            raise EtlError(
                f"{self.table} was dropped or loaded by another run while this one worked out "
                "what to add. Nothing was loaded. Run again."
            )


@dataclass(frozen=True)
class PreparedLoad:
    """A load that is ready to commit, with its receipt."""

    load: Load
    rows: Rows
    # For a merge: the keys of all rows to delete first, including those that are replaced.
    deleted_keys: Rows | None
    receipt: Receipt
    # A summary of the table or partition after the load.
    contents: ContentSummary

    def with_stored(self, **values: object) -> Self:
        """A copy whose receipt also stores these values."""
        return replace(self, receipt=replace(self.receipt, stored=self.receipt.stored | values))

    def keeping_columns(self, earlier: Collection[str]) -> Self:
        """Note that etl wrote the `earlier` columns too, so that none is taken for a user's."""
        own = {*earlier, *map(str.lower, self.rows.columns)}
        if own == columns_of([self.receipt]):
            return self
        return self.with_stored(own_columns=sorted(own))

    def receipt_json(self, rows_held: int) -> str:
        """The receipt as JSON, with the number of rows in the table or partition after the load."""
        partition = as_stored(self.load.partition)
        return self.with_stored(rows=rows_held, partition=partition).receipt.to_json()


def columns_of(receipts: Sequence[Receipt]) -> set[str]:
    """The columns that etl wrote according to these receipts, in lower case."""
    return {
        column.lower()
        for receipt in receipts
        for column in receipt.stored.get("own_columns") or receipt.stored.get("columns", ())
    }


def list_their_columns(receipts: Sequence[Receipt]) -> bool:
    """Whether there are receipts, and all say which columns etl wrote. Release 0.1.0's do not."""
    return bool(receipts) and all("columns" in receipt.stored for receipt in receipts)
