"""A generated month of 3M trips into each warehouse, against its own bulk loader and dlt."""

import shutil
import sys
from datetime import date
from pathlib import Path

import etl
from benchmarks.measure import DLT, Bench, Cost, Job, luigi
from etl.core import duck
from etl.demo.server import Server
from etl.taxi.demo import Host, write_trips
from tests.support.databases import MariaDB, Postgres

MONTH = date(2024, 1, 1)
TRIPS = 3_000_000


class Month:
    """A generated file, and the jobs that load it. Each starts empty and has its result checked."""

    def __init__(self, bench: Bench, trips: int) -> None:
        self.bench = bench
        self.path = write_trips(bench.folder / f"{trips}.parquet", "yellow", MONTH, trips)
        self.scan = duck.parquet(self.path)
        with duck.connect() as db:
            self.totals = db.execute(_totals(self.scan)).fetchone()

    def check(self, url: str, table: str) -> None:
        [found] = etl.Warehouse.at(url).query(_totals(table)).to_pylist()
        assert tuple(found.values()) == self.totals, (table, found, self.totals)

    def ours(self, url: str, clear=lambda: None) -> Job:
        """The whole command: it copies the file to the raw layer, verifies, checks and loads it."""
        return Job(
            luigi("etl.taxi", "LoadTrips", "--month", f"{MONTH:%Y-%m}", "--source", self.path),
            {"ETL_WAREHOUSE": url},
            before=lambda: (self.remove("data"), clear()),
            after=lambda: self.check(url, "taxi_trips"),
        )

    def create_table_as(self) -> Job:
        file = self.bench.folder / "bare.duckdb"
        create = f"CREATE TABLE bare AS FROM {self.scan}"
        return Job(
            [sys.executable, "-c", f"import duckdb; duckdb.connect('{file}').execute({create!r})"],
            before=lambda: file.unlink(missing_ok=True),
            after=lambda: self.check(f"duckdb:///{file}", "bare"),
        )

    def dlt(self, url: str, clear) -> Job:
        script = Path(__file__).with_name("taxi_dlt.py")
        return Job(
            [self.bench.peer("dlt", *DLT), "-P", script, url, self.path],
            before=lambda: (self.remove("dlt"), clear()),
            after=lambda: self.check(url, "peer.trips"),
        )

    def ready_csv(self, timestamp: str, null: str) -> tuple[Path, str]:
        """The file's own columns as CSV, and the statement that creates a table for them."""
        path = self.bench.folder / "ready.csv"
        with duck.connect() as db:
            db.execute(f"COPY (FROM {self.scan}) TO '{path}' (HEADER false, NULLSTR '{null}')")
            found = db.execute(f"DESCRIBE FROM {self.scan}").fetchall()
        types = {"DOUBLE": "DECIMAL(12,2)", "VARCHAR": "TEXT", "TIMESTAMP": timestamp}
        columns = ", ".join(f"{name} {types.get(kind, kind)}" for name, kind, *_ in found)
        return path, f"CREATE TABLE bare ({columns})"

    def remove(self, name: str) -> None:
        shutil.rmtree(self.bench.folder / name, ignore_errors=True)


def _totals(table: str) -> str:
    return f"SELECT count(*) AS n, sum(CAST(total_amount AS DECIMAL(12,2))) AS s FROM {table}"


def run(bench: Bench) -> None:
    month = Month(bench, TRIPS)
    tenfold(bench, on_duckdb(bench, month))
    on_postgres(bench, month)
    on_mariadb(bench, month)
    nothing_to_do(bench)


def on_duckdb(bench: Bench, month: Month) -> Cost:
    ours, theirs = bench.in_turn(month.ours(_duckdb(bench)), month.create_table_as(), rounds=5)
    bench.ratio("3M trips into DuckDB, to `CREATE TABLE AS`", ours.seconds, theirs.seconds, 1.6)
    bench.limit("Peak memory, DuckDB", ours.peak_mib, 1e9 / 2**20)
    return ours


