"""311 cases into MariaDB beside dlt, memory at 2M rows, and the cost of a small change."""

import contextlib
import functools
import itertools
import json
import random
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import etl
from benchmarks.measure import DLT, Bench, Job, luigi
from etl.demo.server import Request, Response, Server
from etl.sfgov import demo
from etl.sfgov.demo_portal import Dataset, row_id, row_number, timestamp
from tests.support.databases import MariaDB

MERGED, LARGE, SMALL, CHANGED, BATCHES = 200_000, 2_000_000, 2_000, 1_000, 1_000
START = datetime(2024, 1, 1, tzinfo=UTC)
LOAD = luigi("etl.sfgov", "LoadDataset")


def run(bench: Bench) -> None:
    with MariaDB(durable=True) as server:
        beside_dlt(bench, server)
        at_scale(bench, server)


def beside_dlt(bench: Bench, server: MariaDB) -> None:
    python = bench.peer("dlt", *DLT)
    file = bench.folder / "cases.json"
    file.write_bytes(array(case(number) for number in range(1, MERGED + 1)))

    def ours() -> Job:
        url = server.new_database()
        env = {"ETL_WAREHOUSE": url, "ETL_DATA_DIR": url.rpartition("/")[2]}
        return Job([*LOAD, "--source", file], env, after=lambda: require(url, "true", MERGED))

    def theirs() -> Job:
        url = server.new_database()
        script = Path(__file__).with_name("sfgov_dlt.py")
        return Job([python, script, file, url], after=lambda: require(url, "true", MERGED, "cases"))

    # Each needs an empty database, and dlt is too slow to run three times.
    first, peer, second = (bench.once(job()) for job in (ours, theirs, ours))
    seconds = (first.seconds + second.seconds) / 2
    bench.ratio(f"{MERGED:,} cases, JSON to MariaDB, beside dlt", seconds, peer.seconds, 1 / 3)


def at_scale(bench: Bench, server: MariaDB) -> None:
    with contextlib.ExitStack() as stack:
        small, large, old = (
            stack.enter_context(following(bench.folder / name, server.new_database(), rows))
            for name, rows in [("small", SMALL), ("large", LARGE), ("old", SMALL)]
        )
        peak = bench.once(large.first_run()).peak_mib
        bench.limit(f"{LARGE:,} cases, portal to MariaDB: peak memory", peak, 1e9 / 2**20)
        bench.once(small.first_run())
        bench.once(old.first_run())
        bench.once(old.changed_run(rows=5))
        old.repeat_last_batch(BATCHES)
        bench.once(old.changed_run(rows=5))

        base, on_large, on_old = bench.in_turn(*(f.changed_run() for f in (small, large, old)))
        what = f"{CHANGED:,} changed cases"
        bench.ratio(f"{what}: {LARGE:,} rows beside {SMALL:,}", on_large.seconds, base.seconds, 2)
        bench.ratio(f"{what}: after {BATCHES:,} batches beside 1", on_old.seconds, base.seconds, 2)


class Feed:
    """A portal too large to hold, whose cases were all uploaded at START, and so stamped alike."""

    def __init__(self, folder: Path, warehouse: str, rows: int) -> None:
        self.folder, self.warehouse, self.rows = folder, warehouse, rows
        self.dataset = Dataset(demo.CASE_COLUMNS, modified=START)
        self.changes: dict[int, datetime] = {}
        self.env = {
            "ETL_DATA_DIR": folder,
            "ETL_WAREHOUSE": warehouse,
            "ETL_SFGOV__SINCE": START.date(),
            "ETL_SFGOV__PAUSE_SECONDS": 0,
            "no_proxy": "127.0.0.1",
        }

    def first_run(self) -> Job:
        return Job(LOAD, self.env, after=lambda: require(self.warehouse, "true", self.rows))

    def changed_run(self, rows: int = CHANGED) -> Job:
        def change() -> None:
            self.dataset.modified += timedelta(hours=1)
            chosen = random.Random(len(self.changes)).sample(range(1, self.rows + 1), rows)
            self.changes |= dict.fromkeys(chosen, self.dataset.modified)

        def check() -> None:
            require(self.warehouse, "true", self.rows)
            require(self.warehouse, f"status_notes = '{timestamp(self.dataset.modified)}'", rows)

        return replace(self.first_run(), before=change, after=check)

    def repeat_last_batch(self, times: int) -> None:
        """As a long history would leave the raw layer, without the wait."""
        raw = etl.Batches(str(self.folder / "raw/sfgov/cases/batches"), ".csv.gz")
        last = raw[raw.count()]
        for _ in range(times):
            shutil.copyfile(last.path, raw.draft)
            raw.add(last.cursor)

    def __call__(self, request: Request) -> Response:
        if request.path.startswith("/api/views"):
            return Response.json(self.dataset.metadata())
        where = request.query.get("$where", "")
        after = row_number(found[1]) if (found := re.search(r":id > '(.*?)'", where)) else 0
        numbers: Iterable[int] = range(after + 1, self.rows + 1)
        if found := re.search(r":updated_at (>=?) '(.*?)'", where):
            since = datetime.fromisoformat(found[2] + "Z") + timedelta(seconds=found[1] == ">")
            if since > START:
                numbers = sorted(n for n, at in self.changes.items() if at >= since and n > after)
        page = itertools.islice(numbers, int(request.query["$limit"]))
        return Response(array(map(self._row, page)), headers=self.dataset.headers([]))

    def _row(self, number: int) -> str:
        stamp = timestamp(self.changes.get(number) or START)
        row = case(number)
        if number in self.changes:
            row = json.dumps(json.loads(row) | {"status_notes": stamp})
        return f'{{":id":"{row_id(number)}",":updated_at":"{stamp}Z",{row[1:]}'


@contextlib.contextmanager
def following(folder: Path, warehouse: str, rows: int) -> Iterator[Feed]:
    feed = Feed(folder, warehouse, rows)
    with Server(feed) as portal:
        feed.env["ETL_SFGOV__URL"] = portal.url
        yield feed


def case(number: int) -> str:
    return f'{{"service_request_id":"{number}",{_all_but_the_key(number % 50_021)}'


@functools.cache
def _all_but_the_key(number: int) -> str:
    row = demo.case(number, START + timedelta(minutes=number), START + timedelta(days=33))
    del row["service_request_id"]
    return json.dumps({k: v for k, v in row.items() if v is not None}, separators=(",", ":"))[1:]


def array(rows: Iterable[str]) -> bytes:
    return ("[" + "\n,".join(rows) + "]\n").encode()


def require(warehouse: str, condition: str, rows: int, table: str = "sfgov_cases") -> None:
    query = f"SELECT count(*) AS n FROM {table} WHERE {condition}"
    [found] = etl.Warehouse.at(warehouse).query(query)["n"].to_pylist()
    if found != rows:
        raise RuntimeError(f"{table} has {found:,} rows where {condition}, not {rows:,}")
