"""The tables of one place."""

from collections.abc import Sequence
from dataclasses import asdict

import luigi

import etl
from etl import duck
from etl.weather import history
from etl.weather.fetches import FetchCurrent, FetchHistory
from etl.weather.parameters import PlaceParameter
from etl.weather.settings import WeatherSettings


class StageHistory(etl.StageTask):
    isolated = True
    place = PlaceParameter()
    checks = [etl.between("temperature_max_c", -95, 65).quarantine()]

    def requires(self) -> FetchHistory:
        return FetchHistory(self.place)

    def output(self) -> etl.File:
        return self.staged("days.parquet")

    def build(self) -> None:
        self.stage(
            history.unpack(self.input(), self.sql("replies.sql"), self.scratch),
            self.sql("days.sql"),
            parameters={"city": self.place.city, "start": WeatherSettings.load().history_start},
            to=self.output().draft,
        )


class _PlaceLoad(etl.LoadTask):
    """Loads one place's rows of a table, and leaves those of all others alone."""

    isolated = True
    settings = WeatherSettings
    place = PlaceParameter()
    into: str

    def output(self) -> etl.Table:
        return self.table(self.into).partition(place_id=self.place.id)

    def values(self) -> dict[str, object]:
        """What its query may name: the place's city and coordinates, and the parameters."""
        return {**asdict(self.place), **self.param_kwargs}


class LoadPlace(_PlaceLoad):
    into = "weather_places"
    area = luigi.Parameter(default="")

    def build(self) -> None:
        self.replace(etl.Rows.of(self.sql("place.sql"), self.values()))


class LoadCurrent(_PlaceLoad):
    into = "weather_current"
    primary_key = ("place_id", "observed_at")

    def requires(self) -> FetchCurrent:
        return FetchCurrent(self.place)

    def read_batches(self, batches: Sequence[etl.Batch]) -> etl.Rows:
        files = duck.patterns(*(batch.path for batch in batches))
        return etl.Rows.of(self.sql("current.sql"), {"city": self.place.city, "files": files})


class _HistoryLoad(_PlaceLoad):
    def requires(self) -> StageHistory:
        return StageHistory(self.place)

    def over_days(self, query: str) -> etl.Rows:
        return etl.Rows.of(query, self.values(), days=etl.Rows.parquet(self.input()))


class LoadHistory(_HistoryLoad):
    into = "weather_daily"


class LoadHotDays(_HistoryLoad):
    into = "weather_hot_days"
    hot_day = luigi.FloatParameter()

    def build(self) -> None:
        self.replace(self.over_days(self.sql("hot_days.sql")))


class LoadHottestDay(_HistoryLoad):
    into = "weather_hottest_day"
    birth_year = luigi.IntParameter()

    def build(self) -> None:
        self.replace(self.over_days(self.sql("hottest_day.sql")))
