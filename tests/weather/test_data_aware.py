"""What each change fetches and rebuilds."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from etl.weather import LoadHistory, WeatherReport
from etl.weather import demo as weather
from etl.weather.places import Place
from tests.support.running import build

pytestmark = pytest.mark.usefixtures("clock")

BERN = Place("Bern", 46.95, 7.45)
FROM_HISTORY = ["LoadHistory", "LoadHotDays", "LoadHottestDay", "StageHistory"]
ONE_CITY = [
    "FetchCurrent",
    "FetchHistory",
    "FetchMatches",
    "LoadCurrent",
    "LoadPlace",
    "LocateCity",
    *FROM_HISTORY,
]
CLIMATE = ["FetchClimate", "LoadClimate", "StageClimate"]


def report(*cities, **options):
    return build(WeatherReport(cities=cities or ["Bern"], **options))


def test_a_second_run_does_nothing_and_a_new_city_fetches_only_that_city(service, sql):
    assert report().built == sorted([*ONE_CITY, *CLIMATE, "WeatherReport"])
    assert service.counts() == {"climate.csv": 1, "search": 1, "forecast": 1, "archive": 1}
    assert (report().built, service.counts()) == ([], {})

    result = report("Bern", "Basel")
    assert result.built == sorted([*ONE_CITY, "WeatherReport"])
    asked = [request.query.get("name") or request.query["latitude"] for request in service.taken()]
    assert asked == ["Basel", "47.56", "47.56"]


def test_a_new_threshold_or_birth_year_fetches_nothing(service, sql):
    report()
    service.taken()
    for threshold in (25, 30):
        assert "LoadHotDays" in (built := report(hot_day=threshold).built)
        assert set(built) <= {"LoadHotDays", "WeatherReport"}
        assert sql("SELECT sum(hot_days), min(threshold_c) FROM weather_hot_days") == sql(
            f"SELECT count(*), {threshold} FROM weather_daily "
            f"WHERE temperature_max_c >= {threshold}"
        )
    assert report(birth_year=2023).built == ["LoadHottestDay", "WeatherReport"]
    assert sql("SELECT year(day) FROM weather_hottest_day") == [(2023,)]
    assert service.counts() == {}


def test_an_edited_climate_file_rebuilds_only_the_climate_table(service, sql, monkeypatch):
    monkeypatch.setenv("ETL_WEATHER__CLIMATE_SOURCE", "mine.csv")
    Path("mine.csv").write_text(weather.climate_csv())
    report()
    service.taken()
    Path("mine.csv").write_text(weather.climate_csv() + "2016-01-01,3.5,0.1\r\n")
    assert report().built == [*CLIMATE, "WeatherReport"]
    assert service.counts() == {}
    assert sql("SELECT year_average_c FROM climate_monthly WHERE year = 2016") == [(3.5,)]


def test_current_weather_expires_and_each_observation_is_kept_once(
    service, clock, sql, monkeypatch
):
    monkeypatch.setenv("ETL_WEATHER__CURRENT_MAX_AGE_MINUTES", "5")
    report("Bern", "Basel")
    service.taken()
    clock.shift(timedelta(minutes=6))
    assert (report().built, service.counts()) == (
        ["FetchCurrent", "WeatherReport"],
        {"forecast": 1},
    )
    clock.shift(timedelta(minutes=10))
    assert report().built == ["FetchCurrent", "LoadCurrent", "WeatherReport"]
    assert service.counts() == {"forecast": 1}
    # A server that lags behind the others sends the first observation again.
    clock.shift(timedelta(minutes=-16))
    report()
    assert service.counts() == {"forecast": 1}
    assert sql("SELECT city, observed_at FROM weather_current ORDER BY 1, 2") == [
        ("Basel", datetime(2026, 9, 15, 10)),
        ("Bern", datetime(2026, 9, 15, 10)),
        ("Bern", datetime(2026, 9, 15, 10, 15)),
    ]


def test_only_the_unsettled_end_is_fetched_again(service, clock, sql):
    def on(*day):
        clock.move_to(datetime(*day, 10, tzinfo=UTC))
        build(LoadHistory(BERN))
        return service.ranges()

    assert on(2026, 9, 15) == [("2020-01-01", "2026-09-14")]
    assert on(2026, 9, 16) == [("2026-01-01", "2026-09-15")]
    assert on(2027, 2, 1) == [("2026-01-01", "2027-01-31")]
    service.maxima(lambda day, usual: {"2026-12-30": 19.5, "2026-12-31": None}.get(day, usual))
    assert on(2027, 6, 1) == [("2026-01-01", "2027-05-31")]
    assert on(2027, 6, 2) == [("2027-01-01", "2027-06-01")]

    days = (date(2027, 6, 2) - date(2020, 1, 1)).days
    assert sql(
        "SELECT count(*), count(DISTINCT day), count(temperature_max_c) FROM weather_daily"
    ) == [(days, days, days - 4)]
    assert sql("SELECT temperature_max_c FROM weather_daily WHERE day = '2026-12-30'") == [(19.5,)]


def test_an_unchanged_end_rebuilds_nothing(service, clock):
    build(LoadHistory(BERN))
    clock.shift(timedelta(hours=13))
    assert "LoadHistory" not in build(LoadHistory(BERN)).built
    assert service.counts() == {"archive": 2}


def test_another_history_start_fetches_only_the_years_that_are_lacking(service, sql, monkeypatch):
    build(LoadHistory(BERN))
    service.taken()
    recent = ("2026-01-01", "2026-09-14")
    for start, ranges in [
        ("2018-01-01", [("2018-01-01", "2019-12-31"), recent]),
        ("2024-01-01", [recent]),
    ]:
        monkeypatch.setenv("ETL_WEATHER__HISTORY_START", start)
        build(LoadHistory(BERN))
        assert service.ranges() == ranges
        assert sql("SELECT min(day) FROM weather_daily") == [(date.fromisoformat(start),)]


def test_a_forced_fetch_asks_for_settled_years_too(service, sql, monkeypatch):
    build(LoadHistory(BERN))
    service.taken()
    service.maxima(lambda day, usual: 1.5 if day == "2020-07-01" else usual)
    monkeypatch.setenv("ETL_FORCE", "FetchHistory")
    build(LoadHistory(BERN))
    assert service.ranges() == [("2020-01-01", "2026-09-14")]
    assert sql("SELECT temperature_max_c FROM weather_daily WHERE day = '2020-07-01'") == [(1.5,)]


def test_another_warehouse_is_filled_without_a_request(service, sql, monkeypatch):
    report()
    before = sql("SELECT * FROM weather_hot_days ORDER BY year")
    service.taken()
    monkeypatch.setenv("ETL_WEATHER__WAREHOUSE", "duckdb:///other.duckdb")
    report()
    assert (sql("SELECT * FROM weather_hot_days ORDER BY year"), service.counts()) == (before, {})
