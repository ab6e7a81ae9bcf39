"""The Errors page."""

import csv
from datetime import date
from pathlib import Path

import pytest
from playwright.sync_api import expect

import etl
from etl.dashboard.reading import Tables
from etl.logs import ErrorReport, LoadErrors, page_figures
from etl.logs.page_figures import Selection
from tests.dashboard.pipeline_pages import (
    MARKUP,
    assert_whole_and_plain,
    chart_rows,
    chosen,
    figures,
    one,
    redraw,
    rows_of,
    saved,
    start_empty,
)
from tests.dashboard.viewing import checked, choose, markup, notices, opened, redrawn, tiles
from tests.support.running import build


def traceback(function, exception):
    frame = f'  File "shop.py", line 1, in {function}'
    return f"Traceback (most recent call last):\n{frame}\n{exception}\n"


def log(folder, *entries):
    """Add errors to a log. Each is a time, a message and any further lines."""
    folder.mkdir(exist_ok=True)
    with (folder / "app.log").open("a") as file:
        for at, message, *more in entries:
            file.write(f"{at},000 ERROR [main] shop: {message}\n{''.join(more)}")


def loaded(*entries):
    log(Path("logs"), *entries)
    build(LoadErrors(source="logs"))


def stats(day):
    with (etl.data_dir() / f"reports/logs/{day}/error_stats.csv").open() as file:
        return list(csv.DictReader(file))


def test_from_no_errors_to_the_worst_of_a_day_and_its_trace(room, request, tmp_path):
    logs = tmp_path / "logs"
    start_empty(room, request, logs={"source": str(logs), "timezone": "Europe/Zurich"})
    logs.mkdir()
    (logs / "app.log").write_text("2024-03-01 09:00:00,000 INFO [main] shop: Started\n")
    build(LoadErrors())
    page = room.open("logs")
    assert figures(page) == {"Errors": "No errors"}

    log(
        logs,
        *[("2024-03-01 10:00:00", "Disk 1 is full")] * 9,
        ("2024-03-01 11:00:00", "Order 1 failed", traceback("first", "KeyError: 'price'")),
        ("2024-03-02 08:00:00", "Disk 2 is full"),
        ("2024-03-02 09:00:00", "Order 3 failed", traceback("second", "KeyError: 'price'")),
        ("2024-03-02 09:30:00", "Order 2 failed", traceback(MARKUP, "KeyError: 'price'")),
        ("2024-03-02 10:00:00", f"=1+1 {MARKUP}"),
    )
    build(ErrorReport())
    redraw(page)
    assert figures(page)["Errors"] == "14"
    assert chosen(page, "Group") == "Disk 1 is full"
    expect(page.locator(".key").last).to_contain_text(MARKUP)

    choose(page, "Period", "2024-03-02")
    groups = saved(page, "Groups")
    assert groups == [{column: row[column] for column in groups[0]} for row in stats("2024-03-02")]
    assert [row["error"] for row in groups] == [
        "Order 3 failed",
        "Disk 2 is full",
        f"'=1+1 {MARKUP}",
    ]
    choose(page, "Group", "=1+1")
    assert figures(page)["This group"] == "New"

    page.get_by_role("textbox", name="Search").fill("keyerror")
    with redrawn(page):
        page.keyboard.press("Enter")
    assert figures(page) == {
        "Matching errors": "2",
        "Groups": "1",
        "New groups": "0",
        "This group": "Seen before",
        "First seen": "2024-03-01",
        "Last seen": "2024-03-02",
    }
    first, last = (page.locator(".tile", has_text=label) for label in ("First seen", "Last seen"))
    expect(first.last).to_contain_text("at 11:00:00 Europe/Zurich\napp.log, line 11,")
    expect(last).to_contain_text("at 09:30:00 Europe/Zurich\napp.log, line 20,")
    trace = page.locator("pre")
    expect(trace).to_have_text(f"Order 2 failed\n{traceback(MARKUP, 'KeyError: ')[:-1]}'price'")
    assert trace.evaluate("box => box.scrollHeight <= box.clientHeight")

    # A larger group and a later day would both be the default now.
    larger = [("2024-03-02 12:00:00", "No stock", traceback("count", "KeyError: 'stock'"))] * 5
    log(logs, *larger, ("2024-03-03 12:00:00", "Disk 3 is full"))
    build(LoadErrors())
    redraw(page)
    assert figures(page)["Matching errors"] == "7"
    assert chosen(page, "Group") == "Order 3 failed (KeyError)"
    assert_whole_and_plain(page)


