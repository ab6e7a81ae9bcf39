"""Fetching from TLC's host: delays, new editions and faults."""

from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import pytest
import time_machine

import etl
from etl.demo import Response
from etl.taxi import CatchUpTrips, FetchTrips, LoadTrips, TaxiReport, probes
from etl.taxi.demo import write_trips
from tests.support.running import attempt, build, command
from tests.taxi.support import DECEMBER, NOVEMBER, csv_file, loaded, published, rows, trip

FILE = "yellow_tripdata_2020-12.parquet"


def days_later(days):
    return time_machine.travel(datetime.now(UTC) + timedelta(days=days))


def on(day):
    """The invented host has the months that began at least 85 days before."""
    return time_machine.travel(datetime.fromisoformat(f"{day} 12:00Z"))


def test_a_month_is_asked_about_weekly_and_replaced_if_republished(tlc):
    assert build(LoadTrips()).built == ["FetchTrips", "LoadTrips"]
    assert loaded() == published(tlc.host.folder / FILE)
    with days_later(6):
        assert build(LoadTrips()).built == []
    with days_later(8):
        assert build(LoadTrips()).built == ["FetchTrips"]
    assert ["If-None-Match" in request.headers for request in tlc.requests] == [False, True]

    second = write_trips(tlc.host.folder / FILE, "yellow", DECEMBER, 1900, edition=1)
    with days_later(16):
        build(LoadTrips())
    assert loaded() == published(second)
    assert len(FetchTrips().output().editions()) == 2


@pytest.mark.parametrize("reply", [Response(status=503), Response(status=403), Response(b"<html>")])
def test_a_failed_recheck_is_reported_and_holds_back_nothing(tlc, monkeypatch, reply):
    build(TaxiReport())
    report = TaxiReport().output()["json"].read_json()
    tlc.service = lambda request: reply if FILE in request.path else tlc.host(request)
    with days_later(8):
        result = attempt(TaxiReport())
        assert not result.ok
        assert "FetchTrips(month=2020-12" in result.error
        assert result.built == ["FetchZones"]

        monkeypatch.setenv("ETL_WAREHOUSE", "duckdb:///another.duckdb")
        assert not attempt(TaxiReport()).ok
        assert loaded() == published(tlc.host.folder / FILE)
        assert TaxiReport().output()["json"].read_json() == report

        tlc.service = tlc.host
        assert build(TaxiReport()).built == ["FetchTrips"]


def test_a_cut_download_resumes_in_the_next_run(tlc):
    def cutting(request):
        whole = tlc.host(request)
        if "Range" in request.headers:
            return Response(status=503)
        headers = {**whole.headers, "Content-Length": str(len(whole.body))}
        return replace(whole, body=whole.body[:100_000], headers=headers)

    path = write_trips(tlc.host.folder / FILE, "yellow", DECEMBER, 20_000)
    tlc.service = cutting
    assert not attempt(LoadTrips()).ok
    assert not FetchTrips().output().exists()
    tlc.service = tlc.host
    build(LoadTrips())
    assert tlc.requests[-1].headers["Range"] not in (None, "bytes=0-")
    assert FetchTrips().output().path.read_bytes() == path.read_bytes()


def test_a_file_with_no_footer_is_not_kept(tlc):
    path = write_trips(tlc.host.folder / FILE, "yellow", DECEMBER, 100)
    path.write_bytes(path.read_bytes()[:-20])
    assert "incomplete Parquet" in attempt(LoadTrips()).error
    assert not FetchTrips().output().exists()


@pytest.mark.parametrize(
    ("month", "color", "message"),
    [
        (date(2024, 5, 1), "yellow", "not published yet"),
        (date(2030, 1, 1), "yellow", "not published yet"),
        (date(2022, 1, 1), "yellow", "not blocked"),
        (date(2013, 12, 1), "green", "start in 2014-01"),
    ],
)
def test_a_refusal_is_explained_by_the_months_age(tlc, month, color, message):
    tlc.service = lambda request: Response(status=403)
    with on("2024-06-15"):
        assert message in attempt(LoadTrips(month, color)).error


def test_an_import_stands_until_a_fetch_is_forced(tlc, monkeypatch):
    build(LoadTrips(source=csv_file(trip())))
    with days_later(30):
        assert build(LoadTrips()).built == []
    assert tlc.requests == []
    monkeypatch.setenv("ETL_FORCE", "FetchTrips")
    build(LoadTrips())
    assert loaded() == published(tlc.host.folder / FILE)


def test_catching_up_stops_at_the_newest_month_without_failing(tlc):
    months = "SELECT DISTINCT file_month FROM taxi_daily ORDER BY 1"
    with on("2021-01-10"):
        assert build(CatchUpTrips(NOVEMBER)).built == ["FetchNewestMonth"]
    with on("2021-02-10"):
        build(CatchUpTrips(NOVEMBER))
        assert rows(months) == [(NOVEMBER,)]
    with on("2021-02-11"):
        assert build(CatchUpTrips(NOVEMBER)).built == ["FetchNewestMonth"]
    with on("2021-03-10"):
        build(CatchUpTrips(NOVEMBER))
        assert rows(months) == [(NOVEMBER,), (DECEMBER,)]
    assert TaxiReport(NOVEMBER, DECEMBER).output()["text"].exists()


def test_catching_up_fails_if_the_host_refuses_every_month(tlc):
    tlc.service = lambda request: Response(status=403)
    assert "not blocked" in attempt(CatchUpTrips()).error


def test_range_monthly_backfills_from_the_command_line(tlc):
    arguments = "--module etl.taxi RangeMonthly --of LoadTrips --start 2020-11 --stop 2021-01"
    options = ("--of-params", '{"color": "green"}', "--workers", 2)
    assert "Warning" not in command("luigi", *arguments.split(), *options)
    assert rows("SELECT DISTINCT color, file_month FROM taxi_trips ORDER BY 2") == [
        ("green", NOVEMBER),
        ("green", DECEMBER),
    ]


def test_probes_describe_the_host_or_say_what_is_wrong(tlc, tmp_path):
    with on("2021-03-10"):
        assert [probe() for probe in probes().values()] == [
            "yellow trips up to 2020-12",
            "265 zones",
        ]
    assert not (tmp_path / "data").exists()
    tlc.service = lambda request: Response(b"<html>")
    for probe in probes().values():
        with pytest.raises(etl.EtlError, match=r"taxi\.url"):
            probe()
