"""For each month: fetch, load, summarize. The months and the zones then meet in the report."""

from datetime import date, timedelta
from pathlib import Path
from typing import Any

import luigi

import etl
from etl.stage import stage, vet
from etl.taxi import layout, report, summary, tlc
from etl.taxi.editions import EditionLoad, RecheckedDownload
from etl.taxi.settings import MonthParameter, TaxiSettings

_COLOR = "yellow or green."


class FetchTrips(RecheckedDownload):
    settings = TaxiSettings
    month = MonthParameter()
    color = luigi.Parameter(description=_COLOR)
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


class LoadTrips(EditionLoad):
    """Replaces one month of `taxi_trips`. It is typed on its way in, with no staged copy."""

    settings = TaxiSettings
    month = MonthParameter(description="Such as 2020-12.")
    color = luigi.Parameter(description=_COLOR)
    source = etl.SourceParameter(description="Import this Parquet or CSV file instead.")

    def requires(self) -> FetchTrips:
        return FetchTrips(self.month, self.color, source=self.source)

    def output(self) -> etl.Table:
        return self.table("taxi_trips").partition(color=self.color, file_month=self.month)

    def build(self) -> None:
        file = layout.TripFile(self.input().path, self.scratch, self.month)
        query, month = self.sql("flag_trips.sql"), {"month": self.month}
        staged = stage(self, file.trips(), query, checks=file.checks, parameters=month)
        self.replace(etl.Rows(staged.sql))


class SummarizeTrips(etl.LoadTask):
    """One month's trips and takings by day, hour and zone, without the flagged trips."""

    settings = TaxiSettings
    month = MonthParameter()
    color = luigi.Parameter(description=_COLOR)

    def requires(self) -> LoadTrips:
        return LoadTrips(self.month, self.color)

    def output(self) -> dict[str, etl.Table]:
        return {
            name: self.table(f"taxi_{name}").partition(color=self.color, file_month=self.month)
            for name in ("daily", "hourly", "by_zone")
        }

    def build(self) -> None:
        warehouse, month = self.input().warehouse, {"color": self.color, "month": self.month}
        by_zone = warehouse.query(self.sql("trips_by_zone.sql"), month)
        by_time = warehouse.query(self.sql("trips_by_time.sql"), month)
        self.record(left_out=summary.left_out(by_zone))
        times, zones = etl.Rows.arrow(by_time, self.scratch), etl.Rows.arrow(by_zone, self.scratch)
        self.replace(summary.daily(times), into=self.output()["daily"])
        self.replace(summary.hourly(times), into=self.output()["hourly"])
        self.replace(summary.zoned(zones), into=self.output()["by_zone"])


class FetchZones(RecheckedDownload):
    isolated = True
    source = etl.SourceParameter()

    def output(self) -> etl.Raw:
        return self.raw("zones.csv")

    def address(self) -> str:
        return tlc.zones_url()

    def verify(self, path: Path) -> None:
        vet(self, layout.zones(path, self.scratch), checks=layout.ZONE_CHECKS)


class LoadZones(EditionLoad):
    isolated = True
    source = etl.SourceParameter(description="Import this copy of the zone lookup instead.")

    def requires(self) -> FetchZones:
        return FetchZones(source=self.source)

    def output(self) -> etl.Table:
        return self.table("taxi_zones")

    def build(self) -> None:
        zones = layout.zones(self.input().path, self.scratch)
        self.replace(etl.Rows(stage(self, zones, checks=layout.ZONE_CHECKS).sql))


class TaxiReport(etl.Task):
    settings = TaxiSettings
    collects_failures = True
    start = MonthParameter(description="The first month, such as 2020-12.")
    end = MonthParameter(description="The last month. By default, the first.")
    color = luigi.Parameter(description=_COLOR)

    @classmethod
    def get_param_values(cls, params: Any, args: Any, kwargs: Any) -> Any:
        values = dict(super().get_param_values(params, args, kwargs))
        return list({**values, "end": values["end"] or values["start"]}.items())

    def requires(self) -> tuple[list[SummarizeTrips], LoadZones]:
        months = tlc.months(self.start, self.end)
        return [SummarizeTrips(month, self.color) for month in months], LoadZones()

    def output(self) -> dict[str, etl.File]:
        return {"text": self.report("report.txt"), "json": self.report("report.json")}

    def depends_on(self) -> dict[str, object]:
        return {"invented": etl.Settings.load().invented}

    def build(self) -> None:
        summaries, zones = self.input()
        content = report.compose(
            zones.warehouse,
            self.color,
            (self.start, self.end),
            [month["daily"].facts["left_out"] for month in summaries],
            has_zones=zones.exists(),
            invented=etl.Settings.load().invented,
        )
        self.output()["json"].write_json(content)
        self.output()["text"].write_text(report.as_text(content))


class FetchNewestMonth(etl.Fetch):
    settings = TaxiSettings
    color = luigi.Parameter(description=_COLOR)

    def output(self) -> etl.File:
        return self.staged("newest_month.txt")

    def max_age(self) -> timedelta:
        return timedelta(0)

    def request(self) -> str:
        return TaxiSettings.load().url

    def fetch(self) -> None:
        self.output().write_text(tlc.newest_month(self.color).isoformat())


class CatchUpTrips(etl.Task):
    """The report up to the newest published month. For a schedule: no new month is no failure."""

    settings = TaxiSettings
    start = MonthParameter(description="The first month, such as 2020-12.")
    color = luigi.Parameter(description=_COLOR)

    def requires(self) -> FetchNewestMonth:
        return FetchNewestMonth(self.color)

    def expand(self) -> list[TaxiReport]:
        newest = date.fromisoformat(self.input().read_text())
        return [TaxiReport(self.start, newest, self.color)] if self.start <= newest else []
