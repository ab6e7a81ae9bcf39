"""Keeps in the raw layer the rows that a load merges, unless they come from batches.

A file with the last week's rows replaces itself every day, and its table keeps all the weeks. Each
merge is therefore kept as a Parquet batch, and the table can be rebuilt from those.
"""

from dataclasses import replace
from pathlib import Path

from etl.core import duck
from etl.core.digests import digest
from etl.core.receipt import Receipt
from etl.sources.rows import Rows
from etl.sources.tables import DELETED
from etl.storage import disk
from etl.storage.batches import Batches
from etl.warehouse import origin
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.portable import portable
from etl.warehouse.prepared_load import Load, partition_key
from etl.warehouse.table import Table


class MergeLog:
    """The merges into one table or partition, as batches in the raw layer."""

    def __init__(self, table: Table) -> None:
        part = digest(partition_key(table.values))[:12] if table.values else "all"
        key = f"raw/{table.warehouse.pipeline}/_merges/{table.name}/{part}"
        self.batches = Batches(key, ".parquet")
        self._table = table
        self._pending: tuple[Rows, str, bool] | None = None

    def adopt(self, last: Receipt | None, scratch: Path) -> bool:
        """If the table holds merges that the log lacks, log its rows first and return True."""
        applied = last.stored.get("origin", {}).get("batches", {}) if last else {}
        if not last or (self.batches.key in applied and not origin.batches_lacking(last)):
            return False
        self._keep(self._table.copy(scratch), "", scratch, complete=True)
        return True

    def resolve(self, load: Load, follows: Receipt | None) -> Load:
        """The change that makes the table hold all merges so far, and then this one."""
        is_complete = load.mode == "replace"
        new = _as_batch(load)
        with duck.connect(load.scratch, shared=True) as engine:
            rows = portable(new, engine)
            content = digest(
                [rows.columns, vars(ContentSummary.of(engine, rows.subquery, rows.columns))]
            )
        last = self.batches.last()
        is_known = last and (last.cursor["content"], last.complete) == (content, is_complete)
        self._pending = None if is_known else (new, content, is_complete)
        applied = follows.stored.get("origin", {}).get("batches", {}) if follows else {}
        if is_complete or (last and applied.get(self.batches.key) == [last.number, last.digest]):
            return load if is_complete else replace(load, follows=follows)
        earlier = self.batches.after()
        start = max((place for place, batch in enumerate(earlier) if batch.complete), default=0)
        everything = _replayed([batch.path for batch in earlier[start:]], new, load)
        with duck.connect(load.scratch, shared=True) as engine:
            stored = portable(everything, engine).stored(engine, load.scratch)
        return replace(load, mode="replace", rows=stored, deletions=None)

    def commit(self, scratch: Path) -> None:
        """Log the resolved merge. Call this after the guards, and before the table commits."""
        if self._pending:
            rows, content, is_complete = self._pending
            self._keep(rows, content, scratch, complete=is_complete)

    def _keep(self, rows: Rows, content: str, scratch: Path, *, complete: bool) -> None:
        draft = self.batches.draft
        with (
            disk.workspace(self.batches.key, [draft]),
            duck.connect(scratch, shared=True) as engine,
        ):
            options = "FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false"
            copy = portable(rows, engine).subquery
            engine.execute(f"COPY {copy} TO {duck.literal(str(draft))} ({options})")
            self.batches.add({"content": content}, complete=complete)


def _as_batch(load: Load) -> Rows:
    rows = f"SELECT *, false AS {DELETED} FROM {load.rows.subquery}"
    if load.deletions:
        keys = duck.names(name for name in load.key if name not in load.partition)
        gone = f"SELECT {keys}, true AS {DELETED} FROM {load.deletions.subquery}"
        rows += f" UNION ALL BY NAME {gone}"
    return Rows(rows)


def _replayed(paths: list[Path], new: Rows, load: Load) -> Rows:
    """Each key's last row. Within a merge, a row comes after a deletion of its key."""
    versions = f"SELECT *, {len(paths)} AS _etl_batch FROM {new.subquery}"
    if paths:
        earlier = f"SELECT *, file_index AS _etl_batch FROM {duck.parquet(*paths)}"
        versions = f"{earlier} UNION ALL BY NAME {versions}"
    keys = duck.names(name for name in load.key if name not in load.partition)
    order = f"PARTITION BY {keys} ORDER BY _etl_batch DESC, {DELETED} IS TRUE"
    return Rows(f"""
        SELECT * EXCLUDE (_etl_batch, {DELETED}) FROM ({versions})
        QUALIFY row_number() OVER ({order}) = 1 AND {DELETED} IS NOT TRUE""")
