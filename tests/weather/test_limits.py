"""The free service's limits, its faults, and the paid service's key."""

import json
import socket
from datetime import timedelta
from pathlib import Path

import pytest

import etl
from etl.demo import Response
from etl.sources import rate_limit
from etl.weather import FetchCurrent, FetchHistory, WeatherReport, api, free_limits, probes
from etl.weather.demo import refusal
from etl.weather.places import Place
from tests.support.running import attempt, build

TEN = [Place(f"Town {n}", 40 + n, 8) for n in range(10)]
BERN = Place("Bern", 46.95, 7.45)


@pytest.fixture
def since_1960(service, monkeypatch):
    monkeypatch.delenv("ETL_WEATHER__HISTORY_START")


@pytest.fixture
def sleepless(clock, monkeypatch):
    """The limiter's waits move the clock, and take no time."""

    class Time:
        time = staticmethod(rate_limit.time.time)
        sleep = staticmethod(clock.shift)

    monkeypatch.setattr(rate_limit, "time", Time)


@pytest.mark.slow
def test_four_workers_and_ten_cities_stay_inside_the_limits(service, since_1960, sql, monkeypatch):
    monkeypatch.setitem(free_limits.SECONDS, "minute", 2.0)
    build(WeatherReport(cities=[str(place) for place in TEN]), workers=4)
    minutes = [used for (period, _), used in service.used.items() if period == "minute"]
    assert sum(minutes) > 1_700
    assert max(minutes) <= 600
    assert (service.refusals, service.most_at_once) == ([], 1)
    assert service.counts() == {"climate.csv": 1, "forecast": 10, "archive": 10}
    assert sql("SELECT count(DISTINCT city) FROM weather_hot_days") == [(10,)]


def test_a_minutes_limit_is_waited_out_with_progress(service, since_1960, sleepless, monkeypatch):
    shown = []
    monkeypatch.setattr(FetchHistory, "progress", lambda _, done, total, text: shown.append(text))
    build(*map(FetchHistory, TEN[:4]))
    assert service.refusals == []
    assert len(shown) > 50
    assert shown[-1].endswith("s for Open-Meteo's limit")


def test_a_minute_used_up_by_others_at_this_address_is_waited_out(service, sleepless):
    service.used[service.window("minute")] = 600
    build(FetchCurrent(BERN))
    assert (service.refusals, service.counts()) == (["Minutely"], {"forecast": 2})


@pytest.mark.parametrize(("period", "renewed"), [("hour", "11:00"), ("day", "00:00")])
def test_a_longer_limit_stops_the_run_and_keeps_what_was_fetched(
    service, clock, sql, monkeypatch, period, renewed
):
    monkeypatch.setenv(f"ETL_WEATHER__CALLS_PER_{period.upper()}", "45")
    task = WeatherReport(cities=[str(place) for place in TEN[:3]])
    error = attempt(task).error
    assert f"calls for this {period} are used up" in error
    assert f"after {renewed} UTC" in error
    assert service.counts()["archive"] == 2
    assert sql("SELECT count(DISTINCT city) FROM weather_daily") == [(2,)]

    clock.shift(timedelta(hours=1 if period == "hour" else 14))
    build(task)
    assert [start for start, _ in service.ranges()].count("2020-01-01") == 1


@pytest.mark.parametrize("period", ["hour", "day"])
def test_the_services_own_refusal_ends_all_requests_of_the_run(service, clock, period):
    service.used[service.window(period)] = 10_000
    error = attempt(WeatherReport(cities=["Bern", "Basel", "Zurich"])).error
    assert f"calls for this {period} are used up" in error
    assert len(service.refusals) == 1


def calls_counted():
    usage = json.loads(Path("data/state/rate-limits/open-meteo.json").read_text())
    return sum(cost for _, cost in usage["calls"])


