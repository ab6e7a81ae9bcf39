"""Finds what has changed in a source with a key, so that only the changes are stored.

New rows are compared with the *ledger*: a Parquet file in state/ that lists each stored key with a
hash of its last row. The ledger is computed from the batches alone, and is named after the last
batch that it covers. So a kill cannot leave it wrong, and it may be deleted at any time.

Rows are passed and returned as DuckDB SELECT statements.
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
    """Return SQL for the hash of a row. It ignores NULL values and the order of the columns."""
    names = sorted(set(db.sql(rows).columns) - {DELETED})
    values = (f"{duck.literal(f'{name}=')} || {duck.name(name)}::TEXT" for name in names)
    # DuckDB's own hash() is quicker, but some small edits leave it the same.
    return f"(md5_number(concat_ws(chr(0), {', '.join(values)})) >> 64)::UBIGINT"


@dataclass(frozen=True)
class BatchFormat:
    """How to read batches that a fetch writes itself, without `Changes.store()`."""

    # Returns a SELECT of a batch's rows, with the columns on which they were compared.
    rows: Callable[[Batch], str] = parquet_rows
    # Anything else that `rows` depends on. The ledger is rebuilt when it changes.
    version: object = None
    # Columns to keep beside each key, at their last value that was not NULL.
    kept: Sequence[str] = ()


class Changes:
    """Compares newly read rows with the stored batches. Make a new instance after adding a batch.

    The rows of one read must have distinct keys. The key's types may change only with a complete
    batch, or with the version of the `batch_format`.
    """

    def __init__(
        self,
        db: duck.Connection,
        batches: Batches,
        key: Sequence[str],
        batch_format: BatchFormat | None = None,
    ) -> None:
        self._db, self._batches, self._key = db, batches, tuple(key)
        self._format = batch_format or BatchFormat()
        self._is_custom_format = batch_format is not None
        self._kept = "".join(f", {duck.name(name)}" for name in self._format.kept)
        # The ledger has its own names for the key's columns, so that none clashes with `_hash`.
        self._aliases = [f"_key{nth}" for nth in range(len(key))]
        self._keys = ", ".join(self._aliases)

    @functools.cached_property
    def is_first(self) -> bool:
        """Whether the whole source has to be read, because no usable batch has this key."""
        last = self._batches.last()
        if last is None or self._is_custom_format:
            return last is None
        return last.key != self._key or self._has_gap(last)

    @property
    def known_keys(self) -> str:
        """A SELECT of the stored keys that are not deleted, with the `kept` columns."""
        pairs = zip(self._aliases, self._key, strict=True)
        named = ", ".join(f"{alias} AS {duck.name(name)}" for alias, name in pairs)
        return f"SELECT {named}{self._kept} FROM ({self._ledger})"

    def count(self) -> int:
        return self._count(self._ledger)

    def changed(self, rows: str) -> str:
        """Select the `rows` that are new, or differ from the last row stored for their key."""
        same = " AND ".join(f"r.{s} IS NOT DISTINCT FROM l.{s}" for s in [*self._aliases, "_hash"])
        hashed = f"SELECT *, {self._aliased_key}, {row_hash(self._db, rows)} AS _hash FROM ({rows})"
        return f"""
            SELECT * EXCLUDE ({self._keys}, _hash) FROM ({hashed}) r
            ANTI JOIN ({self._ledger}) l ON {same}"""

    def unknown(self, rows: str) -> str:
        """Select the `rows` whose key is not stored."""
        return f"""
            SELECT * EXCLUDE ({self._keys}) FROM (SELECT *, {self._aliased_key} FROM ({rows}))
            ANTI JOIN ({self._ledger}) USING ({self._keys})"""

    def deleted(self, present: str, among: str = "true") -> str:
        """Select a deletion, which is a key and `_deleted`, for each stored key not in `present`.

        If `present` covers only some of the source's keys, `among` is the condition that selected
        them.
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

        `present` selects every key that the source holds. Pass `rows` itself after a complete read,
        or None if the keys are not known. See `deleted()` for `among`. The first read must be
        complete, and is stored whole.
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
        """A SELECT of the ledger. Its file is brought up to date first."""
        last = self._batches.last()
        if last is None or self.is_first:
            names = [*self._aliases, *map(duck.name, self._format.kept)]
            blank = "".join(f"NULL AS {name}, " for name in names)
            return f"SELECT {blank}0::UBIGINT AS _hash WHERE false"
        path = self._path(last)
        if not self._is_readable(path):
            self._write(self._ledger_rows_up_to(last), path)
        return f"SELECT * FROM {duck.parquet(path)}"

    def _path(self, batch: Batch) -> Path:
        folder = data_dir() / "state/ledgers" / digest(self._batches.key)
        inputs: list[object] = [FORMAT, batch.digest]
        if self._is_custom_format:
            inputs += [self._key, self._format.kept, self._format.version]
        return folder / f"{digest(inputs)}.parquet"

    def _is_readable(self, path: Path) -> bool:
        import duckdb

        try:
            return path.exists() and self._count(f"FROM {duck.parquet(path)}") >= 0
        except duckdb.Error:
            return False

    def _has_gap(self, last: Batch) -> bool:
        """Whether a batch that the ledger or the table needs is damaged or skipped."""
        start, later, has_ledger = self._since_last_ledger(last)
        unread = later if has_ledger else [start, *later]
        lost = [batch for batch in unread if file_digest(batch.path) != batch.sha256]
        skipped = max(self._batches.skipped(), default=0)
        if skipped and not any(batch.complete for batch in self._batches.after(skipped)):
            lost.append(self._batches[skipped])
        if lost:
            shown = disk.shown(lost[0].path)
            log.warning("%s is damaged or skipped, so the whole source is stored again.", shown)
        return bool(lost)

    def _since_last_ledger(self, last: Batch) -> tuple[Batch, list[Batch], bool]:
        """Find the newest batch that has a ledger or is complete.

        Returns that batch, the batches after it (newest first), and whether it has a ledger.
        """
        start, later = last, []
        while not (has_ledger := self._is_readable(self._path(start))):
            if start.complete or start.number == 1:
                break
            if (earlier := self._batches[start.number - 1]).key != last.key:
                break
            later.append(start)
            start = earlier
        return start, later, has_ledger

    def _ledger_rows_up_to(self, last: Batch) -> str:
        """Select the newest ledger or complete batch, with the later batches applied to it."""
        start, later, has_ledger = self._since_last_ledger(last)
        picked = f"SELECT {self._keys}, _hash{self._kept} FROM"
        if has_ledger:
            entries = f"{picked} {duck.parquet(self._path(start))}"
        else:
            entries = f"{picked} ({self._ledger_rows(start)}) WHERE NOT _is_gone"
        if not later:
            return entries
        self._db.execute(
            "CREATE OR REPLACE TEMP TABLE later_entries AS " + self._ledger_rows(later.pop())
        )
        # One at a time: a union of thousands of batches would be too deep a query.
        for batch in later:
            self._db.execute(f"INSERT INTO later_entries {self._ledger_rows(batch)}")
        if self._kept:
            self._db.execute(f"""
                INSERT INTO later_entries
                SELECT *, true, 0 FROM ({entries}) SEMI JOIN later_entries USING ({self._keys})""")
        names = map(duck.name, self._format.kept)
        last_values = "".join(f", arg_max({name}, _batch) OVER same_key" for name in names)
        return f"""
            FROM ({entries}) ANTI JOIN later_entries USING ({self._keys})
            UNION ALL
            SELECT {self._keys}, _hash{last_values} FROM later_entries
            WINDOW same_key AS (PARTITION BY {self._keys})
            QUALIFY _batch = max(_batch) OVER same_key AND NOT _is_gone"""

    def _ledger_rows(self, batch: Batch) -> str:
        rows = self._format.rows(batch)
        is_gone = f"{DELETED} IS TRUE" if DELETED in self._db.sql(rows).columns else "false"
        return f"""
            SELECT {self._aliased_key}, {row_hash(self._db, rows)} AS _hash{self._kept},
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
    def _aliased_key(self) -> str:
        pairs = zip(self._key, self._aliases, strict=True)
        return ", ".join(f"{duck.name(name)} AS {alias}" for name, alias in pairs)

    def _count(self, rows: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM ({rows})").fetchall()[0][0])
