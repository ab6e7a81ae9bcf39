"""
FetchTrips ── LoadTrips ── SummarizeTrips ─┬─ TaxiReport ─┬─ CatchUpTrips
     (these three for each month)          │              │
FetchZones ── LoadZones ───────────────────┘              │
FetchNewestMonth ─────────────────────────────────────────┘
"""

from datetime import date
from typing import Any

import etl
from etl.taxi import layout, report, tlc
from etl.taxi.fetches import FetchNewestMonth, FetchTrips, FetchZones
from etl.taxi.settings import ColorParameter, MonthParameter, TaxiSettings


class _EditionLoad(etl.StageTask, etl.LoadTask):
    """Types a download on its way into the table, with no staged copy."""

    def reads(self) -> Any:
        # The edition counts, and not whether its recheck succeeded.
        return self.input()


class LoadTrips(_EditionLoad):
    """Replaces one month of `taxi_trips`."""

    settings = TaxiSettings
    month = MonthParameter(description="Such as 2020-12.")
    color = ColorParameter()
    source = etl.SourceParameter(description="Import this Parquet or CSV file instead.")

    def requires(self) -> FetchTrips:
        return FetchTrips(self.month, self.color, source=self.source)

    def output(self) -> etl.Table:
        return self.table("taxi_trips").partition(color=self.color, file_month=self.month)

    def build(self) -> None:
        file = layout.TripFile(self.input().path, self.scratch, self.month)
        query, month = self.sql("flag_trips.sql"), {"month": self.month}
        self.replace(self.stage(file.trips(), query, checks=file.checks, parameters=month))


# Each warehouse has types of its own for counts, sums and hours.
_TOTALS = {"trips": "BIGINT", "total_amount": "DECIMAL(18,2)"}


class _Summary(etl.Model):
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


class LoadZones(_EditionLoad):
    isolated = True
    source = etl.SourceParameter(description="Import this copy of the zone lookup instead.")

    def requires(self) -> FetchZones:
        return FetchZones(source=self.source)

    def output(self) -> etl.Table:
        return self.table("taxi_zones")

    def build(self) -> None:
        zones = layout.zones(self.input().path, self.scratch)
        self.replace(self.stage(zones, checks=layout.ZONE_CHECKS))


class TaxiReport(etl.Report):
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
        loads = [LoadTrips(each.month, self.color).output() for each in summaries]
        unreadable = sum(trips.facts["rows_quarantined"] for trips in loads)
        return report.compose(self.color, self.start, self.end, unreadable, zones.output())

    as_text = staticmethod(report.as_text)


class CatchUpTrips(etl.Task):
    """The report up to the newest published month. For a schedule: no new month is no failure."""

    settings = TaxiSettings
    start = MonthParameter(description="The first month, such as 2020-12.")
    color = ColorParameter()

    def requires(self) -> FetchNewestMonth:
        return FetchNewestMonth(self.color)

    def expand(self) -> list[TaxiReport]:
        newest = date.fromisoformat(self.input().read_text())
        return [TaxiReport(self.start, newest, self.color)] if self.start <= newest else []
