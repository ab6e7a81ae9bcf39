"""Current weather and hot days for each city, from Open-Meteo, and the global climate series."""

from etl.weather.climate import FetchClimate, LoadClimate, StageClimate
from etl.weather.doctor import probes
from etl.weather.fetches import FetchCurrent, FetchHistory, FetchMatches
from etl.weather.loads import (
    LoadCurrent,
    LoadHistory,
    LoadHotDays,
    LoadHottestDay,
    LoadPlace,
    StageHistory,
)
from etl.weather.tasks import LocateCity, UpdatePlace, WeatherReport

__all__ = [
    "FetchClimate",
    "FetchCurrent",
    "FetchHistory",
    "FetchMatches",
    "LoadClimate",
    "LoadCurrent",
    "LoadHistory",
    "LoadHotDays",
    "LoadHottestDay",
    "LoadPlace",
    "LocateCity",
    "StageClimate",
    "StageHistory",
    "UpdatePlace",
    "WeatherReport",
    "probes",
]
