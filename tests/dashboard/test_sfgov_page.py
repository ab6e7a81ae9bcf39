"""The 311 page."""

import csv
import statistics
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect

import etl
from etl.sfgov import LoadDataset
from tests.dashboard.pipeline_pages import (
    MARKUP,
    assert_whole_and_plain,
    chart_rows,
    figures,
    one,
    redraw,
    rows_of,
    saved,
    start_empty,
)
from tests.dashboard.viewing import boxes, checked, choose, markup, opened, redrawn, tiles
from tests.support.running import build, wait_until

MEDIAN = "Median time to close"
HEADER = "CaseID,Opened,Closed,Status,Category,Neighborhood"


def import_cases(*lines, folder=Path()):
    (folder / "cases.csv").write_text("\n".join(lines))
    build(LoadDataset(source=str(folder / "cases.csv")))


def test_time_to_close_in_one_neighbourhood_and_week_and_a_lone_month(room, request, tmp_path):
    start_empty(room, request)
    import_cases(
        HEADER,
        "1,2024-03-03 23:59:00,2024-03-09 00:00:00,Closed,Tree,Dune Park",
        "2,2024-03-04 00:00:00,2024-03-04 01:00:00,Closed,Tree,Dune Park",
        "3,2024-03-05 08:00:00,2024-03-05 12:00:00,Closed,Noise,Dune Park",
        "4,2024-03-10 23:00:00,2024-03-12 05:00:00,Closed,Noise,Dune Park",
        # Reopened, and closed before it was opened.
        "5,2024-03-06 08:00:00,2024-03-20 08:00:00,Open,Tree,Dune Park",
        "6,2024-03-06 08:00:00,2024-03-05 08:00:00,Closed,Tree,Dune Park",
        "7,2024-03-11 00:00:00,2024-03-19 00:00:00,Closed,Tree,Dune Park",
        *(
            f"1{n},2024-03-07 08:00:00,2024-03-07 10:30:00,Closed,Tree,={n} {MARKUP}"
            for n in range(12)
        ),
        folder=tmp_path,
    )
    page = room.open("sfgov")
    choose(page, "Opened in", "2024-03-04 to 2024-03-10")
    choose(page, "Neighbourhood", "Dune Park")
    week = {"Cases": "5", "Not closed": "1", "Closed": "80.0%", MEDIAN: "4.0 h"}
    assert figures(page) == week
    assert [list(row.values()) for row in saved(page, "By neighbourhood")] == [
        ["Dune Park", "5", "4.0", "4"],
        *sorted([f"'={n} {MARKUP}", "1", "2.5", "1"] for n in range(12)),
    ]

    import_cases(
        HEADER, "90,2019-06-01,,Open,Tree,Alley", "91,2019-06-30,,Open,Tree,", folder=tmp_path
    )
    redraw(page)
    assert figures(page) == week
    for _ in "neighbourhood", "period":
        with redrawn(page):
            page.go_back()
    dots = page.locator("svg.marks .mark-symbol.role-mark path")
    expect(dots).to_have_count(2)
    assert [box["width"] > 5 for box in wait_until(lambda: boxes(dots))] == [True, True]
    assert "Jun 2019; cases: 2" in dots.first.get_attribute("aria-label")
    assert_whole_and_plain(page)


def test_the_figures_are_those_of_the_report(demo):
    app = opened("sfgov")
    assert tiles(app)["Cases"] == f"{one('SELECT count(*) FROM sfgov_cases'):,}"
    assert "quarantined" in set(app.dataframe[-1].value["outcome"])
    for table, by in zip(app.dataframe, ["neighbourhood", "category"], strict=False):
        with (etl.data_dir() / f"reports/sfgov/cases_by_{by}.csv").open() as file:
            report = {row.pop(by) or "(not given)": row for row in csv.DictReader(file)}
        assert table.value.set_index(by).astype(str).to_dict("index") == report


def test_all_three_choices_apply_together(demo):
    monday = pd.Period(one("SELECT min(requested_datetime) FROM sfgov_cases"), "W") + 1
    app = opened("sfgov", period=str(monday), neighbourhood="Old Cannery", category="Graffiti")
    cases = [
        case
        for case in rows_of("SELECT * FROM sfgov_cases WHERE service_name = 'Graffiti'")
        if case["neighborhoods_sffind_boundaries"] == "Old Cannery"
        and monday.start_time <= case["requested_datetime"] <= monday.end_time
    ]
    hours = [
        (case["closed_date"] - case["requested_datetime"]) / timedelta(hours=1)
        for case in cases
        if case["status_description"] == "Closed"
    ]
    shown = tiles(app)
    assert (shown["Cases"], shown["Not closed"]) == (str(len(cases)), str(len(cases) - len(hours)))
    assert float(shown[MEDIAN][:-2]) == pytest.approx(statistics.median(hours), abs=0.051)
    assert sum(chart_rows(app)["value"].to_pylist()) == len(cases)


def test_the_chart_leaves_a_gap_where_nothing_was_loaded():
    import_cases(
        "CaseID,Opened,Category", "1,2020-01-01,Tree", "2,2020-01-02,Noise", "3,2020-01-04,Tree"
    )
    app = opened("sfgov")
    app.selectbox(key="category").select("Tree")
    assert chart_rows(checked(app))["value"].to_pylist() == [1, 0, None, 1]


def test_cases_that_have_nothing_but_a_key_are_counted(warehouse_url):
    import_cases("CaseID", "1", "2")
    assert tiles(opened("sfgov"))["Cases"] == "2"


def test_a_choice_with_no_case_and_a_period_with_too_many_for_a_median(monkeypatch):
    for module in "page", "page_figures":
        monkeypatch.setattr(f"etl.sfgov.{module}.MAX_CLOSED_CASES", 1)
    import_cases(
        HEADER,
        "1,2024-03-01 08:00:00,2024-03-01 09:00:00,Closed,Tree,Alley",
        "2,2024-04-01 08:00:00,2024-04-01 10:00:00,Closed,Noise,Bay",
    )
    app = opened("sfgov")
    assert tiles(app)[MEDIAN] == "n/a" and "Choose a week or a month" in markup(app)
    assert tiles(opened("sfgov", period="2024-04"))[MEDIAN] == "2.0 h"
    nothing = tiles(opened("sfgov", period="2024-04", category="Tree"))
    assert nothing == {"Cases": "0", "Not closed": "0", "Closed": "n/a", MEDIAN: "n/a"}
