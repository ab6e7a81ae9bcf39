"""What each page shows, without a browser."""

from pathlib import Path

import pandas as pd
import pyarrow
import pytest

import etl
from etl.dashboard import reading
from etl.logs import LoadErrorGroups
from etl.logs import page as errors
from etl.sfgov import LoadDataset
from etl.sfgov import page as cases
from etl.taxi import TaxiReport
from etl.taxi import page as taxi
from etl.weather import WeatherReport
from etl.weather import demo as weather_demo
from etl.weather import page as weather
from tests.dashboard.viewing import checked, opened, tiles
from tests.support.running import attempt, build


def one(sql):
    return etl.Warehouse.of("any").query(sql)[0][0].as_py()


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("weather", "etl run weather"),
        ("mlb", "etl run mlb"),
        ("taxi", "etl run taxi"),
        ("sfgov", "etl run sfgov"),
        ("logs", "etl run logs --source FOLDER"),
        ("runs", "etl run PIPELINE"),
    ],
)
def test_a_page_with_no_data_gives_the_command_and_writes_nothing(module, command):
    assert {code.value for code in opened(module).code} == {command}
    assert not Path("data").exists()


def test_the_taxi_page_counts_the_unflagged_trips_of_the_chosen_months(demo):
    app = opened("taxi")
    kept = "FROM taxi_trips WHERE NOT (is_outside_month OR is_negative_fare OR ends_before_start)"
    assert tiles(app)["Trips"] == f"{one(f'SELECT count(*) {kept}'):,}"
    december = pd.Timestamp(2020, 12, 1)
    app.select_slider[0].set_range(december, december)
    app.radio[0].set_value("Takings, $")
    takings = one(f"SELECT sum(total_amount) {kept} AND file_month = '2020-12-01'")
    assert tiles(checked(app))["Takings"] == f"${takings:,.0f}"


def test_the_311_page_counts_the_chosen_category_and_shows_the_checks(demo):
    app = opened("sfgov")
    assert tiles(app)["Cases"] == f"{one('SELECT count(*) FROM sfgov_cases'):,}"
    assert "quarantined" in set(app.dataframe[1].value["outcome"])
    app.selectbox[0].select("Graffiti")
    where = "service_name = 'Graffiti' AND status_description <> 'Closed'"
    assert tiles(checked(app))["Not closed"] == str(
        one(f"SELECT count(*) FROM sfgov_cases WHERE {where}")
    )


def test_the_errors_page_leads_from_a_group_to_its_trace(demo):
    app = opened("logs")
    assert tiles(app)["Errors"] == f"{one('SELECT count(*) FROM log_errors'):,}"
    group = one("SELECT fingerprint FROM log_errors WHERE trace LIKE 'Traceback%'")
    app.selectbox[0].select(group)
    assert "\nTraceback" in checked(app).code[0].value


def test_the_climate_chart_follows_its_choices(demo):
    app = opened("weather")
    app.selectbox(key="years_of_climate_from").select(1990)
    app.selectbox(key="years_of_climate_to").select(2009)
    for grain, points in [("Decade", 2), ("Year", 20), ("Month", 240)]:
        app.radio[0].set_value(grain)
        [rows] = checked(app).get("vega_lite_chart")[-1].proto.datasets
        assert pyarrow.ipc.open_stream(rows.data.data).read_all().num_rows == points


def test_the_runs_page_shows_a_failure_with_its_cause(demo, monkeypatch):
    monkeypatch.setenv("ETL_WEATHER__CITIES", '["Pole @ 95,0"]')
    assert not attempt(WeatherReport()).ok
    app = opened("runs", faults=True)
    assert (tiles(app)["weather"], tiles(app)["mlb"]) == ("failing", "ok")
    assert any("not on the globe" in element.proto.body for element in app.get("html"))


@pytest.mark.parametrize(
    "server", [pytest.param("postgres_url", marks=pytest.mark.soak), "mariadb_url"]
)
def test_every_warehouse_gives_the_pages_the_same_figures(demo, server, request, monkeypatch):
    def figures():
        pages = {cases: "sfgov", errors: "logs", taxi: "taxi", weather: "weather"}
        return {
            (pipeline, name): rows.sort_values(list(rows.columns[:3]), ignore_index=True)
            for page, pipeline in pages.items()
            for name, rows in page._read(reading.Tables(pipeline)).items()
            if name != "datasets"
        }

    on_duckdb = figures()
    monkeypatch.setenv("ETL_WAREHOUSE", request.getfixturevalue(server))
    monkeypatch.setenv("ETL_OFFLINE", "1")
    build(TaxiReport(), LoadDataset(), LoadErrorGroups(), WeatherReport())
    for key, rows in figures().items():
        assert len(rows)
        pd.testing.assert_frame_equal(rows, on_duckdb[key], obj=str(key))


def import_cases(text):
    Path("cases.csv").write_text(text)
    build(LoadDataset(source="cases.csv"))


def test_the_311_chart_leaves_a_gap_where_nothing_was_loaded():
    import_cases("CaseID,Opened,Category\n1,2020-01-01,Tree\n2,2020-01-02,Noise\n3,2020-01-04,Tree")
    app = opened("sfgov")
    app.selectbox[0].select("Tree")
    rows, _ = checked(app).get("vega_lite_chart")[0].proto.datasets
    assert pyarrow.ipc.open_stream(rows.data.data).read_all()["value"].to_pylist() == [
        1,
        0,
        None,
        1,
    ]


def test_the_311_page_draws_cases_that_have_nothing_but_a_key():
    import_cases("CaseID\n1\n2\n")
    assert tiles(opened("sfgov"))["Cases"] == "2"


def test_two_places_of_one_name_differ_in_the_hottest_days(monkeypatch):
    with weather_demo.serve(Path.cwd()) as settings:
        for key, value in {**settings, "history_start": "2020-01-01"}.items():
            monkeypatch.setenv(f"ETL_WEATHER__{key.upper()}", str(value))
        build(WeatherReport(cities=["Home @ 1,2", "Home @ 3,4"], birth_year=2020))
    assert sorted(opened("weather").dataframe[0].value["city"]) == ["Home @ 1,2", "Home @ 3,4"]
