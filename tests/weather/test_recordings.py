"""Real replies and the real climate file, against answers worked out apart from this code."""

import json
from datetime import date, datetime, timedelta

import pytest

from etl.demo import Response
from etl.weather import LoadCurrent, LocateCity, WeatherReport
from etl.weather.places import Place
from tests.support.running import attempt, build


def test_trieste_and_the_climate_means_are_right_on_the_first_run_and_the_third(
    service, warehouse_url, clock, recordings, expected, sql, monkeypatch
):
    daily = json.loads((recordings / "weather/archive_trieste_2006_2026.json").read_text())["daily"]
    recorded = dict(zip(daily["time"], daily["temperature_2m_max"], strict=True))
    service.maxima(lambda day, _: recorded.get(day))
    monkeypatch.setenv("ETL_WEATHER__HISTORY_START", "2006-01-01")
    monkeypatch.setenv(
        "ETL_WEATHER__CLIMATE_SOURCE", str(recordings / "weather/global_climate_data.csv")
    )
    years = expected["weather/archive_trieste_2006_2026.json"]["years"]
    climate = expected["weather/global_climate_data.csv"]

    for run in range(3):
        if run == 2:
            monkeypatch.setenv("ETL_FORCE", "LoadHistory,LoadHotDays,LoadHottestDay,LoadClimate")
        build(WeatherReport(cities=["Trieste @ 45.64953,13.77678"], birth_year=2012))
        assert sql(
            'SELECT "year", hot_days, days_with_data, is_partial FROM weather_hot_days ORDER BY 1'
        ) == [(int(y), v["hot_days_ge"], v["days"], y == "2026") for y, v in years.items()]
        # 2012 has two hottest days.
        assert sql('SELECT city, "day", temperature_max_c FROM weather_hottest_day') == [
            ("Trieste", date.fromisoformat(years["2012"]["max_dates"][0]), years["2012"]["max"])
        ]
        assert sql("SELECT count(temperature_max_c) FROM weather_daily") == [(len(recorded),)]
        months = sql(
            "SELECT month_start, decade_average_c, year_average_c, calendar_month_average_c, "
            "decade_months_with_data, year_months_with_data FROM climate_monthly"
        )
        assert len(months) == climate["rows"]
        assert len({round(row[1], 9) for row in months}) == len(climate["decade"]) == 27
        for month, *found in months:
            decade = climate["decade"][str(month.year // 10 * 10)]
            year, calendar = climate["year"][str(month.year)], climate["month"][f"{month:%m}"]
            right = [decade["mean"], year["mean"], calendar["mean"], decade["n"], year["n"]]
            assert found == pytest.approx(right, abs=1e-6)
        clock.shift(timedelta(days=1))


@pytest.mark.parametrize(
    ("file", "city", "place", "area"),
    [
        ("paris_count2", "paris", Place("Paris", 48.85341, 2.3488), "Île-de-France, France"),
        (
            "paris_count2",
            "Paris, US",
            Place("Paris, Texas, US", 33.66094, -95.55551),
            "Texas, United States",
        ),
        (
            "brasilia",
            "Brasilia, brazil",
            Place("Brasília", -15.77972, -47.92972),
            "Federal District, Brazil",
        ),
    ],
)
def test_a_recorded_search_chooses_the_place(service, recordings, file, city, place, area):
    service.replace(
        "/v1/search", Response((recordings / f"weather/geocode_{file}.json").read_bytes())
    )
    build(LocateCity(city))
    assert LocateCity(city).chosen() == (place, area)


@pytest.mark.parametrize(
    ("file", "status", "message"),
    [
        ("geocode_no_result", 200, 'No place is called "Bern"'),
        ("error_400_bad_unit", 400, "asdfsfd"),
    ],
)
def test_a_recorded_refusal_is_explained(service, recordings, file, status, message):
    service.replace(
        "/v1/search", Response((recordings / f"weather/{file}.json").read_bytes(), status)
    )
    assert message in attempt(LocateCity("Bern")).error


def test_a_recorded_observation_is_stored_in_utc(service, recordings, sql):
    service.replace(
        "/v1/forecast", Response((recordings / "weather/current_brasilia.json").read_bytes())
    )
    build(LoadCurrent(Place("Brasília", -15.77972, -47.92972)))
    local = datetime(2026, 3, 8, 9)
    assert sql("SELECT * FROM weather_current") == [
        ("-15.77972,-47.92972", "Brasília", local + timedelta(hours=3), local, 21.7, 7.9, 66, 3)
    ]
