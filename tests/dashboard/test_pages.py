"""What holds for the pages of all five pipelines."""

from datetime import date
from pathlib import Path

import pandas as pd
import pytest

from etl.dashboard import reading
from etl.logs import LoadErrorGroups
from etl.logs import page_figures as errors
from etl.sfgov import LoadDataset
from etl.sfgov import page_figures as cases
from etl.taxi import TaxiReport
from etl.taxi import page_figures as taxi
from etl.weather import WeatherReport
from etl.weather import page_figures as weather
from tests.dashboard.pipeline_pages import one
from tests.dashboard.viewing import opened, tiles
from tests.support.running import attempt, build


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("weather", "etl run weather"),
        ("mlb", "etl run mlb"),
        ("taxi", "etl run taxi"),
        ("sfgov", "etl run sfgov"),
        ("logs", "etl run logs --source FOLDER"),
        ("overview", "etl run PIPELINE"),
        ("runs", "etl run PIPELINE"),
    ],
)
def test_a_page_with_no_data_gives_the_command_and_writes_nothing(module, command):
    assert {code.value for code in opened(module).code} == {command}
    assert not Path("data").exists()


def test_the_overview_shows_a_failure_with_its_cause(demo, monkeypatch):
    monkeypatch.setenv("ETL_WEATHER__CITIES", '["Pole @ 95,0"]')
    assert not attempt(WeatherReport()).ok
    app = opened("overview", faults=True)
    assert (tiles(app)["weather"], tiles(app)["mlb"]) == ("failing", "ok")
    assert any("not on the globe" in element.proto.body for element in app.get("html"))


@pytest.mark.parametrize(
    "server", [pytest.param("postgres_url", marks=pytest.mark.soak), "mariadb_url"]
)
def test_every_warehouse_gives_the_pages_the_same_figures(demo, server, request, monkeypatch):
    week = pd.Period(one("SELECT max(requested_datetime) FROM sfgov_cases"), "W") - 1
    found = errors.Selection(date.min, date.max, "keyerror")
    group = one("SELECT fingerprint FROM log_errors WHERE exception = 'KeyError'")
    readings = [
        ("logs", errors.read_days),
        ("logs", errors.read_groups, found),
        ("logs", errors.read_occurrences, found, group),
        ("sfgov", cases.read_overview),
        ("sfgov", cases.read_selection, cases.Selection(week, "Graffiti", "Old Cannery")),
        ("taxi", taxi.read),
        ("weather", weather.read),
        ("weather", weather.read_hot_days, 27.5),
        ("weather", weather.read_hottest_days, 1975),
    ]

    def figures():
        return {
            (pipeline, read, name): rows.sort_values(list(rows.columns[:3]), ignore_index=True)
            for pipeline, read, *choices in readings
            for name, rows in read(reading.Tables(pipeline), *choices).items()
            if name not in ("datasets", "pending")
        }

    on_duckdb = figures()
    monkeypatch.setenv("ETL_WAREHOUSE", request.getfixturevalue(server))
    monkeypatch.setenv("ETL_OFFLINE", "1")
    build(TaxiReport(), LoadDataset(), LoadErrorGroups(), WeatherReport())
    for key, rows in figures().items():
        assert len(rows)
        pd.testing.assert_frame_equal(rows, on_duckdb[key], obj=str(key))
