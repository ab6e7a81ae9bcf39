import re
from datetime import date
from decimal import Decimal

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.demo import Response
from etl.taxi import LoadTrips, LoadZones, TaxiReport
from etl.taxi.demo import write_trips
from etl.taxi.tlc import months
from tests.support.running import attempt, build, command
from tests.taxi.support import DECEMBER, NOVEMBER, OCTOBER, csv_file, loaded, rows, trip


def line(trips, amount, **key):
    return {**key, "trips": trips, "total_amount": amount}


def test_the_report_counts_the_quarantined_trips(tlc):
    build(LoadTrips(source=csv_file(trip(), trip(), trip(total="free"))))
    build(TaxiReport())
    assert re.search(r"in quarantine +1\n", TaxiReport().output()["text"].read_text())


def test_the_report_adds_up_and_says_what_it_left_out(tlc, warehouse_url):
    source = csv_file(
        trip("2020-12-05 00:00:00", zone=1, total=10.10),
        trip("2020-12-05 23:59:59", zone=100, total=20.20),
        trip("2020-12-06 23:00:00", zone=101, total=0.03),
        trip("2020-12-06 07:30:00", zone="", total=""),
        trip("2020-12-07 07:30:00", zone=999, total=4),
        trip("2020-11-30 23:59:59", total=100),
        trip(fare=-5, total=-7),
        trip(dropoff="2020-12-01 00:00:00", fare=-1, total=-1),
    )
    build(LoadTrips(source=source))
    build(TaxiReport())
    assert TaxiReport().output()["json"].read_json() == {
        "color": "yellow",
        "start": "2020-12",
        "end": "2020-12",
        "invented": False,
        "credit": "Source: NYC Taxi and Limousine Commission, trip record data.",
        "quarantined": 0,
        **line(5, "34.33"),
        "left_out": {
            **line(3, "92.00"),
            "by_flag": [
                line(1, "100.00", flag="is_outside_month"),
                line(2, "-8.00", flag="is_negative_fare"),
                line(1, "-1.00", flag="ends_before_start"),
            ],
        },
        "by_month": [line(5, "34.33", month="2020-12")],
        "by_borough": [
            line(2, "4.00", borough="(no zone)"),
            line(2, "20.23", borough="Kingsmead"),
            line(1, "10.10", borough="Old Harbor"),
        ],
        "by_hour": [line(1, "10.10", hour=0), line(2, "4.00", hour=7), line(2, "20.23", hour=23)],
        "by_day": [
            line(2, "30.30", day="2020-12-05"),
            line(2, "0.03", day="2020-12-06"),
            line(1, "4.00", day="2020-12-07"),
        ],
    }
    assert rows('SELECT color, "day", trips, total_amount FROM taxi_daily ORDER BY 2')[0] == (
        *("yellow", date(2020, 12, 5), 2, Decimal("30.30")),
    )


def test_a_month_with_no_zones_or_only_flagged_trips_is_reported(tlc, warehouse_url):
    old = date(2010, 12, 1)
    build(LoadTrips(date(2011, 1, 1), source=csv_file(trip("2011-01-05 10:00:00", fare=-1))))
    build(report := TaxiReport(old, date(2011, 1, 1)))
    content = report.output()["json"].read_json()
    assert [line["borough"] for line in content["by_borough"]] == ["(no zone)"]
    assert [line["month"] for line in content["by_month"]] == ["2010-12"]
    assert content["trips"] + content["left_out"]["trips"] == loaded()[0]


def test_real_months_give_one_report_on_every_warehouse(
    recordings, postgres_url, mariadb_url, monkeypatch
):
    start, end = date(2023, 1, 1), date(2023, 2, 1)
    reports = []
    for number, url in enumerate(["duckdb:///w.duckdb", postgres_url, mariadb_url]):
        monkeypatch.setenv("ETL_WAREHOUSE", url)
        monkeypatch.setenv("ETL_DATA_DIR", f"data{number}")
        build(LoadZones(source=str(recordings / "taxi/taxi_zone_lookup.csv")))
        for month in (start, end):
            source = recordings / f"taxi/green_tripdata_{month:%Y-%m}.parquet"
            build(LoadTrips(month, "green", source=str(source)))
        build(report := TaxiReport(start, end, "green"))
        reports.append([file.read_text() for file in report.output().values()])
    assert reports[0] == reports[1] == reports[2]
    content = report.output()["json"].read_json()
    assert content["trips"] + content["left_out"]["trips"] == 68_211 + 64_809
    assert {"Manhattan", "N/A", "Unknown"} <= {line["borough"] for line in content["by_borough"]}


