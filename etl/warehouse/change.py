"""One change to a table, and the digest that the table has afterwards."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.stage.rows import Rows
from etl.warehouse.portable import Portable, portable

Mode = Literal["replace", "append", "merge"]

# Hashing more rows than this would slow a load noticeably. They always count as different.
_MOST_ROWS_HASHED = 1_000_000


def partition_key(partition: Mapping[str, object]) -> str:
    return json.dumps(partition, sort_keys=True, default=str) if partition else ""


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

    @property
    def is_whole(self) -> bool:
        return self.mode == "replace" and not self.partition

    def prepared(self, receipt: Receipt) -> "PreparedLoad":
        """Raises unless the key is one."""
        if self.mode == "merge" and not self.key:
            raise EtlError(f"A merge into {self.table} needs a key.")
        with duck.connect(self.scratch, shared=True) as engine:
            rows, gone = portable(self.rows, engine, self.partition), None
            if self.key:
                rows.require_key(engine, self.key)
            if self.mode == "merge":
                keys: Rows = rows.only(self.key)
                if self.deletions:
                    deleted = portable(self.deletions, engine, self.partition).only(self.key)
                    keys = Rows(f"{keys.subquery} UNION {deleted.subquery}")
                gone = portable(keys, engine)
            receipt = replace(receipt, digest=self._digest(engine, rows, gone))
        return PreparedLoad(self, rows, gone, receipt)

    def _digest(self, engine: duck.Connection, rows: Portable, gone: Portable | None) -> str:
        count = self.rows.count
        if gone or count is None:
            changed = gone or rows
            [(count,)] = engine.execute(f"SELECT count(*) FROM {changed.subquery}").fetchall()
        if self.mode == "replace" and count is not None and count <= _MOST_ROWS_HASHED:
            return rows.digest(engine)
        if (
            self.follows
            and not count
            and rows.schema.keys() <= self.follows.stored["columns"].keys()
        ):
            return self.follows.digest
        return uuid.uuid4().hex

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
    rows: Portable
    # For a merge: the keys to take out first.
    gone: Portable | None
    receipt: Receipt

    def receipt_json(self, rows_held: int) -> str:
        """The receipt, with the rows that the table or partition holds afterwards."""
        follows = self.load.follows
        stored = {
            "rows": rows_held,
            "partition": json.loads(partition_key(self.load.partition) or "{}"),
            "columns": (follows.stored["columns"] if follows else {}) | self.rows.schema,
        }
        return replace(self.receipt, stored=stored).to_json()
