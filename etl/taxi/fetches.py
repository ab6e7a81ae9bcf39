"""What is asked of the Taxi and Limousine Commission, and when."""

from datetime import timedelta
from pathlib import Path

import etl
from etl.stage import vet
from etl.taxi import layout, tlc
from etl.taxi.settings import ColorParameter, MonthParameter, TaxiSettings


class _Rechecked(etl.Download):
    """TLC replaces files after publishing them, so each is asked about again now and then."""

    def max_age(self) -> timedelta:
        return timedelta(days=TaxiSettings.load().recheck_days)


class FetchTrips(_Rechecked):
    settings = TaxiSettings
    month = MonthParameter()
    color = ColorParameter()
    source = etl.SourceParameter()

    @property
    def isolated(self) -> bool:  # type: ignore[override]
        # A month that is here already can do without its recheck.
        return self.output().exists()

    def output(self) -> etl.Raw:
        return self.raw("trips.parquet")

    def address(self) -> str:
        return tlc.trips_url(self.color, self.month)

    def fetch(self) -> None:
        with tlc.asking_for(self.color, self.month, had_it=self.output().exists()):
            super().fetch()

    def verify(self, path: Path) -> None:
        file = layout.TripFile(path, self.scratch, self.month)
        layout.require_trips_of(file, self.color)
        if file.is_text:
            vet(self, file.trips(), checks=file.checks)


class FetchZones(_Rechecked):
    isolated = True
    source = etl.SourceParameter()

    def output(self) -> etl.Raw:
        return self.raw("zones.csv")

    def address(self) -> str:
        return tlc.zones_url()

    def verify(self, path: Path) -> None:
        vet(self, layout.zones(path, self.scratch), checks=layout.ZONE_CHECKS)


class FetchNewestMonth(etl.Fetch):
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