def _duckdb(bench: Bench) -> str:
    return f"duckdb:///{bench.folder}/data/warehouse.duckdb"


def tenfold(bench: Bench, small: Cost) -> None:
    month = Month(bench, 10 * TRIPS)
    large, bare = bench.in_turn(month.ours(_duckdb(bench)), month.create_table_as(), rounds=1)
    bench.ratio("30M trips into DuckDB, to `CREATE TABLE AS`", large.seconds, bare.seconds, 1.2)
    bench.ratio("30M trips into DuckDB, per 3M, to 3M", large.seconds / 10, small.seconds, 1.3)
    bench.limit("Peak memory, 30M trips", large.peak_mib, 1.5e9 / 2**20)


def on_postgres(bench: Bench, month: Month) -> None:
    path, create = month.ready_csv("TIMESTAMP", "")
    with Postgres(durable=True) as server:

        def clear() -> None:
            server.execute("DROP DATABASE IF EXISTS bench WITH (FORCE)")
            server.execute("CREATE DATABASE bench")
            server.execute("CHECKPOINT")

        url = server.url("bench")
        bare = Job(
            [*server.client("bench"), "-c", create, "-c", rf"\copy bare FROM '{path}' CSV"],
            before=clear,
            after=lambda: month.check(url, "bare"),
        )
        ours, theirs, dlt = bench.in_turn(month.ours(url, clear), bare, month.dlt(url, clear))
    bench.ratio(r"3M trips into PostgreSQL, to `psql \copy`", ours.seconds, theirs.seconds, 0.85)
    bench.ratio("The same, to dlt with ADBC", ours.seconds, dlt.seconds, 1.0)
    bench.limit("Peak memory, PostgreSQL", ours.peak_mib, 1e9 / 2**20)


def on_mariadb(bench: Bench, month: Month) -> None:
    path, create = month.ready_csv("DATETIME(6)", r"\N")
    with MariaDB(durable=True) as server:

        def clear() -> None:
            for database in ("bench", "peer"):
                server.execute(f"DROP DATABASE IF EXISTS {database}")
            server.execute("CREATE DATABASE bench")

        url = server.url("bench")
        load = f"LOAD DATA LOCAL INFILE '{path}' INTO TABLE bare FIELDS TERMINATED BY ','"
        bare = Job(
            [*server.client("bench"), "-e", f"{create}; {load}"],
            before=clear,
            after=lambda: month.check(url, "bare"),
        )
        ours, theirs = bench.in_turn(month.ours(url, clear), bare, rounds=2)
        bench.ratio("3M trips into MariaDB, to `LOAD DATA`", ours.seconds, theirs.seconds, 1.25)
        bench.limit("Peak memory, MariaDB", ours.peak_mib, 1e9 / 2**20)
        dlt = bench.once(month.dlt(url, clear))
    bench.ratio("The same, to dlt with SQLAlchemy", ours.seconds, dlt.seconds, 1 / 5)


def nothing_to_do(bench: Bench) -> None:
    (bench.folder / "tlc").mkdir()
    with Server(Host(bench.folder / "tlc", trips=500)) as server:
        report = Job(
            luigi("etl.taxi", "TaxiReport", "--start", "2014-01", "--end", "2023-12"),
            {"ETL_DATA_DIR": "decade", "ETL_TAXI__URL": server.url, "no_proxy": "127.0.0.1"},
        )
        bench.once(report)
        warehouse = bench.folder / "decade/warehouse.duckdb"
        written = warehouse.stat().st_mtime_ns
        importing = Job([sys.executable, "-c", "import luigi"])
        ours, theirs = bench.in_turn(report, importing, rounds=9)
    assert (len(server.requests), warehouse.stat().st_mtime_ns) == (121, written)
    bench.ratio("Nothing to do in 120 months, to `import luigi`", ours.seconds, theirs.seconds, 4)
