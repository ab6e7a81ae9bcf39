"""What all pages share, and the Tables page, in a real browser."""

import csv
import fcntl
import io
import shutil
from pathlib import Path

import psycopg2
import pytest
from playwright.sync_api import expect

from etl.core.settings import data_dir, warehouse_url
from etl.weather import WeatherReport
from tests.dashboard.market import MARKUP, PLANTED, deliver, write_pipeline
from tests.dashboard.viewing import (
    FAULT,
    TABLE,
    choose,
    cut_off,
    downloaded,
    drawn,
    go_to,
    redrawn,
    settled,
)
from tests.support.forking import forked, succeeds
from tests.support.running import attempt, command, start, wait_until

FORMULA = "=HYPERLINK(1)"


@pytest.fixture
def market(room, request):
    """The name of a pipeline of this test's own. Its runs are forgotten afterwards."""
    name = f"market{request.node.location[1]}"
    write_pipeline(name)
    yield name
    shutil.rmtree(data_dir() / "history" / name)


def load(market, day, *lines):
    deliver(market, day, *lines)
    succeeds("run", f"{market}:LoadSales", "--day", day)


def value(page, label):
    return expect(page.get_by_role("combobox", name=label, exact=False).first)


def go_back(page):
    with redrawn(page):
        page.go_back()


def test_a_choice_survives_a_reload_back_a_copied_address_and_new_data(room, market):
    load(market, "2024-01-02", "tea,1")
    load(market, "2024-01-03", "jam,2")
    page = room.open("mlb")
    go_to(page, "Tables")
    choose(page, "Table", f"{market}_sales")
    value(page, "Partition").to_have_value("2024-01-03")

    # Even a default stays.
    load(market, "2024-01-04", "oat,3")
    page.reload()
    expect(page.locator(".states").first).to_contain_text("3 present")
    value(page, "Partition").to_have_value("2024-01-03")

    choose(page, "Partition", "2024-01-02")
    colleague = room.open(page.url.removeprefix(f"{room.url}/"))
    assert downloaded(colleague, "Rows").splitlines()[1].count("tea") == 1
    colleague.close()

    go_back(page)
    value(page, "Partition").to_have_value("2024-01-03")
    go_back(page)
    expect(page.get_by_role("heading", name="All tables").first).to_be_visible()
    settled(page)
    # The first line under the titles.
    page.locator(TABLE).click(position={"x": 40, "y": 52})
    value(page, "Table").to_have_value("climate_monthly")
    go_back(page)
    expect(page.get_by_role("heading", name="All tables").first).to_be_visible()
    go_back(page)
    expect(page.locator(".heading").first).to_contain_text("Herons")


def test_hostile_text_stays_text_on_a_phone_and_in_a_download(room, market):
    load(market, "2024-01-01", f"{MARKUP},-5", f"{FORMULA},9007199254740993", f"{MARKUP},")
    # The error of a failed partition has the file's text in it.
    Path(f"{market}-2024-01-03.csv").write_text(f"{MARKUP}\n1\n")
    assert forked("run", f"{market}:LoadSales", "--day", "2024-01-03")[0] == 1
    page = room.open(f"tables?table={market}_sales&reason={MARKUP}", width=390)
    expect(page.locator(".states").first).to_have_text(" 1 present 0 stale 1 failed 1 missing")
    rows = list(csv.DictReader(io.StringIO(downloaded(page, "Rows"))))
    assert {row["item"]: row["amount"] for row in rows} == {
        MARKUP: "-5",
        f"'{FORMULA}": "9007199254740993",
    }
    [bad] = csv.DictReader(io.StringIO(downloaded(page, "Quarantined rows")))
    assert MARKUP in bad["original"] and "amount" in bad["reason"]
    expect(page.locator(".warning", has_text="LoadSales(day=2024-01-03)").first).to_contain_text(
        MARKUP
    )
    expect(page.get_by_role("gridcell", name=MARKUP, include_hidden=True).nth(1)).to_be_attached()
    assert page.locator(f"{PLANTED}, {FAULT}").count() == 0
    assert cut_off(page) == []

    # Streamlit's own download would keep the formula.
    assert page.locator('[aria-label^="Download as"]').count() == 0
    page.get_by_role("button", name="Copy").last.click()
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == "etl sql --quarantine")


def test_a_failing_source_and_a_damaged_file_are_notices_above_the_figures(room, monkeypatch):
    history = data_dir() / "history/weather"
    earlier, damaged = set(history.iterdir()), data_dir() / "quarantine/taxi/load_zones.parquet"
    whole = damaged.rename("whole.parquet")
    try:
        damaged.write_text("cut short")
        monkeypatch.setenv("ETL_WEATHER__CITIES", '["Pole @ 95,0"]')
        assert not attempt(WeatherReport()).ok
        page = room.open("weather", width=800)
        expect(page.locator(".warning").first).to_contain_text("weather pipeline is failing")
        expect(page.locator(".warning").first).to_contain_text("not on the globe")
        expect(page.locator(".tile").first).to_contain_text("°C")

        page.goto(f"{room.url}/tables?table=taxi_zones")
        expect(page.locator(FAULT).first).to_contain_text("load_zones.parquet is damaged")
        drawn(page)
        assert downloaded(page, "Columns").splitlines()[1].startswith("location_id,")
    finally:
        whole.replace(damaged)
        for path in set(history.iterdir()) - earlier:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def test_a_table_leads_to_its_neighbours_and_an_edit_makes_partitions_stale(room, market):
    load(market, "2024-01-01", "tea,1")
    succeeds("run", f"{market}:CountItems")
    page = room.open(f"tables?table={market}_items")
    with redrawn(page):
        page.get_by_role("link", name=f"{market}_sales").click()
    expect(page.get_by_text("FetchSales, LoadSales").first).to_be_visible()
    settled(page)
    expect(page.locator(".states").first).to_contain_text("1 present 0 stale")

    module = Path(f"{market}.py")
    module.write_text(module.read_text().replace('"BIGINT"', '"DOUBLE"'))
    page.reload()
    expect(page.locator(".states").first).to_contain_text("0 present 1 stale")
    expect(page.locator("code", has_text=f"etl backfill {market}:LoadSales").first).to_be_visible()


def test_pages_are_drawn_while_loads_run_and_hold_nothing_afterwards(room, market):
    days = [f"2024-01-{day:02}" for day in range(1, 5)]
    for day in days:
        deliver(market, day, "tea,1")
    load(market, days[0], "tea,1")
    page = room.open(f"tables?table={market}_sales")
    with start(
        "etl", "backfill", f"{market}:LoadSales", "--from", days[0], "--to", days[-1]
    ) as run:
        while run.poll() is None:
            page.reload()
            drawn(page)
            assert page.locator(FAULT).count() == 0
        assert run.returncode == 0, run.stdout.read()
    page.reload()
    expect(page.locator(".states").first).to_contain_text("4 present")
    settled(page)

    if room.warehouse == "duckdb":
        with (data_dir() / "warehouse.duckdb.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # DuckDB's own lock would refuse this writer.
        command("python", "-c", f"import duckdb; duckdb.connect('{data_dir()}/warehouse.duckdb')")
    else:
        connection = psycopg2.connect(warehouse_url(""))
        with connection, connection.cursor() as cursor:
            cursor.execute(f"LOCK TABLE {market}_sales, taxi_daily, _etl_loads NOWAIT")
            cursor.execute(
                "SELECT query FROM pg_stat_activity WHERE datname = current_database() "
                "AND state LIKE 'idle in transaction%'"
            )
            assert cursor.fetchall() == []
        connection.close()
