"""One change to a table, and the digest that the table has afterwards."""

import json
from collections.abc import Mapping, Sequence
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
    return json.dumps(partition, sort_keys=True, default=str) if partition else ""


def as_stored(partition: Mapping[str, object]) -> dict[str, Any]:
    """A partition's values as JSON holds them, with dates as text."""
    return dict(json.loads(partition_key(partition) or "{}"))


class Holder(Protocol):
    """What a load needs to ask of its warehouse."""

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
    # For a merge: the keys of rows to remove, before `rows` are put in.
    deletions: Rows | None = None
    # For an append or a merge: the receipt of the rows that it was worked out against.
    follows: Receipt | None = None
    # For a merge: the table's rows that it takes out, if they are at hand.
    removed: Rows | None = None
    # Whether it adds to earlier loads, of which the raw layer would otherwise have no record.
    is_accumulating: bool = False
    # Whether its batches are one complete read of their source, as a file is.
    is_snapshot: bool = False
    # If the table keeps history: a summary of its current rows afterwards.
    current: ContentSummary | None = None
    # Whether the rows are those of the receipt that it `follows`, so that only that is renewed.
    is_unchanged: bool = False

    @property
    def is_whole(self) -> bool:
        return self.mode == "replace" and not self.partition

    def prepared(self, receipt: Receipt, holder: Holder) -> "PreparedLoad":
        """Raises unless the key is one."""
        if isinstance(self.rows, BuiltRows):
            prepared = self._with(receipt, self.rows, None, self.rows.columns, self.rows.contents)
            return prepared.with_stored(is_resident=True)
        if self.mode == "merge" and not self.key:
            raise EtlError(f"A merge into {self.table} needs a key.")
        with duck.connect(self.scratch, shared=True) as engine:
            rows, gone = portable(self.rows, engine, self.partition), None
            if self.key:
                require_key(rows, engine, self.key)
            if self.mode == "merge":
                keys: Rows = only(rows, self.key)
                if self.deletions:
                    deleted = only(portable(self.deletions, engine, self.partition), self.key)
                    keys = Rows(f"{keys.subquery} UNION {deleted.subquery}")
                gone = portable(keys, engine)
            columns, contents = self._afterwards(engine, rows, gone, holder)
        return self._with(receipt, rows, gone, columns, contents)

    def _with(
        self,
        receipt: Receipt,
        rows: Rows,
        gone: Rows | None,
        columns: Schema,
        contents: ContentSummary,
    ) -> "PreparedLoad":
        summary = [list(columns.items()), contents.rows, contents.checksum]
        prepared = PreparedLoad(
            self, rows, gone, replace(receipt, digest=digest(summary)), contents
        )
        return prepared.with_stored(columns=columns, contents=vars(contents))

    def _afterwards(
        self, engine: duck.Connection, rows: Rows, gone: Rows | None, holder: Holder
    ) -> tuple[Schema, ContentSummary]:
        """The columns that etl will have written, and what they will hold."""
        held: Schema = {}
        if self.mode != "replace" and self.follows:
            held = self.follows.stored["columns"]
        elif self.mode != "replace":
            held = holder.loaded_columns(self.table, self.partition)
        columns = held | added_columns(self.table, held, rows.columns)
        own = {name: kind for name, kind in columns.items() if name not in self.partition}
        added = ContentSummary.of(engine, rows.subquery, own)
        if not held:
            return columns, added

        def present(keys: Rows | None) -> ContentSummary:
            found = holder.matching(self.table, keys, self.scratch, self.partition)
            return ContentSummary.of(engine, found.subquery, own)

        before = ContentSummary.stored_in(self.follows.stored) if self.follows else None
        if not before or columns != held or before.hash_version != added.hash_version:
            before = present(None)
        if self.removed:
            before = before.plus(ContentSummary.of(engine, self.removed.subquery, own), -1)
        elif gone:
            before = before.plus(present(gone), -1)
        return columns, before.plus(added)

    def require_following(self, previous: Receipt | None) -> None:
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
    # For a merge: the keys to take out first.
    deleted_keys: Rows | None
    receipt: Receipt
    # Of the table or partition afterwards.
    contents: ContentSummary

    def with_stored(self, **values: object) -> Self:
        return replace(self, receipt=replace(self.receipt, stored=self.receipt.stored | values))

    def receipt_json(self, rows_held: int) -> str:
        """The receipt, with the rows that the table or partition holds afterwards."""
        partition = as_stored(self.load.partition)
        return self.with_stored(rows=rows_held, partition=partition).receipt.to_json()
