"""Programs written from the manual of 0.1.0 run on, with the data that 0.1.0 stored for them.

released/data.tar.xz is what commit 5e71fe1 left after the runs in RUNS, and two batches of events.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

import etl
from etl.demo.server import Response, Server
from tests.support.forking import succeeds

RELEASED = Path(__file__).with_name("released")
RUNS = [
    "orders:LoadOrders",
    "daily:LoadOrders --day 2026-01-05",
    "daily:LoadOrders --day 2026-01-06",
    "daily:LoadDirectly --day 2026-01-05",
]
ROWS = {"direct": 2, "events": 4, "orders": 3, "orders_by_day": 2}


@pytest.fixture(autouse=True)
def _released():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    with tarfile.open("data.tar.xz") as packed:
        packed.extractall(filter="data")


def row_counts():
    warehouse = etl.Warehouse.of("")
    return {table: warehouse.count(table, {}) for table in warehouse.tables()}


def test_they_go_on_with_no_download():
    assert row_counts() == ROWS
    raw = sorted(Path("data/raw").rglob("[0-9]*Z*"))
    for run in RUNS:
        assert "built     Fetch" not in succeeds("run", *run.split())
    assert sorted(Path("data/raw").rglob("[0-9]*Z*")) == raw

    with Server(lambda _: Response.json([{"id": 5, "kind": "c"}])) as server:
        succeeds("run", "events:EventReport", env={"ETL_EVENTS__URL": server.url})
    assert [request.query for request in server.requests] == [{"after": "4"}]
    assert row_counts() == ROWS | {"events": 5}
    assert " 0 differed" in succeeds("verify")
    succeeds("run", "daily:RecentOrders")


def test_a_receipt_with_only_a_count_is_verified_by_it_and_lists_its_partition():
    assert " 0 differed" in succeeds("verify")
    Path("data/warehouse.duckdb").unlink()
    succeeds("verify", "--repair")
    assert row_counts() == ROWS
