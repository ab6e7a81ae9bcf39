"""
FetchClimate ── StageClimate ── LoadClimate ──────────────────────┐
FetchMatches ── LocateCity (each city) ───────────────────────────┼─ WeatherReport
                                LoadPlace ──────┐                 │
FetchCurrent ────────────────── LoadCurrent ────┼─ UpdatePlace ───┘
FetchHistory ── StageHistory ─┬ LoadHistory ────┤  (each place)
                              ├ LoadHotDays ────┤
                              └ LoadHottestDay ─┘
"""

from dataclasses import asdict
from typing import Any

import luigi

import etl
from etl.weather import api, places, report
from etl.weather.climate import LoadClimate
from etl.weather.fetches import FetchMatches
from etl.weather.loads import LoadCurrent, LoadHistory, LoadHotDays, LoadHottestDay, LoadPlace
from etl.weather.parameters import CitiesParameter, PlaceParameter
from etl.weather.places import Match, Place
from etl.weather.settings import WeatherSettings


class LocateCity(etl.Task):
    isolated = True
    city = luigi.Parameter()

    def requires(self) -> list[FetchMatches]:
        name, _ = places.split(self.city)
        return [] if places.is_coordinates(self.city) else [FetchMatches(name)]

    def expand(self) -> list[FetchMatches]:
        """A name too common for one reply is looked up again, with its area."""
        matches = self._matches(self.requires())
        if len(matches) < api.MOST_MATCHES or places.candidates(self.city, matches):
            return []
        name, areas = places.split(self.city)
        return [FetchMatches(f"{name}, {area}") for area in places.meanings(areas[0])]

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


class WeatherReport(etl.Report):
    collects_failures = True
    file_name = "report"
    credit = report.CREDIT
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

    def compose(self) -> dict[str, Any]:
        (climate, cities), updates = self.requires(), self.expand()
        return report.compose(
            etl.Warehouse.of(self.pipeline),
            [(update.place, update.area) for update in updates],
            hot_day=self.hot_day,
            birth_year=self.birth_year,
            failures=[fault for task in (*cities, *updates, climate) for fault in task.failures()],
        )

    as_text = staticmethod(report.as_text)
