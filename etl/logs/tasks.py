"""
ListLogs ── FetchLog ── LoadErrors ── LoadErrorGroups ── DayErrors ── SendErrorAlert ── ErrorReport
(each source) (each log)                                 (each day)
"""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

import luigi

import etl
from etl.logs import alerting, parsing, reports, streams
from etl.logs.fetches import FetchLog, ListLogs
from etl.logs.parameters import OptionalDay, Source
from etl.logs.settings import LogSettings
from etl.stage import write_csv

_NO_SOURCE = (
    "No source of logs is set. Give --source FOLDER or --source sftp://user@host/folder, "
    "or set logs.source in config/etl.toml. `etl demo logs` runs on invented logs."
)


class LoadErrors(etl.LoadTask):
    """The table `log_errors`, from every log in the raw layer."""

    source = Source()
    primary_key = "event_id"

    def requires(self) -> list[ListLogs]:
        sources = [self.source] if self.source else LogSettings.load().source
        if not sources and not streams.every_log():
            raise etl.EtlError(_NO_SOURCE)
        return [] if etl.is_offline() else [ListLogs(source) for source in sources]

    def expand(self) -> list[FetchLog]:
        # Sources may overlap.
        fetches = {(f.place, f.name): f for listing in self.requires() for f in listing.fetches()}
        return list(fetches.values())

    def output(self) -> etl.Table:
        return self.table(reports.ERRORS)

    def reads(self) -> list[etl.Batches]:
        # Also the logs whose fetch failed halfway, and those that are gone.
        return streams.every_log()

    def read_batches(self, batches: Sequence[etl.Batch]) -> etl.Rows:
        return parsing.changes(batches, LogSettings.load(), self.scratch, self.progress)


class LoadErrorGroups(etl.LoadTask):
    """The table `log_error_groups`: each group's count on each day."""

    source = Source()

    def requires(self) -> Any:
        return self.clone(LoadErrors)

    def output(self) -> etl.Table:
        return self.table(reports.GROUPS)

    def build(self) -> None:
        counted = self.output().warehouse.query(self.sql("error_groups.sql"))
        groups = reports.group_rows(etl.Rows.arrow(counted, self.scratch))
        self.record(days=reports.day_versions(groups))
        self.replace(groups)


class DayErrors(etl.Task):
    """One day's reports. It follows `version`, not the whole table, so other days leave it be."""

    day = luigi.DateParameter()
    # It is in no path, so that a new version takes the place of the old.
    version = etl.SourceParameter(description="A digest of the day's errors.")
    again = luigi.BoolParameter(significant=False)

    def output(self) -> dict[str, etl.File]:
        return {"logs": self.report("error_logs.csv"), "stats": self.report("error_stats.csv")}

    def depends_on(self) -> dict[str, object]:
        return {"errors": self.version}

    def max_age(self) -> timedelta | None:
        return timedelta(0) if self.again else None

    def build(self) -> None:
        with etl.untracked():
            views = reports.of_days([self.day], self.scratch)
        write_csv(reports.select(self.sql("error_logs.sql"), views), self.output()["logs"].draft)
        write_csv(reports.select(self.sql("error_stats.sql"), views), self.output()["stats"].draft)


class _Reporting(etl.Task):
    source = Source()
    date = OptionalDay(default=None, description="Rebuild this day's reports alone.")


class SendErrorAlert(_Reporting):
    def requires(self) -> Any:
        return self.clone(LoadErrorGroups)

    def expand(self) -> list[DayErrors]:
        versions = self.requires().output().facts["days"]
        days = [str(self.date)] if self.date else sorted({*versions, *reports.reported_days()})
        return [
            DayErrors(date.fromisoformat(day), bool(self.date), version=versions.get(day))
            for day in days
        ]

    def output(self) -> etl.Batches:
        return alerting.sent_messages()

    def depends_on(self) -> dict[str, object]:
        # The URLs are secrets, and so are not observed.
        return {"destinations": len(etl.alerts.AlertSettings.load().urls)}

    def build(self) -> None:
        threshold = LogSettings.load().threshold
        queries = self.sql("error_logs.sql"), self.sql("error_stats.sql")
        alerting.send(
            alerting.reached(threshold, self.date),
            self.output(),
            lambda groups: alerting.compose(groups, threshold, *queries, self.scratch),
        )


class ErrorReport(_Reporting):
    """The whole pipeline. It fails at the end if any log could not be read."""

    collects_failures = True

    def requires(self) -> Any:
        if not (self.source or self.date or LogSettings.load().source or etl.is_offline()):
            raise etl.EtlError(_NO_SOURCE)
        return self.clone(SendErrorAlert)
