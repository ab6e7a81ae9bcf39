"""The tasks that download from the Taxi and Limousine Commission (TLC)."""

from datetime import timedelta
from pathlib import Path

import etl
from etl.sources import tables
from etl.stage import vet
from etl.taxi import columns, tlc
from etl.taxi.settings import ColorParameter, MonthParameter, TaxiSettings
from etl.taxi.trip_file import TripFile


class _TlcDownload(etl.Download):
    """TLC replaces files after publishing them, so each is checked again from time to time."""

    def max_age(self) -> timedelta:
        return timedelta(days=TaxiSettings.load().recheck_days)


class FetchTrips(_TlcDownload):
    settings = TaxiSettings
    month = MonthParameter()
    color = ColorParameter()
    source = etl.SourceParameter()

    @property
    def isolated(self) -> bool:  # type: ignore[override]
        # If the month is stored already, a failed check for a newer file does not stop its load.
        return self.output().exists()

    def output(self) -> etl.Raw:
        return self.raw("trips.parquet")

    def address(self) -> str:
        return tlc.trips_url(self.color, self.month)

    def fetch(self) -> None:
        with tlc.explain_missing(self.color, self.month, is_stored=self.output().exists()):
            super().fetch()

    def verify(self, path: Path) -> None:
        file = TripFile(path, self.scratch, self.month)
        file.verify(self.color)
        if file.is_text:
            vet(self, file.trips(), checks=file.checks)


class FetchZones(_TlcDownload):
    isolated = True
    source = etl.SourceParameter()

    def output(self) -> etl.Raw:
        return self.raw("zones.csv")

    def address(self) -> str:
        return tlc.zones_url()

    def verify(self, path: Path) -> None:
        zones = tables.read(path, self.scratch, expect=tables.names(columns.ZONES))
        vet(self, zones.typed(columns.ZONES), checks=columns.ZONE_CHECKS)


class FetchNewestMonth(etl.Fetch):
    """Finds the newest month that TLC has published. It asks in every run."""

    settings = TaxiSettings
    color = ColorParameter()

    def output(self) -> etl.File:
        return self.staged("newest_month.txt")

    def max_age(self) -> timedelta:
        return timedelta(0)

    def request(self) -> str:
        return TaxiSettings.load().url

    def fetch(self) -> None:
        self.output().write_text(tlc.newest_month(self.color).isoformat())
