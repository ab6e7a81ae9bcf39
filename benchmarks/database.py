"""An invented table of orders into DuckDB: beside dlt, after a small change, and at 10M rows."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb

from benchmarks.measure import Bench, Job, luigi
from tests.support.databases import MariaDB, Postgres, Server

ROWS, CHANGED, LARGE = 1_000_000, 1_000, 10_000_000
DLT = [
    "dlt[duckdb,parquet,sqlalchemy]==1.31.0",
    "connectorx",
    "pandas",
    "psycopg2-binary",
    "pymysql",
]

PIPELINE = """
import os

import etl


class FetchOrders(etl.DatabaseFetch):
    source_table = "orders"

    def address(self):
        return os.environ["SOURCE"]


class LoadOrders(etl.LoadTask):
    def requires(self):
        return FetchOrders()

    def output(self):
        return self.table("orders")
"""
TABLE = """
    CREATE TABLE orders (
        id bigint PRIMARY KEY, customer_id int, status varchar(20), total decimal(12,2),
        weight double precision, is_gift boolean, ordered_on date, updated_at {time},
        email varchar(80), note text
    )"""
VALUES = """
    INSERT INTO orders SELECT
        n, n * 31 % 50021, CASE n % 3 WHEN 0 THEN 'open' WHEN 1 THEN 'paid' ELSE 'shipped' END,
        n * 37 % 100003 / 100.0, n % 9973 / 8.0, n % 7 = 0, {day}, {time},
        concat('customer', n * 31 % 50021, '@example.com'),
        CASE WHEN n % 10 > 0 THEN concat('Invented note ', md5(concat(n))) END
    FROM {numbers}"""
CHECKSUM = "SELECT count(*), sum(id), sum(total), sum(length(note)) FROM {}"

_folders = itertools.count()


class Orders:
    """The table, in a database of its own."""

    def __init__(self, bench: Bench, server: Server, rows: int) -> None:
        self.bench, self.server, self.rows = bench, server, rows
        self.url = server.new_database()
        if isinstance(server, Postgres):
            self.execute(TABLE.format(time="timestamp"))
            day, time = (
                "date '2024-01-01' + (n % 700)::int",
                "'2024-01-01'::date + n * interval '1s'",
            )
            numbers = f"generate_series(1, {rows}::bigint) n"
            self.execute(VALUES.format(day=day, time=time, numbers=numbers))
            self.execute("VACUUM ANALYZE orders")
        else:
            self.execute(TABLE.format(time="datetime"))
            day, time = "'2024-01-01' + INTERVAL n % 700 DAY", "'2024-01-01' + INTERVAL n SECOND"
            numbers = f"(SELECT seq AS n FROM seq_1_to_{rows}) s"
            self.execute(VALUES.format(day=day, time=time, numbers=numbers))
        self.checksum = self.execute(CHECKSUM.format("orders"))

    def execute(self, sql: str) -> list[tuple[object, ...]]:
        return list(self.server.execute(sql, self.url.rpartition("/")[2]))

    def require_copy(self, database: Path, table: str) -> None:
        with duckdb.connect(database, read_only=True) as db:
            if (found := db.execute(CHECKSUM.format(table)).fetchall()) != self.checksum:
                raise RuntimeError(f"{database} has {found}, and the source {self.checksum}")

    def full_copy(self) -> Job:
        folder = self.bench.folder / f"data{next(_folders)}"
        return Job(
            luigi("orders", "LoadOrders"),
            {"SOURCE": self.url, "ETL_DATA_DIR": folder, "PYTHONPATH": self.bench.folder},
            before=lambda: shutil.rmtree(folder, ignore_errors=True),
            after=lambda: self.require_copy(folder / "warehouse.duckdb", "orders"),
        )

    def changed(self, copy: Job) -> Job:
        """A run after `copy`. Eight in ten changes are updates, one an insert, one a deletion."""
        turns = itertools.count(1)

        def change() -> None:
            turn, step = next(turns), self.rows // CHANGED * 10
            of_turn = f"id <= {self.rows} AND id % {step}"
            self.execute(f"UPDATE orders SET total = total + 1 WHERE {of_turn} BETWEEN 1 AND 8")
            self.execute(
                f"UPDATE orders SET id = id + {turn * self.rows} WHERE {of_turn} = {10 + turn}"
            )
            self.checksum = self.execute(CHECKSUM.format("orders"))

        return replace(copy, before=change)

    def by_dlt(self, backend: str) -> Job:
        folder = self.bench.folder / f"dlt{next(_folders)}"
        script = Path(__file__).with_name("database_dlt.py")
        return Job(
            [self.bench.peer("dlt-database", *DLT), script, self.url, backend, folder],
            before=lambda: shutil.rmtree(folder, ignore_errors=True),
            after=lambda: self.require_copy(folder / "warehouse.duckdb", "shop.orders"),
        )


def run(bench: Bench) -> None:
    (bench.folder / "orders.py").write_text(PIPELINE)
    with Postgres() as server:
        from_postgres(bench, Orders(bench, server, ROWS))
        peak = bench.once(Orders(bench, server, LARGE).full_copy()).peak_mib
        bench.limit(f"{LARGE:,} PostgreSQL rows: peak memory", peak, 1e9 / 2**20)
    with MariaDB() as server:
        orders = Orders(bench, server, ROWS)
        ours, theirs = bench.in_turn(orders.full_copy(), orders.by_dlt("pyarrow"), rounds=1)
        what = f"{ROWS:,} MariaDB rows, beside dlt with pyarrow"
        bench.ratio(what, ours.seconds, theirs.seconds, 0.6)


def from_postgres(bench: Bench, orders: Orders) -> None:
    copy = orders.full_copy()
    ours, with_connectorx = bench.in_turn(copy, orders.by_dlt("connectorx"))
    # dlt's other back ends are several times slower than these two.
    best = min(with_connectorx.seconds, bench.once(orders.by_dlt("pyarrow")).seconds)
    bench.ratio(f"{ROWS:,} PostgreSQL rows, beside dlt's best back end", ours.seconds, best, 1)

    changed, what = orders.changed(copy), f"{CHANGED:,} changes among them, beside our full copy"
    first = bench.once(changed)
    bench.ratio(f"{what}: the first time, which makes the ledger", first.seconds, ours.seconds)
    [later] = bench.in_turn(changed)
    bench.ratio(what, later.seconds, ours.seconds, 0.5)
