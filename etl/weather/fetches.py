"""What is asked of Open-Meteo, and when."""

import gzip
import json
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import luigi

import etl
from etl.weather import api
from etl.weather.history import Coverage
from etl.weather.parameters import PlaceParameter
from etl.weather.settings import WeatherSettings

FORMAT = 1


class FetchMatches(etl.Fetch):
    """The places that the geocoder knows by a name. They do not expire."""

    isolated = True
    name = luigi.Parameter()

    def output(self) -> etl.Raw:
        return self.raw("matches.json")

    def request(self) -> api.Query:
        return api.search(self.name)

    def fetch(self) -> None:
        if not self.name:
            raise etl.EtlError('One of the cities has no name. Give one, such as "Paris, US".')
        body, matches = api.get(self.request(), api.read_matches, self.progress)
        # After a search within an area, the error can list the places that have the name.
        if not matches and "," not in self.name:
            raise etl.EtlError(
                f'No place is called "{self.name}". Check the spelling, put a comma before a '
                'country ("Paris, US"), or give coordinates ("Trieste @ 45.65,13.78").'
            )
        self.output().write_bytes(body)

    def content_digest(self, path: Path) -> str:
        return etl.digest(json.loads(path.read_bytes()).get("results"))


class _PlaceFetch(etl.Fetch):
    isolated = True
    place = PlaceParameter()

    def output_folder(self) -> str:
        # By coordinates alone, so that another name for a place fetches nothing.
        return str(self.place.id)

    def source_id(self) -> str:
        # Another host, or an earlier first day, is still the weather of this place.
        return str(self.place.id)

    def add_if_new(self, body: bytes, cursor: dict[str, object]) -> None:
        """Add a batch, unless the cursor says that the last one has the same content."""
        if not (last := self.output().last()) or last.cursor != cursor:
            self.output().draft.write_bytes(gzip.compress(body, compresslevel=6, mtime=0))
            self.output().add(cursor)


class FetchCurrent(_PlaceFetch):
    """Adds a batch for each new observation."""

    def output(self) -> etl.Batches:
        return self.batches("current.json.gz", FORMAT)

    def request(self) -> api.Query:
        return api.current(self.place)

    def max_age(self) -> timedelta:
        return timedelta(minutes=WeatherSettings.load().current_max_age_minutes)

    def fetch(self) -> None:
        body, observed_at = api.get(self.request(), api.read_observed_at, self.progress)
        self.add_if_new(body, {"observed_at": observed_at.isoformat()})


class FetchHistory(_PlaceFetch):
    """Adds a batch of daily maxima: all years at first, and then only the unsettled end."""

    def output(self) -> etl.Batches:
        return self.batches("history.json.gz", FORMAT)

    def request(self) -> tuple[str, str, date]:
        settings = WeatherSettings.load()
        return settings.archive_url, api.MODEL, settings.history_start

    def max_age(self) -> timedelta:
        return timedelta(hours=WeatherSettings.load().history_max_age_hours)

    def fetch(self) -> None:
        start, today = WeatherSettings.load().history_start, etl.started().date()
        if start >= today:
            raise etl.EtlError(f"weather.history_start is {start}. Set it to a day in the past.")
        coverage = self._coverage(start)
        for first, last in coverage.wanted(start, today):
            read = partial(api.read_maxima, start=first, end=last)
            body, maxima = api.get(api.archive(self.place, first, last), read, self.progress)
            coverage = coverage.after(first, maxima, today)
            self.add_if_new(body, {**coverage.cursor(), "content": etl.digest([first, maxima])})

    def _coverage(self, start: date) -> Coverage:
        """What the batches hold. Nothing, if they came from another service or this is forced."""
        last, source = self.output().last(), etl.digest(self.request()[:2])
        held = Coverage.from_cursor(last.cursor) if last else None
        if held and held.source == source and not self.is_forced:
            return held
        return Coverage(source, self.output().count() + 1, start, start)
