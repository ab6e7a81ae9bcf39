"""The Taxis page."""

import json
from pathlib import Path

from playwright.sync_api import expect

import etl
from etl.dashboard.reading import Tables
from etl.operate.runs import past_runs
from etl.taxi import LoadTrips, LoadZones, TaxiReport, page_figures
from etl.taxi.demo import write_zones
from etl.taxi.settings import first_day
from tests.dashboard.pipeline_pages import (
    assert_whole_and_plain,
    axis_labels,
    chosen,
    figures,
    one,
    redraw,
    saved,
    start_empty,
)
from tests.dashboard.viewing import checked, choose, notices, opened, redrawn, tiles
from tests.support.running import build, wait_until


def import_trips(month, *trips, folder=Path()):
    """Each trip is a day of the month and an amount."""
    lines = ["tpep_pickup_datetime,tpep_dropoff_datetime,PULocationID,fare_amount,total_amount"]
    lines += [f"{month}-{day:02} 08:00:00,{month}-{day:02} 08:20:00,7,{x},{x}" for day, x in trips]
    (folder / f"{month}.csv").write_text("\n".join(lines))
    build(LoadTrips(first_day(month), source=str(folder / f"{month}.csv")))


def import_zones(folder=Path()):
    build(LoadZones(source=str(write_zones(folder / "zones.csv"))))


def summarise(first, last):
    build(TaxiReport(first_day(first), first_day(last)))


def test_an_imported_month_is_summarised_and_chosen_and_the_choice_stays(room, request, tmp_path):
    start_empty(room, request, taxi={"color": "yellow"})
    import_zones(tmp_path)
    import_trips("2021-01", (4, 10), (4, 10), (5, 12_345_678), folder=tmp_path)
    import_trips("2021-02", (1, 0), (2, 0), folder=tmp_path)
    page = room.open("taxi")
    expect(page.locator(".warning")).to_contain_text("yellow trips of 2021-01 to 2021-02")
    expect(page.get_by_text("Nothing here yet")).to_have_count(0)
    page.get_by_role("button", name="Summarise").click()
    wait_until(
        lambda: (etl.data_dir() / "reports/taxi/2021-01_2021-02_yellow/report.json").exists()
    )
    wait_until(lambda: next(past_runs("taxi")).status == "succeeded")
    redraw(page)
    expect(page.locator(".warning")).to_have_count(0)
    assert (figures(page)["Trips"], figures(page)["Busiest day"]) == ("5", "2")

    choose(page, "Months from", "2021-02")
    with redrawn(page):
        page.get_by_text("Takings, $").first.click()
    assert figures(page)["Takings"] == "$0"
    assert axis_labels(page, 0) == axis_labels(page, 1) == ["0", "1"]
    choose(page, "Months from", "2021-01")
    choose(page, "Months to", "2021-01")
    january = {
        "Trips": "3",
        "Takings": "$12,345,698",
        "Mean trip": "$4,115,232.67",
        "Busiest day": "$12,345,678",
    }
    assert figures(page) == january
    expect(page.get_by_text("takings on Tue 2021-01-05")).to_be_visible()
    assert saved(page, "By pickup borough") == [{"borough": "Old Harbor", "takings": "12345698.0"}]

    import_trips("2021-03", (1, 5), folder=tmp_path)
    summarise("2021-03", "2021-03")
    redraw(page)
    assert (chosen(page, "Months to"), figures(page)) == ("2021-01", january)
    assert_whole_and_plain(page)


def test_the_figures_are_of_the_unflagged_trips_of_the_chosen_months(demo):
    app = opened("taxi")
    [report] = (etl.data_dir() / "reports/taxi").glob("*/report.json")
    kept = "FROM taxi_trips WHERE NOT (is_outside_month OR is_negative_fare OR ends_before_start)"
    trips = one(f"SELECT count(*) {kept}")
    assert tiles(app)["Trips"] == f"{trips:,}" == f"{json.loads(report.read_text())['trips']:,}"
    assert notices(app) == []
    app.selectbox(key="months_from").select("2020-12")
    takings = one(f"SELECT sum(total_amount) {kept} AND file_month = '2020-12-01'")
    assert tiles(checked(app))["Takings"] == f"${takings:,.0f}"


def test_a_month_is_pending_only_while_its_summary_is_of_other_trips(monkeypatch):
    def pending():
        return list(page_figures.read(Tables("taxi"))["pending"]["month"])

    import_zones()
    import_trips("2021-01", (1, 10))
    summarise("2021-01", "2021-01")
    with monkeypatch.context() as patch:
        patch.setenv("ETL_FORCE", "LoadTrips")
        assert build(LoadTrips(first_day("2021-01"))).built == ["LoadTrips"]
    summarise("2021-01", "2021-01")
    assert pending() == []

    import_trips("2021-01", (1, 10), (2, 10))
    app = opened("taxi")
    assert tiles(app)["Trips"] == "1"
    assert any("shows the trips that they replaced" in notice for notice in notices(app))
    summarise("2021-01", "2021-01")
    assert pending() == []


def test_no_offer_spans_a_month_that_was_not_loaded():
    months = ["2021-03", "2020-12", "2021-01"]
    assert page_figures.ranges(months) == [("2020-12", "2021-01"), ("2021-03", "2021-03")]
