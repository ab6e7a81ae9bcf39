"""The tasks that fetch from Open-Meteo."""

import gzip
import json
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import luigi

import etl
from etl.weather import api, replies
from etl.weather.history import Coverage
from etl.weather.settings import PlaceParameter, WeatherSettings

# The version of the stored batches.
FORMAT = 1


class FetchMatches(etl.Fetch):
    """Looks up the places that have a name. Each name is looked up only once."""

    isolated = True
    name = luigi.Parameter()

    def output(self) -> etl.Raw:
        return self.raw("matches.json")

    def request(self) -> api.Query:
        return api.search(self.name)

    def fetch(self) -> None:
        if not self.name:
            raise etl.EtlError('One of the cities has no name. Give one, such as "Paris, US".')
        body, matches = api.get(self.request(), replies.read_matches, self.progress)
        # A name with a comma is LocateCity's second search. LocateCity reports if that is empty.
        if not matches and "," not in self.name:
            raise etl.EtlError(
                f'No place is called "{self.name}". Check the spelling, put a comma before a '
                'country ("Paris, US"), or give coordinates ("Trieste @ 45.65,13.78").'
            )
        self.output().write_bytes(body)

    def content_digest(self, path: Path) -> str:
        # Leave out the reply's timing, which is different each time.
        return etl.digest(json.loads(path.read_bytes()).get("results"))


class _PlaceFetch(etl.Fetch):
    isolated = True
    place = PlaceParameter()

    def output_folder(self) -> str:
        # Named by the coordinates alone, so that all names of a place share its downloads.
        return str(self.place.id)

    def source_id(self) -> str:
        # The source stays the same when the URL or weather.history_start changes.
        return str(self.place.id)

    def add_if_new(self, body: bytes, cursor: dict[str, object]) -> None:
        """Store the reply as a batch, unless the last batch has the same cursor."""
        last = self.output().last()
        if last is None or last.cursor != cursor:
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
        body, observed_at = api.get(self.request(), replies.read_observed_at, self.progress)
        self.add_if_new(body, {"observed_at": observed_at.isoformat()})


class FetchHistory(_PlaceFetch):
    """Fetches daily maxima: all years at first, and later only the years that may still change."""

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
        for first, last in coverage.ranges_to_fetch(start, today):
            read = partial(replies.read_maxima, start=first, end=last)
            body, maxima = api.get(api.archive(self.place, first, last), read, self.progress)
            coverage = coverage.with_reply(first, maxima, today)
            self.add_if_new(body, {**coverage.cursor(), "content": etl.digest([first, maxima])})

    def _coverage(self, start: date) -> Coverage:
        """The days that are stored. A forced fetch, or another archive, starts with none."""
        url, model, _ = self.request()
        source = etl.digest((url, model))
        last = self.output().last()
        if last and last.cursor["source"] == source and not self.is_forced:
            return Coverage.from_cursor(last.cursor)
        return Coverage(source, since=self.output().count() + 1, first=start, unsettled=start)
