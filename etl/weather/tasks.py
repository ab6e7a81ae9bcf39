"""The weather report, and the tasks that find and update its places.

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
from etl.weather import api, places, replies, report
from etl.weather.climate import LoadClimate
from etl.weather.fetches import FetchMatches
from etl.weather.loads import LoadCurrent, LoadHistory, LoadHotDays, LoadHottestDay, LoadPlace
from etl.weather.places import Match, Place
from etl.weather.settings import CitiesParameter, PlaceParameter, WeatherSettings


class LocateCity(etl.Task):
    """Finds the place that a user means by `city`."""

    isolated = True
    city = luigi.Parameter()

    def requires(self) -> list[FetchMatches]:
        name, _ = places.split(self.city)
        return [] if places.is_coordinates(self.city) else [FetchMatches(name)]

    def expand(self) -> list[FetchMatches]:
        """Search again with the area, if the first reply was full and had no match in that area."""
        matches = self._matches(self.requires())
        if len(matches) < api.MAX_MATCHES or places.candidates(self.city, matches):
            return []
        name, areas = places.split(self.city)
        return [FetchMatches(f"{name}, {area}") for area in places.area_names(areas[0])]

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
        """The place that was found, and the area that it lies in."""
        stored = self.output().read_json()
        return Place(**stored["place"]), stored["area"]

    def _matches(self, fetches: list[FetchMatches]) -> list[Match]:
        matches = []
        for fetch in fetches:
            if not fetch.failures():
                matches += replies.read_matches(fetch.output().read_json())
        return matches


class UpdatePlace(etl.Task):
    """Brings one place up to date in every weather table."""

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
    """Reports each city's current weather, its hot days, and the hottest day of a birth year."""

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
        """Update each place that was found. Two spellings of one place share an update."""
        _, cities = self.requires()
        updates: dict[str, UpdatePlace] = {}
        for city in cities:
            if not city.failures():
                place, area = city.chosen()
                update = UpdatePlace(place, area, self.hot_day, self.birth_year)
                updates.setdefault(place.id, update)
        return list(updates.values())

    def compose(self) -> dict[str, Any]:
        climate, cities = self.requires()
        updates = self.expand()
        return report.compose(
            etl.Warehouse.of(self.pipeline),
            [(update.place, update.area) for update in updates],
            hot_day=self.hot_day,
            birth_year=self.birth_year,
            failures=[fault for task in (*cities, *updates, climate) for fault in task.failures()],
        )

    as_text = staticmethod(report.as_text)
