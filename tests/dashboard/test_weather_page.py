"""The Weather page."""

import itertools
import re
import tomllib
from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from etl.dashboard.reading import Tables
from etl.operate.runs import past_runs
from etl.weather import WeatherReport, page_figures, page_map
from etl.weather import demo as open_meteo
from tests.dashboard.pipeline_pages import (
    MARKUP,
    assert_whole_and_plain,
    axis_labels,
    chart_rows,
    chosen,
    narrow_screens,
    redraw,
    rows_of,
    saved,
    start_empty,
)
from tests.dashboard.viewing import boxes, checked, cut_off, enter, markup, opened
from tests.support.running import build, wait_until


def test_another_threshold_and_birth_year_are_answered_from_the_days(room):
    days = rows_of('SELECT * FROM weather_daily WHERE temperature_max_c IS NOT NULL ORDER BY "day"')
    page = room.open("weather?city=47.37,8.54&hot_day=27.5")
    enter(page, "Birth year", "1975")
    expect(page).to_have_url(re.compile("birth_year=1975"))

    hot = (day for day in days if day["city"] == "Zurich" and day["temperature_max_c"] >= 27.5)
    shown = {
        int(row["year"]): int(row["hot_days"] or 0) for row in saved(page, "Hot days in Zurich")
    }
    assert Counter(shown) == Counter(day["day"].year for day in hot)
    hottest = {row["city"]: row["day"] for row in saved(page, "Hottest day")}
    for city in "Basel", "Bern", "Zurich":
        own = (day for day in days if (day["city"], day["day"].year) == (city, 1975))
        assert hottest[city] == str(max(own, key=lambda day: day["temperature_max_c"])["day"])

    enter(page, "A hot day is at least, °C", "60")
    assert axis_labels(page) == ["0", "1"]
    labels = page.locator("svg.marks").nth(1).locator(".mark-text text")
    for _ in narrow_screens(page):
        assert cut_off(page) == []
        places = wait_until(lambda: boxes(labels))
        assert len(places) >= 3
        for a, b in itertools.combinations(places, 2):
            apart_x = a["x"] + a["width"] <= b["x"] or b["x"] + b["width"] <= a["x"]
            assert apart_x or abs(a["y"] - b["y"]) >= a["height"]


def test_a_city_is_added_from_the_page(room, request, tmp_path):
    city = f'--{MARKUP} "$(x)" @ 47,8'
    with open_meteo.serve(tmp_path) as settings:
        start_empty(room, request, weather={**settings, "history_start": "2024-01-01"})
        page = room.open("weather")
        enter(page, "Add a city", city)
        lines = page.locator("pre", has_text="[weather]").inner_text()
        assert tomllib.loads(lines)["weather"]["cities"] == ["Bern", "Basel", "Zurich", city]
        page.get_by_role("button", name="Fetch its weather").click()
        wait_until(lambda: any(run.status != "running" for run in past_runs("weather")))
    redraw(page)
    assert chosen(page, "City") == city.removesuffix(" @ 47,8")
    expect(page.get_by_role("heading", name="Hot days in")).to_contain_text(MARKUP)
    assert_whole_and_plain(page)


def test_the_usual_choices_give_what_the_pipeline_loaded(demo):
    years = page_figures.read_hot_days(Tables("weather"), 30.0)["years"]
    loaded = Tables("weather").query("weather_hot_days", "SELECT * FROM weather_hot_days")
    assert years.equals(loaded[years.columns].sort_values(["place_id", "year"], ignore_index=True))
    shown = opened("weather").dataframe[0].value
    assert {(row.city, row.day.date(), row.temperature_max_c) for row in shown.itertuples()} == {
        (row["city"], row["day"], row["temperature_max_c"])
        for row in rows_of("SELECT * FROM weather_hottest_day")
    }


def test_adding_a_city_to_the_demo_says_how_to_serve_it(demo):
    assert "etl demo --serve" in markup(opened("weather", new_city="Geneva"))


def test_the_climate_chart_follows_its_choices(demo):
    app = opened("weather", climate_from="1990", climate_to="2009")
    for grain, points in [("Decade", 2), ("Year", 20), ("Month", 240)]:
        app.radio(key="mean_by").set_value(grain)
        assert len(chart_rows(checked(app), -1)) == points


def test_the_hottest_days_are_of_one_year_and_every_place_whatever_their_runs(monkeypatch):
    with open_meteo.serve(Path.cwd()) as settings:
        for key, value in settings.items():
            monkeypatch.setenv(f"ETL_WEATHER__{key.upper()}", str(value))
        for place, start, born in ("1,2", "2020-07-01", 2021), ("3,4", "2021-01-01", 1990):
            monkeypatch.setenv("ETL_WEATHER__HISTORY_START", start)
            build(WeatherReport(cities=[f"Home @ {place}"], birth_year=born))

    def table(year):
        return opened("weather", birth_year=year).dataframe[0].value.set_index("city")

    assert table("2022")["day"].dt.year.to_dict() == {"Home @ 1,2": 2022, "Home @ 3,4": 2022}
    assert list(table("2020")["note"]) == ["only 184 days", "none for 2020"]
    assert list(table("1")["note"]) == ["none for 1"] * 2


_PIXEL = st.floats(-100, 100)


@given(st.lists(st.tuples(st.tuples(_PIXEL, _PIXEL), st.text("a", min_size=1, max_size=40))))
def test_no_label_of_the_map_covers_another_or_leaves_the_map(places):
    found = page_map.place_labels([dot for dot, _ in places], [label for _, label in places])
    placed = [box for box in found if box]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(placed, 2))
    assert all(abs(box.x) + box.width / 2 <= 140.001 for box in placed)
    assert len(places) != 1 or len(places[0][1]) > 35 or placed
