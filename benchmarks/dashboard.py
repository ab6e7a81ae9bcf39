"""How long each page takes to draw in Chromium, with 30M trips in the warehouse."""

import statistics
import time
from pathlib import Path

import etl
from benchmarks.measure import BIN, Bench, Job, luigi
from etl.dashboard.reading import FRESH_FOR
from etl.demo.server import Server
from etl.taxi.demo import Host
from tests.dashboard.viewing import PAGES, dashboard, drawn, go_to
from tests.support.browser import browser_page

MONTHS, TRIPS_A_MONTH = 10, 3_000_000
ROUNDS = 3


def run(bench: Bench) -> None:
    counted = fill(bench)
    seconds = {title: [] for title in PAGES}
    first = statistics.median(first_view(bench) for _ in range(5))
    with dashboard("--demo", cwd=bench.folder) as url, browser_page(url) as page:
        page.goto(url)
        drawn(page, "Weather")
        for _ in range(ROUNDS):
            # Long enough for every page to have to read the warehouse again.
            time.sleep(FRESH_FOR.total_seconds())
            for title in reversed(PAGES):
                began = time.perf_counter()
                go_to(page, title)
                seconds[title].append(time.perf_counter() - began)
                assert "These figures were read" not in page.inner_text(".heading")
                assert title != "Taxis" or f"{counted:,}" in page.inner_text(".tiles")
    bench.limit(
        "First view of a server just started, in a browser with an empty cache", first, 2, "s"
    )
    for title, times in seconds.items():
        bench.limit(f"{title} page, 30M trips loaded", statistics.median(times), 2, "s")


def first_view(bench: Bench) -> float:
    with dashboard("--demo", cwd=bench.folder) as url, browser_page(url) as page:
        began = time.perf_counter()
        page.goto(url)
        drawn(page, "Weather")
        return time.perf_counter() - began


def fill(bench: Bench) -> int:
    """The demo, with large months of trips added. Returns the trips that the page should count."""
    bench.once(Job([BIN / "etl", "demo"]))
    files, demo = bench.folder / "files", Path(bench.folder, "data/demo")
    files.mkdir()
    with Server(Host(files, TRIPS_A_MONTH)) as host:
        months = "--start", "2024-01", "--end", f"2024-{MONTHS:02}"
        settings = {"ETL_CONFIG": demo / "etl.toml", "ETL_TAXI__URL": host.url}
        bench.once(Job(luigi("etl.taxi", "TaxiReport", *months), settings))
    flagged = "is_outside_month OR is_negative_fare OR ends_before_start"
    sql = f"SELECT count(*) AS loaded, count_if(NOT ({flagged})) AS counted FROM taxi_trips"
    [trips] = etl.Warehouse.at(f"duckdb:///{demo}/warehouse.duckdb").query(sql).to_pylist()
    assert trips["loaded"] >= MONTHS * TRIPS_A_MONTH, trips
    return trips["counted"]
