"""The tasks that load one place's partition of each weather table."""

from collections.abc import Sequence
from dataclasses import asdict

import luigi

import etl
from etl import duck
from etl.weather import history
from etl.weather.fetches import FetchCurrent, FetchHistory
from etl.weather.settings import PlaceParameter, WeatherSettings


class StageHistory(etl.StageTask):
    """Turns a place's replies into one row for each day, which three loads then read."""

    isolated = True
    place = PlaceParameter()
    checks = [etl.between("temperature_max_c", -95, 65).quarantine()]

    def requires(self) -> FetchHistory:
        return FetchHistory(self.place)

    def output(self) -> etl.File:
        return self.staged("days.parquet")

    def build(self) -> None:
        files = duck.patterns(*(batch.path for batch in history.current_batches(self.input())))
        values = {"files": files, "folder": f"{self.input().key}/"}
        self.stage(
            etl.Rows.of(self.sql("replies.sql"), values),
            self.sql("days.sql"),
            parameters={"city": self.place.city, "start": WeatherSettings.load().history_start},
            to=self.output().draft,
        )


class _PlaceLoad(etl.LoadTask):
    """Loads one place's rows of a table, and leaves the other places' rows alone."""

    isolated = True
    settings = WeatherSettings
    place = PlaceParameter()
    table_name: str

    def output(self) -> etl.Table:
        return self.table(self.table_name).partition(place_id=self.place.id)


class LoadPlace(_PlaceLoad):
    table_name = "weather_places"
    area = luigi.Parameter(default="")

    def build(self) -> None:
        self.replace(etl.Rows.of(self.sql("place.sql"), {**asdict(self.place), "area": self.area}))


class LoadCurrent(_PlaceLoad):
    table_name = "weather_current"
    primary_key = ("place_id", "observed_at")

    def requires(self) -> FetchCurrent:
        return FetchCurrent(self.place)

    def read_batches(self, batches: Sequence[etl.Batch]) -> etl.Rows:
        files = duck.patterns(*(batch.path for batch in batches))
        return etl.Rows.of(self.sql("current.sql"), {"city": self.place.city, "files": files})


class LoadHistory(_PlaceLoad):
    table_name = "weather_daily"

    def requires(self) -> StageHistory:
        return StageHistory(self.place)


class LoadHotDays(_PlaceLoad):
    table_name = "weather_hot_days"
    hot_day = luigi.FloatParameter()

    def requires(self) -> StageHistory:
        return StageHistory(self.place)

    def build(self) -> None:
        days = etl.Rows.parquet(self.input())
        values = {"city": self.place.city, "hot_day": self.hot_day}
        self.replace(etl.Rows.of(self.sql("hot_days.sql"), values, days=days))


class LoadHottestDay(_PlaceLoad):
    table_name = "weather_hottest_day"
    birth_year = luigi.IntParameter()

    def requires(self) -> StageHistory:
        return StageHistory(self.place)

    def build(self) -> None:
        days = etl.Rows.parquet(self.input())
        values = {"city": self.place.city, "birth_year": self.birth_year}
        self.replace(etl.Rows.of(self.sql("hottest_day.sql"), values, days=days))
