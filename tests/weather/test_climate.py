"""A user's own copy of the climate file."""

import random
from datetime import date
from fractions import Fraction
from pathlib import Path

import pytest

from etl.weather import LoadClimate, WeatherReport
from tests.support.running import attempt, build

CLEAN = "dt,LandAverageTemperature\n1899-11-01,5.5\n1899-12-01,\n1900-01-01,2.25\n1900-02-01,3.75\n"
MONTHS = [
    (date(1899, 11, 1), 5.5, 5.5, 1),
    (date(1899, 12, 1), None, 5.5, 1),
    (date(1900, 1, 1), 2.25, 3.0, 2),
    (date(1900, 2, 1), 3.75, 3.0, 2),
]
QUERY = (
    "SELECT month_start, land_average_c, decade_average_c, year_months_with_data "
    "FROM climate_monthly ORDER BY 1"
)


@pytest.fixture
def file(service, monkeypatch):
    monkeypatch.setenv("ETL_WEATHER__CLIMATE_SOURCE", "my climate.csv")
    return Path("my climate.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        # A spreadsheet has no dates before 1900, so it leaves those as text and respells the rest.
        CLEAN.replace("1900-01-01", "1/1/1900").replace("1900-02-01", "2/1/1900"),
        CLEAN.replace("1900-01-01", "01/01/1900").replace("1900-02-01", "01/02/1900"),
        "\ufeffKlima;\r\n;\r\nDT;landaveragetemperature\r\n1899-11-01;5,5\r\n1899-12-01;\r\n"
        "01.01.1900;2,25\r\n01.02.1900;3,75\r\n;\r\n",
    ],
)
def test_a_copy_saved_from_a_spreadsheet_gives_the_same_table(file, sql, text):
    file.write_text(text, encoding="utf-8", newline="")
    build(LoadClimate())
    assert sql(QUERY) == MONTHS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1900-02-15,4\n", "month_start"),
        ("dt,Rain\n1900-01-01,3\n", "LandAverageTemperature"),
        ("dt,LandAverageTemperature\n", "row"),
        (
            "dt,LandAverageTemperature\n" + "".join(f"1900-0{n}-01,5{n}\n" for n in range(1, 9)),
            "land_average_c",
        ),
    ],
)
def test_a_bad_file_leaves_the_last_good_table(file, sql, text, message):
    file.write_text(CLEAN)
    build(LoadClimate())
    file.write_text(text)
    assert message in attempt(LoadClimate()).error
    assert sql(QUERY) == MONTHS


def test_each_mean_is_the_nearest_double_to_the_exact_one(file, sql, warehouse_url):
    dice = random.Random(0)
    months = [date(year, month, 1) for year in range(1888, 1913) for month in range(1, 13)]
    known = {m: f"{dice.uniform(-5, 20):.3f}" for m in dice.sample(months[12:], 250)}
    lines = (f"{month},{known.get(month, '')}\n" for month in dice.sample(months, len(months)))
    file.write_text("dt,LandAverageTemperature\n" + "".join(lines))
    build(task := LoadClimate())

    def mean(period, month):
        values = [Fraction(text) for m, text in known.items() if period(m) == period(month)]
        return float(sum(values) / len(values)) if values else None

    periods = (lambda m: m.year, lambda m: m.year // 10, lambda m: m.month)
    assert sql(
        "SELECT year_average_c, decade_average_c, calendar_month_average_c "
        "FROM climate_monthly ORDER BY month_start"
    ) == [tuple(mean(period, month) for period in periods) for month in months]
    assert list(task.output().columns().values()) == [
        "DATE", *["DOUBLE"] * 2, *["INTEGER"] * 2, *["DOUBLE"] * 3, *["INTEGER"] * 2,
    ]  # fmt: skip


def test_a_bad_file_does_not_hold_back_the_cities(file, sql):
    file.write_text("<html>Sign in</html>")
    assert "Climate" in attempt(WeatherReport(cities=["Bern"])).error
    assert sql("SELECT city FROM weather_hottest_day") == [("Bern",)]
