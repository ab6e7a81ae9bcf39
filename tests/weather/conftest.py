from datetime import UTC, datetime

import pytest
import time_machine

import etl
from etl.demo import Server
from etl.weather import demo as weather
from tests.weather.service import OpenMeteo


@pytest.fixture
def service(monkeypatch):
    """A loopback Open-Meteo that the settings point at, with a short history."""
    with Server(OpenMeteo()) as server:
        for key, value in {**weather.settings(server.url), "history_start": "2020-01-01"}.items():
            monkeypatch.setenv(f"ETL_WEATHER__{key.upper()}", value)
        monkeypatch.setenv("ETL_WEATHER__BIRTH_YEAR", "2021")
        yield server.service


@pytest.fixture
def clock():
    with time_machine.travel(datetime(2026, 9, 15, 10, 1, tzinfo=UTC)) as traveller:
        yield traveller


@pytest.fixture
def sql():
    def rows(query):
        table = etl.Warehouse.of("weather").query(query)
        return list(zip(*(column.to_pylist() for column in table.columns), strict=True))

    return rows
