"""The `[weather]` section of the settings, and the types of the tasks' options."""

import json
from datetime import date
from typing import Annotated, Any, ClassVar

import luigi
from pydantic import Field, SecretStr

import etl
from etl.weather.places import Place

# Berkeley Earth's series may not be shipped (CC BY-NC-SA), so it is fetched from a fixed commit.
CLIMATE_URL = (
    "https://raw.githubusercontent.com/astronomer/airflow-quickstart/"
    "5d03d24fa9694f9d6b2bc1fb4103261487119256/include/climate_data/global_climate_data.csv"
)

_City = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f]*$")]


class WeatherSettings(etl.PipelineSettings):
    section: ClassVar[str] = "weather"

    cities: etl.Many[_City] = Field(("Bern", "Basel", "Zurich"), min_length=1, max_length=500)
    hot_day: float = Field(30.0, ge=-60, le=60)
    birth_year: int = Field(1990, ge=1, le=9999)
    history_start: date = Field(date(1960, 1, 1), ge=date(1940, 1, 1))
    climate_source: str = Field(CLIMATE_URL, min_length=1)

    current_max_age_minutes: float = Field(15, ge=0, le=60 * 24 * 366)
    history_max_age_hours: float = Field(12, ge=0, le=24 * 366)

    geocoding_url: etl.Url = "https://geocoding-api.open-meteo.com/v1/search"
    forecast_url: etl.Url = "https://api.open-meteo.com/v1/forecast"
    archive_url: etl.Url = "https://archive-api.open-meteo.com/v1/archive"
    api_key: SecretStr | None = None
    calls_per_minute: int = Field(600, ge=1)
    calls_per_hour: int = Field(5_000, ge=1)
    calls_per_day: int = Field(10_000, ge=1)


class CitiesParameter(luigi.ListParameter):
    """A JSON list of cities, or a single city as plain text."""

    def parse(self, x: str) -> Any:
        try:
            return tuple(json.loads(x)) if x.lstrip().startswith("[") else (x,)
        except ValueError:
            raise etl.EtlError(
                f"""--cities {x} is not a JSON list. Write it as '["Bern", "Paris, US"]'."""
            ) from None


class PlaceParameter(luigi.Parameter[Place]):
    """A name with coordinates, such as `Bern @ 46.94809,7.44744`."""

    def parse(self, x: str) -> Place:
        if place := Place.parse(x):
            return place
        raise etl.EtlError(f'"{x}" has no coordinates. Write a place as "Bern @ 46.95,7.45".')
