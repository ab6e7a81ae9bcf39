"""The tasks that load, summarize and report the trips.

FetchTrips ── LoadTrips ── SummarizeTrips ─┬─ TaxiReport ─┬─ CatchUpTrips
     (these three for each month)          │              │
FetchZones ── LoadZones ───────────────────┘              │
FetchNewestMonth ─────────────────────────────────────────┘
"""

from datetime import date
from typing import Any

import etl
from etl.taxi import report, tlc
from etl.taxi.columns import ZONE_CHECKS, ZONES
from etl.taxi.fetches import FetchNewestMonth, FetchTrips, FetchZones
from etl.taxi.settings import ColorParameter, MonthParameter, TaxiSettings
from etl.taxi.trip_file import TripFile


class LoadTrips(etl.StageTask, etl.LoadTask):
    """Replaces one month of `taxi_trips`."""

    settings = TaxiSettings
    month = MonthParameter(description="Such as 2020-12.")
    color = ColorParameter()
    source = etl.SourceParameter(description="Import this Parquet or CSV file instead.")

    def requires(self) -> FetchTrips:
        return FetchTrips(self.month, self.color, source=self.source)

    def reads(self) -> Any:
        # Depend on the stored file, so that it is loaded even if the check for a newer one fails.
        return self.input()

    def output(self) -> etl.Table:
        return self.table("taxi_trips").partition(color=self.color, file_month=self.month)

    def build(self) -> None:
        file = TripFile(self.input().path, self.scratch, self.month)
        flagged = self.stage(
            file.trips(),
            self.sql("flag_trips.sql"),
            checks=file.checks,
            parameters={"month": self.month},
        )
        self.replace(flagged)


# These types are declared because each warehouse would choose different ones.
_TOTALS = {"trips": "BIGINT", "total_amount": "DECIMAL(18,2)"}


class _Summary(etl.Model):
    """One month's partition of a summary table. Each subclass has a .sql file of its name."""

    settings = TaxiSettings
    month = MonthParameter()
    color = ColorParameter()

    def output(self) -> etl.Table:
        return self.table(self.table_name).partition(color=self.color, file_month=self.month)


class TaxiDaily(_Summary):
    columns = _TOTALS


class TaxiHourly(_Summary):
    columns = {"hour": "INTEGER", **_TOTALS}


class TaxiByZone(_Summary):
    columns = {"location_id": "INTEGER", **_TOTALS}


class TaxiFlagged(_Summary):
    columns = _TOTALS


class SummarizeTrips(etl.Task):
    """One month's four summaries."""

    settings = TaxiSettings
    month = MonthParameter()
    color = ColorParameter()

    def requires(self) -> list[_Summary]:
        models = (TaxiDaily, TaxiHourly, TaxiByZone, TaxiFlagged)
        return [model(self.month, self.color) for model in models]


class LoadZones(etl.LoadTask):
    isolated = True
    columns = ZONES
    checks = ZONE_CHECKS
    source = etl.SourceParameter(description="Import this copy of the zone lookup instead.")

    def requires(self) -> FetchZones:
        return FetchZones(source=self.source)

    def reads(self) -> Any:
        return self.input()  # as in LoadTrips

    def output(self) -> etl.Table:
        return self.table("taxi_zones")


class TaxiReport(etl.Report):
    """Reports the trips and takings of a range of months, by month, borough, hour and day."""

    settings = TaxiSettings
    collects_failures = True
    file_name = "report"
    credit = "Source: NYC Taxi and Limousine Commission, trip record data."
    start = MonthParameter(description="The first month, such as 2020-12.")
    end = MonthParameter(description="The last month. By default taxi.end, or else the first.")
    color = ColorParameter()

    def requires(self) -> tuple[list[SummarizeTrips], LoadZones]:
        months = tlc.months(self.start, self.end)
        return [SummarizeTrips(month, self.color) for month in months], LoadZones()

    def compose(self) -> dict[str, Any]:
        summaries, zones = self.requires()
        loads = [LoadTrips(summary.month, self.color) for summary in summaries]
        quarantined = sum(load.output().facts["rows_quarantined"] for load in loads)
        return report.compose(self.color, self.start, self.end, quarantined, zones.output())

    as_text = staticmethod(report.as_text)


class CatchUpTrips(etl.Task):
    """Runs TaxiReport up to the newest published month. It succeeds if there is no new month."""

    settings = TaxiSettings
    start = MonthParameter(description="The first month, such as 2020-12.")
    color = ColorParameter()

    def requires(self) -> FetchNewestMonth:
        return FetchNewestMonth(self.color)

    def expand(self) -> list[TaxiReport]:
        newest = date.fromisoformat(self.input().read_text())
        return [TaxiReport(self.start, newest, self.color)] if self.start <= newest else []
