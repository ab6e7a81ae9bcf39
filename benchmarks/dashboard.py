"""Each page's time in Chromium on a large data folder, against the same page's on an empty one."""

import json
import re
import statistics
import time
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path

import etl
from benchmarks.measure import BIN, Bench, Job, luigi
from etl.core.receipt import Receipt
from etl.dashboard.pages import all_pages
from etl.engine.journal import journal_name
from etl.warehouse import partition_list
from etl.warehouse.prepared_load import Load
from tests.dashboard.viewing import FAULT, dashboard, drawn, origin
from tests.support.browser import chromium

RIVALS = Path(__file__).with_name("rivals")
TABLES, PARTITIONS, DAYS_OF_RUNS = 100, 3000, 365
FIRST_DAY = date(2016, 1, 1)
ROUNDS = 3
AT_MOST = 3


def run(bench: Bench) -> None:
    data, empty = bench.folder / "data/demo", bench.folder / "empty"
    empty.mkdir()
    env = {"PYTHONPATH": RIVALS, "ETL_CONFIG": data / "etl.toml"}
    fill(bench, data, env)
    pages = {page.title: page.path for page in all_pages()}
    pages[next(iter(pages))] = ""
    pages[f"Tables, one of {PARTITIONS:,} partitions"] = "tables?table=sales"
    seconds = {title: ([], []) for title in pages}
    with (
        dashboard(cwd=bench.folder, env=env) as full,
        dashboard(cwd=empty) as bare,
        chromium() as browser,
    ):
        tabs = {address: browser.new_page() for address in (full, bare)}
        first, first_bare = (opening(tab, address) for address, tab in tabs.items())
        for number in range(ROUNDS):
            # After a load, no page can reuse what it read before.
            day = FIRST_DAY + timedelta(PARTITIONS + number)
            bench.once(Job(luigi("many_tables", "LoadDay", "--day", day), env))
            for title, path in pages.items():
                for times, (address, tab) in zip(seconds[title], tabs.items(), strict=True):
                    times.append(opening(tab, f"{origin(address)}/{path}"))
                    assert "These figures were read" not in tab.inner_text("body"), title
            assert f"{PARTITIONS + number + 1:,} present" in tabs[full].inner_text(".states")
            # The search for stale partitions would take a core from the next page.
            tabs[full].get_by_text("Looking for stale").wait_for(state="hidden")
    bench.ratio("First view of a new server, with an empty cache", first, first_bare, AT_MOST)
    for title, times in seconds.items():
        bench.ratio(title, *map(statistics.median, times), AT_MOST)


def opening(tab, address: str) -> float:
    tab.goto("about:blank")
    began = time.perf_counter()
    tab.goto(address)
    drawn(tab)
    took = time.perf_counter() - began
    assert not tab.locator(FAULT).count(), tab.locator(FAULT).all_inner_texts()
    return took


def fill(bench: Bench, data: Path, env: dict[str, object]) -> None:
    """The demo, more tables, and copies of one real partition and of each pipeline's real run."""
    warehouse = etl.Warehouse.at(f"duckdb:///{data}/warehouse.duckdb")
    bench.once(Job([BIN / "etl", "demo"]))
    bench.once(Job(luigi("many_tables", "LoadDay", "--day", FIRST_DAY), env))
    _copy_partition(bench, data, warehouse)
    for history in data.glob("history/*/"):
        _copy_run(min(history.glob("*.jsonl")), 24 if history.name == "many_tables" else 1)
    lacking = TABLES - len(warehouse.tables())
    bench.once(Job(luigi("many_tables", "LoadSmall", "--count", lacking), env))
    assert (len(warehouse.tables()), warehouse.count("sales", {})) == (TABLES, 100 * PARTITIONS)


def _copy_partition(bench: Bench, data: Path, warehouse: etl.Warehouse) -> None:
    """With its receipt, its entry in the list, its raw files and its quarantine."""
    days = [FIRST_DAY + timedelta(number) for number in range(PARTITIONS)]
    receipt = warehouse.receipt("sales", {"day": FIRST_DAY})
    rows = etl.Rows("SELECT 'item ' || range AS item, range AS amount FROM range(100)")
    load = Load("replace", "sales", rows, bench.folder, {"day": FIRST_DAY})
    first = load.prepared(receipt, warehouse)
    [entry] = data.glob("raw/many_tables/_tables/sales/*.json")
    files = [path for path in data.glob(f"*/many_tables/{FIRST_DAY}/**/*") if path.is_file()]

    def moved(text: object, day: date) -> str:
        return str(text).replace(str(FIRST_DAY), str(day))

    warehouse.rebuild(
        [
            replace(
                first,
                load=replace(load, partition={"day": day}),
                rows=replace(first.rows, sql=moved(first.rows.sql, day)),
                receipt=Receipt.from_json(moved(first.receipt.to_json(), day), "sales"),
            )
            for day in days
        ]
    )
    for day in days[1:]:
        entry.with_name(partition_list.file_name({"day": day})).write_text(
            moved(entry.read_text(), day)
        )
        for path in files:
            copy, content = data / moved(path.relative_to(data), day), path.read_bytes()
            copy.parent.mkdir(parents=True, exist_ok=True)
            is_receipt = path.name.endswith(".receipt")
            copy.write_bytes(moved(content.decode(), day).encode() if is_receipt else content)


def _copy_run(journal: Path, runs_a_day: int) -> None:
    text = journal.read_text()
    started = datetime.fromisoformat(json.loads(text.partition("\n")[0])["started"])
    for number in range(1, DAYS_OF_RUNS * runs_a_day):
        back = timedelta(days=number / runs_a_day)

        def earlier(found: re.Match[str], back: timedelta = back) -> str:
            return (datetime.fromisoformat(found[0]) - back).isoformat()

        name = journal_name(started - back, 1)
        journal.with_name(name).write_text(re.sub(r"\d{4}-[\dT:.-]+\+00:00", earlier, text))
