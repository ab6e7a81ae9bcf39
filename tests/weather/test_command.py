"""The real commands, also when they are killed."""

import itertools
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from etl.demo import Response
from etl.weather import WeatherReport
from tests.support.kills import KILLS, Killer
from tests.support.running import build, command

REPORT = ["luigi", "--module", "etl.weather", "WeatherReport"]


def test_the_command_shows_the_place_chosen_and_fails_by_name(service):
    output = command(
        *REPORT, "--cities", '["Paris, US", "Atlantis"]', "--birth-year", 1990, code=None
    )
    assert '"Paris, US" as Paris, Texas, US @ 33.66,-95.56, in Texas, United States' in output
    assert 'No place is called "Atlantis"' in output
    assert "1990 is outside the history" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("kills", KILLS)
@pytest.mark.timeout(1800)
def test_killed_runs_land_every_row_once(service, warehouse_url, sql, monkeypatch, kills):
    """Each turn brings a new town, and for Bern an observation and a revision of every day."""
    start = datetime.now(UTC).date() - timedelta(days=100)
    monkeypatch.setenv("ETL_WEATHER__HISTORY_START", str(start))
    monkeypatch.setenv("ETL_WEATHER__BIRTH_YEAR", str(start.year))
    monkeypatch.setenv("ETL_WEATHER__CURRENT_MAX_AGE_MINUTES", "0")
    monkeypatch.setenv("ETL_WEATHER__HISTORY_MAX_AGE_HOURS", "0")

    def observation(request, response):
        if request.path != "/v1/forecast":
            return None
        reply = json.loads(response.body)
        reply["current"] |= {
            "time": f"2026-01-01T{turn // 60:02}:{turn % 60:02}",
            "temperature_2m": degrees,
        }
        return Response.json(reply)

    def figures(table, *aggregates):
        rows = sql(f"SELECT city, {', '.join(aggregates)} FROM {table} GROUP BY city")
        return {city: tuple(values) for city, *values in rows}

    def days():
        maxima = ("min(temperature_max_c)", "max(temperature_max_c)")
        return figures("weather_daily", 'count(*) - count(DISTINCT "day")', 'min("day")', *maxima)

    service.faults.append(observation)
    service.maxima(lambda day, usual: degrees)
    killer, towns = Killer(), {}
    for turn in itertools.chain([0], killer.turns(kills)):
        degrees = turn / 2
        cities = ["Bern", f"Town {turn} @ {degrees},8"]
        run = [*REPORT, "--cities", json.dumps(cities), "--hot-day", 0.5, "--workers", 2]
        if turn == 0:
            killer.undisturbed(*run)
        else:
            killer.kill(*run)
            assert days()["Bern"] in [
                (0, start, value, value) for value in (degrees - 0.5, degrees)
            ]
            build(WeatherReport(cities=cities, hot_day=0.5))

        towns |= {"Bern": degrees, f"Town {turn}": degrees}
        assert days() == {city: (0, start, value, value) for city, value in towns.items()}
        held = figures("weather_daily", "count(*)")
        assert min(held.values()) >= (100,)
        assert figures("weather_hot_days", "sum(hot_days)") == {
            city: held[city] if value else (0,) for city, value in towns.items()
        }
        assert figures("weather_hottest_day", "sum(temperature_max_c)") == {
            city: (value,) for city, value in towns.items()
        }
        assert figures("weather_current", "count(*)", "max(temperature_c)") == {
            city: (turn + 1 if city == "Bern" else 1, value) for city, value in towns.items()
        }
        assert list(Path("data").rglob("*.tmp*")) == []
