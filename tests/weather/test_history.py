"""Gaps, partial years, birth years, and the cursor."""

import json
from datetime import date, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl import duck
from etl.weather import LoadHistory, WeatherReport
from etl.weather.history import SETTLES_AFTER, Coverage
from etl.weather.places import Place
from tests.support.running import attempt, build

BERN = Place("Bern", 46.95, 7.45)


def test_a_missing_day_is_not_a_cool_day(service, clock, sql):
    def maximum(day, _):
        if day.startswith(("2022", "2025-07")) or day > "2026-01-10":
            return None
        return {"08-01": 30, "08-02": 29.9, "08-03": 30}.get(day[5:], 10)

    service.maxima(maximum)
    build(task := WeatherReport(cities=["Bern"], birth_year=2025))
    assert sql(
        "SELECT year, hot_days, days_with_data, is_partial FROM weather_hot_days ORDER BY 1"
    ) == [
        (2020, 2, 366, False),
        (2021, 2, 365, False),
        (2022, None, 0, True),
        (2023, 2, 365, False),
        (2024, 2, 366, False),
        (2025, 2, 334, True),
        (2026, 0, 10, True),
    ]
    text = task.output()["text"].read_text()
    assert text.startswith("Bern in Canton of Bern, Switzerland (46.95, 7.45)\n")
    assert "2 in 2025 (partial: 334 days with data), 0 in 2026 (partial: 10 days with" in text
    assert "30.0 °C on 2025-08-01 (partial: 334 days with data)" in text
    assert "https://open-meteo.com/" in text


def test_a_birth_year_outside_the_history_gets_a_message(service, clock, sql):
    service.maxima(lambda day, usual: None if day.startswith("2022") else usual)
    build(WeatherReport(cities=["Bern"]))
    for year, message in [
        (1990, "1990 is outside the history, which starts in 2020. Set weather.history_start"),
        (1930, "ERA5 starts in 1940"),
        (2022, "no data for 2022"),
        (2040, "which ends in 2026"),
    ]:
        build(task := WeatherReport(cities=["Bern"], birth_year=year))
        assert message in task.output()["text"].read_text()
        assert sql("SELECT * FROM weather_hottest_day") == []


def test_an_impossible_temperature_is_quarantined(service, clock, sql):
    service.maxima(lambda day, usual: 999 if day == "2020-01-03" else usual)
    build(LoadHistory(BERN))
    assert sql("SELECT day FROM weather_daily ORDER BY day LIMIT 3")[2] == (date(2020, 1, 4),)
    [file] = Path("data/quarantine/weather").rglob("*.parquet")
    with duck.connect() as db:
        [(source, row, original)] = db.sql(
            f"SELECT source_file, source_row, original FROM {duck.parquet(file)}"
        ).fetchall()
    assert (Path(source).parent, row) == (Path("raw/weather/46.95,7.45/history"), 3)
    assert json.loads(original).items() >= {("day", "2020-01-03"), ("temperature_max_c", "999.0")}


def test_a_newer_cursor_is_refused(service, clock):
    build(LoadHistory(BERN))
    [path] = Path("data/raw").rglob("*.batch")
    manifest = json.loads(path.read_text())
    manifest["cursor"]["format"] = 99
    path.write_text(json.dumps(manifest))
    clock.shift(timedelta(days=1))
    assert "Upgrade etl" in attempt(LoadHistory(BERN)).error


@given(
    st.lists(
        st.tuples(
            st.dates(date(2018, 1, 1), date(2021, 12, 31)), st.integers(0, 500), st.integers(1, 400)
        ),
        min_size=1,
        max_size=6,
    )
)
def test_every_day_is_held_and_none_settles_early(runs):
    today, start = date(2022, 1, 1), runs[0][0]
    coverage, asked_on = Coverage("", 1, start, start), {}
    for start, pause, lag in runs:
        today += timedelta(pause)
        for first, last in coverage.ranges_to_fetch(start, today):
            days = [first + timedelta(n) for n in range((last - first).days + 1)]
            maxima = [1.0 if (today - day).days > lag else None for day in days]
            asked_on |= {day: (today, value) for day, value in zip(days, maxima, strict=True)}
            coverage = Coverage.from_cursor(coverage.with_reply(first, maxima, today).cursor())
        assert all(start + timedelta(n) in asked_on for n in range((today - start).days))
        for day, (asked, value) in asked_on.items():
            assert day >= coverage.unsettled or (value and asked - day >= SETTLES_AFTER)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cities": []}, "--cities"),
        ({"hot_day": 86}, "--hot-day"),
        ({"hot_day": float("nan")}, "--hot-day"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        WeatherReport(**options)
