"""Invented records from an API on loopback into DuckDB, beside dlt's `rest_api` source."""

import itertools
import json
import random
from pathlib import Path

from benchmarks.measure import DLT, Bench, Job, luigi
from etl import duck
from etl.demo.server import Request, Response, Server

RECORDS, PAGE = 200_000, 1_000


def run(bench: Bench) -> None:
    python, here = bench.peer("dlt-duckdb", DLT[0], "duckdb"), Path(__file__).parent
    pages = [page(start) for start in range(0, RECORDS, PAGE)]
    runs = itertools.count()

    def answer(request: Request) -> Response:
        return Response(pages[int(request.query.get("page", 0))])

    def ours() -> Job:
        folder = bench.folder / f"etl-{next(runs)}"
        env = {"ETL_DATA_DIR": folder, "ETL_SHOP__URL": server.url, "PYTHONPATH": here / "rivals"}
        database = folder / "warehouse.duckdb"
        return Job(luigi("api_in_etl", "LoadOrders"), env, after=lambda: require(database, "main"))

    def theirs() -> Job:
        database = bench.folder / f"dlt_{next(runs)}.duckdb"
        argv = [python, here / "api_dlt.py", server.url, database]
        return Job(argv, after=lambda: require(database, "shop"))

    with Server(answer) as server:
        # Each needs an empty database, and dlt is too slow to run three times.
        first, peer, second = (bench.once(job()) for job in (ours, theirs, ours))
    seconds = (first.seconds + second.seconds) / 2
    bench.ratio(f"{RECORDS:,} records, API to DuckDB, beside dlt", seconds, peer.seconds, 1 / 3)


def page(start: int) -> bytes:
    dice = random.Random(start)
    records = [
        {
            "id": number,
            "updated_at": f"2026-01-{1 + number % 28:02}T{number % 24:02}:{number % 60:02}:00Z",
            "status": dice.choice(["open", "paid", "shipped"]),
            "total": dice.randrange(100_000) / 100,
            "quantity": dice.randrange(1, 10),
            "is_gift": dice.random() < 0.1,
            "email": f"customer{dice.randrange(50_000)}@example.com",
            "note": dice.choice([None, "Leave it with the neighbour"]),
            "address": {"city": dice.choice(["Bern", "Basel"]), "zip": str(dice.randrange(9999))},
        }
        for number in range(start, min(start + PAGE, RECORDS))
    ]
    link = f"/orders?page={start // PAGE + 1}" if start + PAGE < RECORDS else None
    return json.dumps({"data": records, "next": link}).encode()


def require(database: Path, schema: str) -> None:
    with duck.connect(database=database, read_only=True) as db:
        found = db.execute(f"SELECT count(*), count(DISTINCT id) FROM {schema}.orders").fetchall()
    if found != [(RECORDS, RECORDS)]:
        raise RuntimeError(f"{database} has {found} rows and keys, not {RECORDS}")