@pytest.mark.parametrize(
    "response",
    [
        Response(b'{"daily": {"time": ["2020-01-01Unexpected error while streaming data'),
        Response(b"{", headers={"Content-Length": "500"}),
        refusal("Too many concurrent requests", 429),
        refusal("The service is overloaded", 503),
    ],
)
def test_a_passing_fault_is_retried_and_counted_as_the_service_counts_it(service, clock, response):
    service.replace("/v1/archive", response, times=2)
    build(FetchHistory(BERN))
    assert (FetchHistory(BERN).output().count(), service.counts()) == (1, {"archive": 3})
    assert calls_counted() == pytest.approx(service.used[service.window("day")])


def test_an_outage_costs_nothing(since_1960, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ETL_WEATHER__ARCHIVE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert "Cannot reach" in attempt(FetchHistory(BERN)).error
    assert calls_counted() == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply: reply["daily"]["temperature_2m_max"].pop(),
        lambda reply: reply["daily"]["time"].reverse(),
        lambda reply: reply["daily"]["temperature_2m_max"].__setitem__(3, "hot"),
        lambda reply: reply["daily_units"].update(temperature_2m_max="°F"),
        lambda reply: reply.clear(),
    ],
)
def test_a_reply_of_the_wrong_shape_is_not_kept(service, spoil):
    def fault(request, response):
        spoil(reply := json.loads(response.body))
        return Response.json(reply)

    service.faults.append(fault)
    assert "Check weather.archive_url" in attempt(FetchHistory(BERN)).error
    assert FetchHistory(BERN).output().count() == 0


def test_history_asks_for_one_model_and_local_days(service):
    build(FetchHistory(BERN))
    assert service.taken()[0].query.items() >= {"models": "era5", "timezone": "auto"}.items()


def test_a_key_is_sent_lifts_the_limits_and_is_written_nowhere(service, monkeypatch):
    monkeypatch.setenv("ETL_WEATHER__API_KEY", "k3y-s3cret")
    monkeypatch.setenv("ETL_WEATHER__CALLS_PER_HOUR", "1")
    service.replace("/v1/search", refusal("The API key k3y-s3cret is invalid"), name="Basel")
    error = attempt(WeatherReport(cities=["Bern", "Basel"])).error
    assert "is invalid (Check weather.api_key.)" in error
    sent = {(r.path, r.headers["X-Api-Key"], r.query.get("apikey")) for r in service.taken()}
    assert sent == {
        ("/climate.csv", None, None),
        ("/v1/search", "k3y-s3cret", "k3y-s3cret"),
        ("/v1/forecast", "k3y-s3cret", None),
        ("/v1/archive", "k3y-s3cret", None),
    }
    files = [path.read_bytes() for path in Path("data").rglob("*") if path.is_file()]
    assert not any(b"k3y-s3cret" in content for content in [*files, error.encode()])


@pytest.mark.parametrize(
    ("url", "paid"),
    [
        (
            "https://api.open-meteo.com/v1/forecast",
            "https://customer-api.open-meteo.com/v1/forecast",
        ),
        (
            "https://archive-api.open-meteo.com/v1/",
            "https://customer-archive-api.open-meteo.com/v1/",
        ),
        ("https://customer-api.open-meteo.com/v1/", "https://customer-api.open-meteo.com/v1/"),
        ("https://api.example.org/v1/", "https://api.example.org/v1/"),
    ],
)
def test_a_key_goes_to_the_paid_host(url, paid):
    assert api.paid_url(url) == paid


def test_probes_ask_each_source_once_and_write_nothing(service):
    assert "Bern reached" in [probe() for probe in probes().values()][2]
    assert service.counts() == {"search": 1, "forecast": 1, "archive": 1, "climate.csv": 1}
    assert not Path("data").exists()
    service.replace("/v1/search", Response.json({"hello": 1}))
    with pytest.raises(etl.EtlError, match=r"weather\.geocoding_url"):
        probes()["geocoding"]()