def test_every_day_of_the_demo_agrees_with_its_report(demo):
    for row in rows_of('SELECT DISTINCT "day" FROM log_errors'):
        found = page_figures.read_groups(Tables("logs"), Selection(row["day"], row["day"]))
        columns = ["error", "exception", "fingerprint", "occurrence"]
        assert found["groups"][columns].astype(str).values.tolist() == [
            [group[column] for column in columns] for group in stats(row["day"])
        ]
        assert list(found["groups"]["is_new"]) == [g["is_new"] == "true" for g in stats(row["day"])]


def test_a_group_leads_to_its_trace(demo):
    app = opened("logs")
    assert tiles(app)["Errors"] == f"{one('SELECT count(*) FROM log_errors'):,}"
    group = one("SELECT fingerprint FROM log_errors WHERE trace LIKE 'Traceback%'")
    app.selectbox(key="group").select(group)
    assert "\nTraceback" in checked(app).code[0].value


def test_a_search_takes_its_text_literally_in_messages_types_and_traces(warehouse_url):
    loaded(
        ("2024-03-01 10:00:00", "Disk 100% full"),
        ("2024-03-01 10:00:00", "Disk 1000 full"),
        ("2024-03-01 10:00:01", "Überweisung failed: it's C:\\a_b"),
        ("2024-03-01 10:00:02", "Order failed", traceback("pay", "KeyError: 'price'")),
        ("2024-03-01 10:00:03", "Order failed", traceback("ship", "KeyError: 'price'")),
    )
    day = date(2024, 3, 1)
    expected = {"": 5, "DISK": 2, "0%": 1, "_": 1, "ÜBERweisung": 1, "it's c:\\": 1, "$first": 0}
    for search, count in (expected | {"KeyError": 2, "in pay": 1}).items():
        days = page_figures.read_groups(Tables("logs"), Selection(day, day, search))["days"]
        assert days["occurrence"].sum() == count, search
    app = opened("logs", search="in pay")
    assert "in pay" in app.code[0].value
    assert tiles(opened("logs", search="nowhere"))["Matching errors"] == "0"


def test_a_long_period_is_drawn_by_month_and_a_long_trace_is_cut():
    frames = "\tat a.B.c(B.java:1)\n" * 2000
    loaded(("2023-01-05 10:00:00", "Boom"), ("2024-03-01 10:00:00", "Boom", frames))
    assert tiles(opened("logs"))["Errors"] == "1"
    app = opened("logs", period="all")
    assert chart_rows(app)["time"].to_pylist() == ["2023-01", "2024-03"]
    assert len(app.code[0].value) < 20_100 and "The trace is cut short" in markup(app)


def test_errors_with_no_time_are_not_taken_for_no_errors():
    Path("logs").mkdir()
    Path("logs/app.log").write_text("2024-02-28 09:00:00,000 INFO [main] shop: Started\n")
    loaded(("2024-02-31 10:00:00", "Boom"))
    app = opened("logs")
    assert tiles(app) == {}
    assert any("could not be read: 1." in notice for notice in notices(app))


@pytest.mark.parametrize(
    ("days", "first", "last"),
    [
        (["2024-01-01", "2024-03-01"], "2024-02-01", "2024-03-01"),
        (["2024-02-28", "2024-03-01", "2031-01-01"], "2024-02-28", "2024-03-01"),
        (["2031-01-01"], "2031-01-01", "2031-01-01"),
    ],
)
def test_the_latest_days_leave_out_those_of_a_wrong_clock(days, first, last):
    periods = page_figures.periods(list(map(date.fromisoformat, days)), today=date(2024, 3, 5))
    assert (str(periods["30-days"].first), str(periods["30-days"].last)) == (first, last)
    assert set(days) < set(periods)
