"""The real command, in a real browser that can reach nothing else."""

import contextlib
import fcntl
import time
from pathlib import Path

import requests
from playwright.sync_api import expect

from etl.dashboard.reading import FRESH_FOR
from etl.logs import LoadErrorGroups
from etl.weather import LoadPlace
from etl.weather.places import Place
from tests.dashboard.viewing import CHART, PAGES, dashboard, drawn, go_to
from tests.support.browser import browser_page
from tests.support.kills import repeating
from tests.support.running import build, command

expect.set_options(timeout=60_000)

MARKUP = "**bold** <img src=x id=planted> ![a](/planted) :red[x] $1$"


@contextlib.contextmanager
def loading():
    """Loads a month of trips over and over. Yields the outcome of each run that has ended."""
    run, outcomes = ("luigi", "--module", "etl.taxi", "LoadTrips", "--month", "2020-12"), []

    def load():
        try:
            outcomes.append("rows loaded" in command(*run, env={"ETL_FORCE": "LoadTrips"}))
        except AssertionError as failure:
            outcomes.append(failure)

    with repeating(load):
        yield outcomes


def choose_city(page, city):
    """Change the city, and see the chart of hot days change."""
    bars = page.locator(CHART).first.locator(".mark-rect.role-mark").first
    before = bars.inner_html()
    page.get_by_role("combobox", name="City").click()
    page.get_by_role("option", name=city).click()
    expect(page.get_by_role("heading", name=f"Hot days in {city}")).to_be_visible()
    expect(bars).not_to_have_js_property("innerHTML", before)
    assert bars.locator("path").count() > 60


def test_every_page_draws_and_the_city_changes_while_loads_run(demo):
    with dashboard("--demo", "--name", "Ada") as url, browser_page(url) as page:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        with loading() as outcomes:
            page.goto(url)
            expect(page.get_by_role("heading", name="Hello, Ada")).to_be_visible()
            for title in reversed(PAGES):
                go_to(page, title)
                expect(page.get_by_text("Invented data", exact=True)).to_be_visible()
                assert page.locator('.fault, [data-testid="stException"]').count() == 0
            choose_city(page, "Zurich")
        assert set(outcomes) == {True}
        assert page.locator(CHART).nth(1).locator(".mark-shape path[d^=M]").count() >= 4
        assert [address for address in asked if not address.startswith(url)] == []

        # A long load holds this lock from its start to its end.
        with Path("data/demo/warehouse.duckdb.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            time.sleep(FRESH_FOR.total_seconds())
            choose_city(page, "Bern")
            go_to(page, "Taxis")
            expect(page.locator(".heading")).to_contain_text("The warehouse is busy")


def test_text_from_the_data_stays_text_and_fits_a_phone(demo, monkeypatch):
    Path("logs").mkdir()
    entry = f"{time.strftime('%F %T')},000 ERROR [main] shop: {MARKUP}\n\tat {MARKUP}(A.java:1)\n"
    Path("logs/app.log").write_text(entry * 500)
    build(LoadErrorGroups(source="logs"), LoadPlace(Place(MARKUP, 47, 8), MARKUP))
    with dashboard("--name", MARKUP) as url, browser_page(url, 390, 800) as page:
        for address, places in {"": [".heading", ".panel"], "logs": [".key", "code"]}.items():
            page.goto(f"{url}/{address}")
            for place in places:
                expect(page.locator(place).filter(has_text=MARKUP).first).to_be_visible()
            assert page.locator("#planted, img[src*=planted], strong, .katex").count() == 0
        drawn(page, "Errors")
        assert page.get_by_test_id("stMain").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_data_goes_only_to_a_browser_that_calls_this_machine_by_its_own_name():
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    }
    with dashboard() as url:
        for host, status in {"localhost": 101, "other.invalid": 403}.items():
            headers = {**upgrade, "Host": host}
            with requests.get(f"{url}/_stcore/stream", headers=headers, stream=True) as reply:
                assert reply.status_code == status
        taken = url.rpartition(":")[2]
        assert "Give another --port" in command("etl", "dashboard", "--port", taken, code=1)
