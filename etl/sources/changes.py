"""Finds what has changed in a source with a key, so that only that is stored.

The ledger lists each key that the batches hold, with a hash of its last row. It is one Parquet
file in state/, made from the batches alone and named after the last batch that it covers. So no
kill can leave it wrong, and it may be deleted at any time. All rows here are DuckDB SELECTs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.digests import digest, file_digest
from etl.core.log import log
from etl.core.settings import data_dir
from etl.sources.tables.columns import DELETED
from etl.storage import disk
from etl.storage.batches import Batch, Batches

FORMAT = 2


def parquet_rows(batch: Batch) -> str:
    return f"SELECT * FROM {duck.parquet(batch.path)}"


def row_hash(db: duck.Connection, rows: str) -> str:
    """SQL for a hash of a row. The order of the columns, and any that are NULL, do not count."""
    names = sorted(set(db.sql(rows).columns) - {DELETED})
    values = (f"{duck.literal(f'{name}=')} || {duck.name(name)}::TEXT" for name in names)
    # DuckDB's own hash() is quicker, but some small edits leave it the same.
    return f"(md5_number(concat_ws(chr(0), {', '.join(values)})) >> 64)::UBIGINT"


@dataclass(frozen=True)
class Reading:
    """How to read batches that a fetch adds by itself, and not through `Changes.store()`."""

    # A batch's rows, with the key and the columns that they had when they were compared.
    rows: Callable[[Batch], str] = parquet_rows
    # Whatever else decides those rows. A change makes the ledger again.
    version: object = None
    # Columns to keep beside each key, at their last value that was not NULL.
    kept: Sequence[str] = ()


class Changes:
    """Compares rows just read with the `batches`. Make a new one after adding a batch.

    No two rows of one read may have the same key, and the key's types may change only with a
    complete batch or with the version of the `reading`.
    """

    def __init__(
        self,
        db: duck.Connection,
        batches: Batches,
        key: Sequence[str],
        reading: Reading | None = None,
    ) -> None:
        self._db, self._batches, self._key = db, batches, tuple(key)
        self._reading, self._is_own_format = reading or Reading(), reading is not None
        self._kept = "".join(f", {duck.name(name)}" for name in self._reading.kept)
        self._slots = [f"_key{nth}" for nth in range(len(key))]
        self._keys = ", ".join(self._slots)

    @functools.cached_property
    def is_first(self) -> bool:
        """Whether there are no sound batches with this key, so that all must be read."""
        last = self._batches.last()
        if last is None or self._is_own_format:
            return last is None
        return last.key != self._key or self._has_gap(last)

    @property
    def known_keys(self) -> str:
        """The keys that the source had, as far as the batches know, with the kept columns."""
        pairs = zip(self._slots, self._key, strict=True)
        named = ", ".join(f"{slot} AS {duck.name(name)}" for slot, name in pairs)
        return f"SELECT {named}{self._kept} FROM ({self._ledger})"

    def count(self) -> int:
        return self._count(self._ledger)

    def changed(self, rows: str) -> str:
        """Those of `rows` that are new, or differ from the last that was stored for their key."""
        same = " AND ".join(f"r.{s} IS NOT DISTINCT FROM l.{s}" for s in [*self._slots, "_hash"])
        hashed = (
            f"SELECT *, {self._key_in_slots}, {row_hash(self._db, rows)} AS _hash FROM ({rows})"
        )
        return f"""
            SELECT * EXCLUDE ({self._keys}, _hash) FROM ({hashed}) r
            ANTI JOIN ({self._ledger}) l ON {same}"""

    def unknown(self, rows: str) -> str:
        """Those of `rows` whose key the batches lack."""
        return f"""
            SELECT * EXCLUDE ({self._keys}) FROM (SELECT *, {self._key_in_slots} FROM ({rows}))
            ANTI JOIN ({self._ledger}) USING ({self._keys})"""

    def deleted(self, present: str, among: str = "true") -> str:
        """A row with its key and `_deleted` for each known key that `present` lacks.

        If that has only some of the source's keys, `among` is the condition that picked them.
        """
        names = list(map(duck.name, self._key))
        return f"""
            SELECT {", ".join(names)}, true AS {DELETED}
            FROM (FROM ({self.known_keys}) WHERE {among})
            ANTI JOIN ({present}) USING ({", ".join(names)})
            WHERE {" AND ".join(f"{name} IS NOT NULL" for name in names)}"""

    def store(
        self, rows: str, cursor: dict[str, Any], present: str | None = None, among: str = "true"
    ) -> Batch | None:
        """Add a Parquet batch of the changed `rows` and the deletions, if there are any.

        `present` has every key that the source holds: `rows` itself after a complete read, or None
        if they are not known. See `deleted()` for `among`. The first read must be complete, and
        is stored whole.
        """
        is_first = self.is_first
        if not is_first:
            rows = self.changed(rows)
            if present:
                rows = f"({rows}) UNION ALL BY NAME ({self.deleted(present, among)})"
        draft = duck.literal(str(self._batches.draft))
        options = "FORMAT parquet, ROW_GROUP_SIZE 30000, USE_TMP_FILE false"
        [(count,)] = self._db.execute(f"COPY ({rows}) TO {draft} ({options})").fetchall()
        if not (count or is_first):
            self._batches.draft.unlink()
            return None
        return self._batches.add(cursor, complete=is_first, key=self._key)

    # The ledger

    @functools.cached_property
    def _ledger(self) -> str:
        last = self._batches.last()
        if last is None or self.is_first:
            names = [*self._slots, *map(duck.name, self._reading.kept)]
            blank = "".join(f"NULL AS {name}, " for name in names)
            return f"SELECT {blank}0::UBIGINT AS _hash WHERE false"
        path = self._path(last)
        if not self._is_readable(path):
            self._write(self._entries_up_to(last), path)
        return f"SELECT * FROM {duck.parquet(path)}"

    def _path(self, batch: Batch) -> Path:
        folder = data_dir() / "state/ledgers" / digest(self._batches.key)
        own = [self._key, self._reading.kept, self._reading.version] if self._is_own_format else []
        return folder / f"{digest([FORMAT, batch.digest, *own])}.parquet"

    def _is_readable(self, path: Path) -> bool:
        import duckdb

        try:
            return path.exists() and self._count(f"FROM {duck.parquet(path)}") >= 0
        except duckdb.Error:
            return False

    def _has_gap(self, last: Batch) -> bool:
        """Whether the changes in some batch are lost to the ledger, or to the table."""
        start, later, has_ledger = self._since_last_ledger(last)
        unread = later if has_ledger else [start, *later]
        lost = [batch for batch in unread if file_digest(batch.path) != batch.sha256]
        if number := max(self._batches.skipped(), default=0):
            following = (self._batches[n] for n in range(number + 1, last.number + 1))
            lost += [] if any(batch.complete for batch in following) else [self._batches[number]]
        if lost:
            shown = disk.shown(lost[0].path)
            log.warning("%s is damaged or skipped, so the whole source is stored again.", shown)
        return bool(lost)

    def _since_last_ledger(self, last: Batch) -> tuple[Batch, list[Batch], bool]:
        """The newest batch that has a ledger or is complete, those after it, and which it is."""
        start, later = last, []
        while not (has_ledger := self._is_readable(self._path(start))):
            if start.complete or start.number == 1:
                break
            if (earlier := self._batches[start.number - 1]).key != last.key:
                break
            later.append(start)
            start = earlier
        return start, later, has_ledger

    def _entries_up_to(self, last: Batch) -> str:
        """Those of the newest ledger or complete batch, with the batches after it applied."""
        start, later, has_ledger = self._since_last_ledger(last)
        picked = f"SELECT {self._keys}, _hash{self._kept} FROM"
        if has_ledger:
            entries = f"{picked} {duck.parquet(self._path(start))}"
        else:
            entries = f"{picked} ({self._entries(start)}) WHERE NOT _is_gone"
        if not later:
            return entries
        self._db.execute(
            "CREATE OR REPLACE TEMP TABLE later_entries AS " + self._entries(later.pop())
        )
        # One at a time: a union of thousands of batches would be too deep a query.
        for batch in later:
            self._db.execute(f"INSERT INTO later_entries {self._entries(batch)}")
        if self._kept:
            self._db.execute(f"""
                INSERT INTO later_entries
                SELECT *, true, 0 FROM ({entries}) SEMI JOIN later_entries USING ({self._keys})""")
        names = map(duck.name, self._reading.kept)
        last_values = "".join(f", arg_max({name}, _batch) OVER same_key" for name in names)
        return f"""
            FROM ({entries}) ANTI JOIN later_entries USING ({self._keys})
            UNION ALL
            SELECT {self._keys}, _hash{last_values} FROM later_entries
            WINDOW same_key AS (PARTITION BY {self._keys})
            QUALIFY _batch = max(_batch) OVER same_key AND NOT _is_gone"""

    def _entries(self, batch: Batch) -> str:
        rows = self._reading.rows(batch)
        is_gone = f"{DELETED} IS TRUE" if DELETED in self._db.sql(rows).columns else "false"
        return f"""
            SELECT {self._key_in_slots}, {row_hash(self._db, rows)} AS _hash{self._kept},
                   {is_gone} AS _is_gone, {batch.number} AS _batch
            FROM ({rows})"""

    def _write(self, entries: str, path: Path) -> None:
        disk.make_folder(path.parent)
        draft = disk.draft_of(path)
        target = f"{duck.literal(str(draft))} (FORMAT parquet, USE_TMP_FILE false)"
        self._db.execute(f"COPY ({entries}) TO {target}")
        disk.flush(draft)
        draft.replace(path)
        for older in set(path.parent.iterdir()) - {path}:
            older.unlink()

    @property
    def _key_in_slots(self) -> str:
        pairs = zip(self._key, self._slots, strict=True)
        return ", ".join(f"{duck.name(name)} AS {slot}" for name, slot in pairs)

    def _count(self, rows: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM ({rows})").fetchall()[0][0])
