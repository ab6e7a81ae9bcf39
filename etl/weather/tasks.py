"""Locate each city, fan out over the places found, load their tables, and report."""

import json
from dataclasses import asdict
from typing import Any

import luigi

import etl
from etl.core import duck
from etl.stage import between, quarantine_of, stage
from etl.weather import api, history, places, report
from etl.weather.climate import LoadClimate
from etl.weather.fetches import FetchCurrent, FetchHistory, FetchMatches, PlaceParameter
from etl.weather.places import Match, Place
from etl.weather.settings import WeatherSettings


class CitiesParameter(luigi.ListParameter):
    """A JSON list, or one city as it is."""

    def parse(self, x: str) -> Any:
        try:
            return tuple(json.loads(x)) if x.lstrip().startswith("[") else (x,)
        except ValueError:
            raise etl.EtlError(
                f"""--cities {x} is not a JSON list. Write it as '["Bern", "Paris, US"]'."""
            ) from None


class LocateCity(etl.Task):
    isolated = True
    city = luigi.Parameter()

    def requires(self) -> list[FetchMatches]:
        return (
            [] if places.is_coordinates(self.city) else [FetchMatches(places.split(self.city)[0])]
        )

    def expand(self) -> list[FetchMatches]:
        """A name too common for one reply is looked up again, with its area."""
        matches = self._matches(self.requires())
        if len(matches) < api.MOST_MATCHES or places.candidates(self.city, matches):
            return []
        name, areas = places.split(self.city)
        return [FetchMatches(f"{name}, {areas[0]}")]

    def output(self) -> etl.File:
        return self.staged("place.json")

    def build(self) -> None:
        if given := Place.parse(self.city):
            place, area = given, ""
        else:
            place, area = places.choose(self.city, self._matches(self.requires() + self.expand()))
            etl.log.info('located   "%s" as %s, in %s', self.city, place, area)
        self.output().write_json({"place": asdict(place), "area": area})

    def chosen(self) -> tuple[Place, str]:
        stored = self.output().read_json()
        return Place(**stored["place"]), stored["area"]

    def _matches(self, fetches: list[FetchMatches]) -> list[Match]:
        replies = [fetch.output().read_json() for fetch in fetches if not fetch.failures()]
        return [match for reply in replies for match in api.read_matches(reply)]


class StageHistory(etl.Task):
    isolated = True
    place = PlaceParameter()

    def requires(self) -> FetchHistory:
        return FetchHistory(self.place)

    def output(self) -> etl.File:
        return self.staged("days.parquet")

    def byproducts(self) -> list[Any]:
        return [quarantine_of(self)]

    def depends_on(self) -> dict[str, object]:
        return {"history_start": WeatherSettings.load().history_start}

    def build(self) -> None:
        stage(
            self,
            history.unpack(self.input(), self.sql("replies.sql"), self.scratch),
            self.sql("days.sql"),
            parameters={"start": WeatherSettings.load().history_start},
            checks=[between("temperature_max_c", -95, 65).quarantine()],
            to=self.output().draft,
        )


class _PlaceLoad(etl.LoadTask):
    """Loads one place's rows, and leaves those of all others alone."""

    isolated = True
    place = PlaceParameter()

    def partition(self, table: str) -> etl.Table:
        return self.table(table).partition(place_id=self.place.id)

    def rows(self, query: str, source: str = "", **values: object) -> etl.Rows:
        values["city"] = self.place.city
        literals = {name: duck.literal(value) for name, value in values.items()}
        return etl.Rows(query.format(source=source, **literals))


class LoadPlace(_PlaceLoad):
    area = luigi.Parameter(default="")

    def output(self) -> etl.Table:
        return self.partition("weather_places")

    def build(self) -> None:
        self.replace(self.rows(self.sql("place.sql"), **asdict(self.place), area=self.area))


class LoadCurrent(_PlaceLoad):
    modes = ("replace", "merge")

    def requires(self) -> FetchCurrent:
        return FetchCurrent(self.place)

    def output(self) -> etl.Table:
        return self.partition("weather_current")

    def build(self) -> None:
        [batches], holds_earlier = self.new_batches(self.input())
        rows = self.rows(self.sql("current.sql"), duck.files(*(batch.path for batch in batches)))
        (self.merge if holds_earlier else self.replace)(rows, key=["place_id", "observed_at"])


class _HistoryLoad(_PlaceLoad):
    def requires(self) -> StageHistory:
        return StageHistory(self.place)

    def days(self) -> str:
        return duck.parquet(self.input())


class LoadHistory(_HistoryLoad):
    def output(self) -> etl.Table:
        return self.partition("weather_daily")

    def build(self) -> None:
        self.record(**{n: self.input().facts[n] for n in ("rows_read", "rows_quarantined")})
        self.replace(self.rows(self.sql("daily.sql"), self.days()))


class LoadHotDays(_HistoryLoad):
    settings = WeatherSettings
    hot_day = luigi.FloatParameter()

    def output(self) -> etl.Table:
        return self.partition("weather_hot_days")

    def build(self) -> None:
        self.replace(self.rows(self.sql("hot_days.sql"), self.days(), hot_day=self.hot_day))


class LoadHottestDay(_HistoryLoad):
    settings = WeatherSettings
    birth_year = luigi.IntParameter()

    def output(self) -> etl.Table:
        return self.partition("weather_hottest_day")

    def build(self) -> None:
        self.replace(self.rows(self.sql("hottest_day.sql"), self.days(), year=self.birth_year))


class UpdatePlace(etl.Task):
    isolated = True
    settings = WeatherSettings
    place = PlaceParameter()
    area = luigi.Parameter(default="")
    hot_day = luigi.FloatParameter()
    birth_year = luigi.IntParameter()

    def requires(self) -> list[etl.Task]:
        loads = LoadPlace, LoadCurrent, LoadHistory, LoadHotDays, LoadHottestDay
        return [self.clone(load) for load in loads]


class WeatherReport(etl.Task):
    collects_failures = True
    settings = WeatherSettings
    cities = CitiesParameter(description='Such as ["Bern", "Paris, US", "Home @ 45.65,13.78"].')
    hot_day = luigi.FloatParameter(description="A day is hot at or above this, in °C.")
    birth_year = luigi.IntParameter(description="The year whose hottest day is wanted.")

    def requires(self) -> tuple[LoadClimate, list[LocateCity]]:
        return LoadClimate(), [LocateCity(city) for city in self.cities]

    def expand(self) -> list[UpdatePlace]:
        """One for each place, however many of the cities mean it."""
        updates: dict[str, UpdatePlace] = {}
        for place, area in (city.chosen() for city in self.requires()[1] if not city.failures()):
            updates.setdefault(place.id, UpdatePlace(place, area, self.hot_day, self.birth_year))
        return list(updates.values())

    def output(self) -> dict[str, etl.File]:
        return {"text": self.report("report.txt"), "json": self.report("report.json")}

    def depends_on(self) -> dict[str, object]:
        return {"invented": etl.Settings.load().invented}

    def build(self) -> None:
        (climate, cities), updates = self.requires(), self.expand()
        content = report.compose(
            etl.Warehouse.of(self.pipeline),
            [(update.place, update.area) for update in updates],
            hot_day=self.hot_day,
            birth_year=self.birth_year,
            failures=[fault for task in (*cities, *updates, climate) for fault in task.failures()],
        )
        self.output()["json"].write_json(content)
        self.output()["text"].write_text(report.as_text(content))
