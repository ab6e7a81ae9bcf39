"""Finding out why a run failed, and each action, in a real browser."""

from pathlib import Path

import psutil
from playwright.sync_api import expect

import etl
from tests.dashboard.viewing import (
    FAULT,
    choose,
    cut_off,
    downloaded,
    drawn,
    enter,
    redrawn,
    settled,
)
from tests.support import bakery
from tests.support.bakery import MARKUP, last_run
from tests.support.running import command, wait_until

PLANTED = "#planted, img[src*=planted], strong, .katex"


def press(page, label):
    drawn(page)
    page.get_by_role("button", name=label, exact=True).first.click()


def code(page, text):
    return page.get_by_test_id("stCode").filter(has_text=text).first


def status(page):
    return page.locator(".tile", has_text="Status").locator("b").first


def test_from_the_first_page_to_the_cause_of_a_failure_and_a_retry(room):
    room.configure(bakery.write("rye"))
    Path("rye.fault").write_text(MARKUP)
    command("etl", "run", "rye", code=1)

    page = room.open(width=390)
    expect(page.locator(".tile", has_text="rye").locator("b").first).to_have_text("failing")
    expect(page.locator(".fault", has_text="rye: ").first).to_contain_text(f"KeyError: '{MARKUP}'")
    assert (page.locator(PLANTED).count(), cut_off(page)) == (0, [])
    with redrawn(page):
        page.get_by_role("link", name="See why rye failed").first.click()
    expect(status(page)).to_have_text("failed")
    expect(code(page, "Traceback")).to_contain_text(f"{MARKUP}\nTraceback")
    expect(page.locator(".timeline").first).to_contain_text("RyeBake(day=2026-01-03)")
    assert (page.locator(PLANTED).count(), cut_off(page)) == (0, [])
    assert "RyeBake(day=2026-01-03),failed,missing" in downloaded(page, "Tasks").replace('"', "")

    Path("rye.fault").unlink()
    press(page, "Retry")
    expect(page.get_by_text("It has finished.").first).to_be_visible()
    with redrawn(page):
        page.get_by_role("link", name="Open this run").click()
    expect(status(page)).to_have_text("succeeded")
    drawn(page)
    assert "warned,1,RyeBake" in downloaded(page, "Checks").replace('"', "")


def test_plan_run_force_and_backfill(room):
    room.configure(bakery.write("spelt"))
    page = room.open("actions?pipeline=spelt")
    press(page, "See the plan")
    expect(code(page, "2 will run")).to_contain_text("SpeltBake(day=2026-01-03)")
    assert last_run("spelt") is None

    settled(page)
    page.get_by_text("Options", exact=True).click()
    enter(page, "title", f"--offline {MARKUP}")
    expect(code(page, "etl run")).to_have_text(f"etl run spelt '--title=--offline {MARKUP}'")
    press(page, "Run")
    # One is for the plan, and one for the run.
    expect(page.get_by_text("has finished.")).to_have_count(2)
    expect(page.get_by_role("link", name="Open this run").first).to_be_visible()
    wait_until(lambda: last_run("spelt").status == "succeeded")
    [menu] = (etl.data_dir() / "reports/spelt").rglob("menu.txt")
    assert menu.read_text() == f"--offline {MARKUP}"
    assert not (Path("planted").exists() or page.locator(PLANTED).count())

    choose(page, "Force a task", "SpeltBake")
    expect(code(page, "etl run")).to_contain_text("--force=SpeltBake")
    press(page, "Run")
    wait_until(lambda: (run := last_run("spelt")).request.options and run.status == "succeeded")
    assert last_run("spelt").tasks[0].reason == "forced"

    enter(page, "From", "2026-01-01")
    enter(page, "To", "4 January")
    press(page, "Backfill")
    expect(code(page, "should be written as 2026-01-31")).to_be_visible()
    enter(page, "To", "2026-01-04")
    expect(code(page, "etl backfill")).to_have_text(
        "etl backfill spelt:SpeltBake --from=2026-01-01 --to=2026-01-04"
    )
    press(page, "Backfill")
    wait_until(lambda: (run := last_run("spelt")).family == "Backfill" and run.ended)
    loaves = etl.Warehouse.of("spelt").query("SELECT loaves FROM spelt_loaves ORDER BY day")
    assert loaves["loaves"].to_pylist() == [1, 2, 3, 4]
    expect(page.locator(FAULT)).to_have_count(0)


def test_a_run_outlives_its_page_shows_live_and_can_be_cancelled(room):
    room.configure(bakery.write("barley"))
    Path("barley.hold").touch()
    page = room.open("actions?pipeline=barley")
    press(page, "Run")
    address = page.get_by_role("link", name="Open this run").first.get_attribute("href")
    page.close()

    page = room.open(f"runs?{address.partition('?')[2]}")
    expect(status(page)).to_have_text("running")
    expect(code(page, "waiting for the oven")).to_contain_text("is on")
    oven = psutil.Process(bakery.oven("barley"))
    press(page, "Cancel this run")
    expect(status(page)).to_have_text("cancelled")
    wait_until(lambda: bakery.has_ended(oven))
    expect(code(page, "waiting for the oven")).to_be_visible()
    expect(page.get_by_role("button", name="Retry").first).to_be_visible()