def test_adding_a_month_costs_one_month_and_leaves_the_others(tlc):
    build(TaxiReport(OCTOBER, NOVEMBER))
    assert build(TaxiReport(OCTOBER, NOVEMBER)).built == []
    summaries = ["TaxiByZone", "TaxiDaily", "TaxiFlagged", "TaxiHourly"]
    one_month = ["FetchTrips", "LoadTrips", *summaries, "TaxiReport"]
    assert build(TaxiReport(OCTOBER, DECEMBER)).built == one_month
    assert build(TaxiReport(NOVEMBER, color="green")).built == one_month
    assert build(TaxiReport(NOVEMBER)).built == ["TaxiReport"]
    content = TaxiReport(NOVEMBER).output()["json"].read_json()
    assert (
        content["trips"] + content["left_out"]["trips"],
        Decimal(content["total_amount"]) + Decimal(content["left_out"]["total_amount"]),
    ) == loaded("color = 'yellow' AND file_month = '2020-11-01'")


def test_a_report_depends_on_its_own_months_alone(tlc):
    build(LoadTrips(source=csv_file(trip("2020-12-05 01:00:00"))))
    build(TaxiReport())
    build(TaxiReport(NOVEMBER))
    assert build(TaxiReport()).built == []
    build(LoadTrips(source=csv_file(trip("2020-12-05 02:00:00"))))
    build(TaxiReport())
    assert [line["hour"] for line in TaxiReport().output()["json"].read_json()["by_hour"]] == [2]


def test_a_new_edition_or_a_dropped_table_reaches_the_report(tlc, monkeypatch):
    build(TaxiReport())
    monkeypatch.setenv("ETL_ALLOW_SHRINK", "LoadTrips")
    build(LoadTrips(source=csv_file(trip())))
    build(TaxiReport())
    assert TaxiReport().output()["json"].read_json()["trips"] == 1
    with duckdb.connect("data/warehouse.duckdb") as db:
        db.execute("DROP TABLE taxi_hourly")
    assert build(TaxiReport()).built == ["TaxiHourly"]
    assert rows('SELECT "hour", trips FROM taxi_hourly') == [(10, 1)]


def test_with_no_network_an_import_is_reported_without_boroughs(tmp_path):
    source = write_trips(tmp_path / "trips.parquet", "yellow", DECEMBER, 300)
    command("luigi", "--module", "etl.taxi", "LoadTrips", "--source", source)
    output = command("luigi", "--module", "etl.taxi", "TaxiReport", code=None)
    assert "FetchZones" in output
    assert "Traceback" not in output
    assert "zone lookup could not be loaded" in TaxiReport().output()["text"].read_text()
    assert len(TaxiReport().output()["json"].read_json()["by_day"]) == 31


def test_the_boroughs_appear_once_the_lookup_does(tlc):
    tlc.service = lambda request: (
        Response(b"a,b\n") if "misc" in request.path else tlc.host(request)
    )
    assert "no column location_id" in attempt(TaxiReport()).error
    assert TaxiReport().output()["json"].read_json()["by_borough"] is None
    tlc.service = tlc.host
    assert build(TaxiReport()).built == ["FetchZones", "LoadZones", "TaxiReport"]
    assert TaxiReport().output()["json"].read_json()["by_borough"]


def test_a_missing_month_stops_the_report_but_not_the_other_months(tlc):
    tlc.service = lambda r: Response(status=403) if "2020-11" in r.path else tlc.host(r)
    report = TaxiReport(OCTOBER, DECEMBER)
    assert not attempt(report).ok
    assert not report.output()["text"].exists()
    assert rows("SELECT DISTINCT file_month FROM taxi_daily ORDER BY 1") == [
        (OCTOBER,),
        (DECEMBER,),
    ]


def test_bad_options_are_named():
    assert "is before the start" in attempt(TaxiReport(DECEMBER, OCTOBER)).error
    assert "not published yet" in attempt(TaxiReport(DECEMBER, date(9999, 1, 1))).error
    assert "start in 2009-01" in attempt(TaxiReport(date(1020, 12, 1), DECEMBER)).error
    with pytest.raises(ValueError, match="2020-13 is not a month"):
        TaxiReport.from_str_params({"start": "2020-13"})
    with pytest.raises(etl.EtlError, match=r"--color.*'yellow' or 'green'"):
        TaxiReport(color="blue")
    assert TaxiReport(color="Green") is TaxiReport(DECEMBER, DECEMBER, "green")


@given(st.dates(date(2009, 1, 1), date(2022, 1, 1)), st.integers(0, 1000))
def test_a_range_has_the_month_of_each_of_its_days(start, length):
    days = [date.fromordinal(start.toordinal() + n) for n in range(length + 1)]
    assert months(start, days[-1]) == sorted({day.replace(day=1) for day in days})
