"""DuckDB: one file, changed in place under a lock on a side file, through short connections."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etl.core import disk, duck
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.warehouse.base import Load, Receipts, Warehouse, partition_key
from etl.warehouse.rows import Rows, Schema, added_columns

if TYPE_CHECKING:
    import pyarrow
    from duckdb import DuckDBPyConnection

_OWN_TABLES = "duckdb_tables() WHERE database_name = current_database() AND schema_name = 'main'"


class DuckDB(Warehouse):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.path = Path(url.partition("://")[2].removeprefix("/")).expanduser().absolute()

    def __str__(self) -> str:
        return disk.shown(self.path)

    def load(self, load: Load) -> int:
        table = duck.name(load.table)
        within = " AND ".join(
            [f"t.{duck.name(k)} = {duck.literal(v)}" for k, v in load.partition.items()] or ["true"]
        )
        with self._connect(load.scratch) as db:
            rows, schema = load.rows.portable(db, load.partition)
            db.begin()
            table_id = self._prepare(db, load, schema)
            if load.mode == "replace":
                db.execute(f"DELETE FROM {table} t WHERE {within}")
            elif load.mode == "merge":
                same = " AND ".join(f"t.{key} = s.{key}" for key in map(duck.name, load.key))
                for gone in filter(None, [load.deletions, rows]):
                    db.execute(
                        f"DELETE FROM {table} t USING (\n{gone.sql}\n) s WHERE {within} AND {same}"
                    )
            [(written,)] = db.execute(f"INSERT INTO {table} BY NAME {rows.sql}").fetchall()
            [(held,)] = db.execute(f"SELECT count(*) FROM {table} t WHERE {within}").fetchall()
            partition = partition_key(load.partition)
            stale = f"table_id <> '{table_id}' OR partition_key = {duck.literal(partition)}"
            db.execute(f"DELETE FROM _etl_loads WHERE table_name = '{load.table}' AND ({stale})")
            receipt = (load.table, table_id, partition, load.receipt_json(held))
            db.execute(f"INSERT INTO _etl_loads VALUES ({', '.join(map(duck.literal, receipt))})")
            db.commit()
        return int(written)

    def _prepare(self, db: "DuckDBPyConnection", load: Load, schema: Schema) -> str:
        """Create or widen the table, and return the id in its comment, which receipts name."""
        table = duck.name(load.table)
        db.execute(
            "CREATE TABLE IF NOT EXISTS _etl_loads "
            "(table_name VARCHAR, table_id VARCHAR, partition_key VARCHAR, receipt VARCHAR)"
        )
        found = db.execute(
            f"SELECT coalesce(comment, '') FROM {_OWN_TABLES} "
            f"AND lower(table_name) = '{load.table}'"
        ).fetchone()
        if found and not found[0].startswith("etl:"):
            raise EtlError(f"{self} has a table {load.table} that etl did not create. Rename it.")
        if found and (load.partition or load.mode != "replace"):
            for column, kind in added_columns(load.table, _columns(db, load.table), schema).items():
                db.execute(f"ALTER TABLE {table} ADD COLUMN {duck.name(column)} {kind}")
            return str(found[0])
        table_id = f"etl:{uuid.uuid4().hex}"
        columns = ", ".join(f"{duck.name(column)} {kind}" for column, kind in schema.items())
        db.execute(f"CREATE OR REPLACE TABLE {table} ({columns})")
        db.execute(f"COMMENT ON TABLE {table} IS '{table_id}'")
        return table_id

    def receipts(self) -> Receipts:
        if not self.path.exists():
            return {}
        with self._connect() as db:
            if not _columns(db, "_etl_loads"):
                return {}
            rows = db.execute(
                "SELECT table_name, partition_key, receipt FROM _etl_loads "
                f"WHERE (table_name, table_id) IN (SELECT table_name, comment FROM {_OWN_TABLES})"
            ).fetchall()
        parsed = {(table, key): Receipt.from_json(text, table) for table, key, text in rows}
        return {place: receipt for place, receipt in parsed.items() if receipt}

    def forget(self, table: str, partition: str) -> None:
        with tempfile.TemporaryDirectory() as scratch, self._connect(Path(scratch)) as db:
            db.execute(
                "DELETE FROM _etl_loads WHERE table_name = ? AND partition_key = ?",
                [table, partition],
            )

    def columns(self, table: str) -> Schema:
        if not self.path.exists():
            return {}
        with self._connect() as db:
            return _columns(db, table)

    def query(self, sql: str, values: Mapping[str, Any] | None = None) -> "pyarrow.Table":
        if not self.path.exists():
            raise EtlError(f"There is no {self} yet. Run a pipeline that loads a table first.")
        with self._connect() as db:
            return db.sql(sql, params=dict(values or {})).to_arrow_table()

    def matching(self, table: str, keys: Rows, scratch: Path) -> Rows:
        copy = scratch / f"{uuid.uuid4().hex}.parquet"
        with self._connect() as db:
            db.execute(
                f"COPY (SELECT * FROM {duck.name(table)} NATURAL SEMI JOIN (\n{keys.sql}\n)) "
                f"TO {duck.literal(str(copy))}"
            )
        return Rows.parquet(copy)

    @contextlib.contextmanager
    def _connect(self, scratch: Path | None = None) -> Iterator["DuckDBPyConnection"]:
        """Read-only, unless there is a scratch folder to spill to."""
        import filelock

        with (
            filelock.FileLock(f"{self.path}.lock"),
            duck.connect(scratch, self.path, read_only=scratch is None) as db,
        ):
            yield db


def _columns(db: "DuckDBPyConnection", table: str) -> Schema:
    rows = db.execute(
        "SELECT column_name, data_type FROM duckdb_columns() "
        "WHERE database_name = current_database() AND schema_name = 'main' "
        f"AND table_name = {duck.literal(table)} ORDER BY column_index"
    )
    return dict(rows.fetchall())
