"""
ListLogs ── FetchLog ── LoadErrors ─┬─ LoadErrorGroups ── DayVersions ── DayErrors (each day)
(each source) (each log)            │                                        │
                                    └─ UnreadLines ── ErrorReport ── SendErrorAlert
"""

from collections.abc import Sequence
from datetime import date, timedelta
from zoneinfo import ZoneInfo

import luigi

import etl
from etl.logs.collect import raw_layer
from etl.logs.fetches import FetchLog, ListLogs, Source
from etl.logs.parse import table_rows
from etl.logs.parse.line_parser import LineParser
from etl.logs.report import alerting, daily, unread_lines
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
        if not sources and not raw_layer.all_logs():
            raise etl.EtlError(_NO_SOURCE)
        return [] if etl.is_offline() else [ListLogs(source) for source in sources]

    def expand(self) -> list[FetchLog]:
        # Sources may overlap.
        fetches = {(f.place, f.name): f for listing in self.requires() for f in listing.fetches()}
        return list(fetches.values())

    def output(self) -> etl.Table:
        return self.table(daily.ERRORS)

    def reads(self) -> list[etl.Batches]:
        # This includes the logs whose fetch failed halfway, and those that are gone.
        return raw_layer.all_logs()

    def build(self) -> None:
        # The counts of unread lines carry on from the last load's receipt.
        with etl.untracked():
            earlier = self.output().facts.get("unread", {})
            keys = {log.key for log in self.reads()}
        self._unread = table_rows.UnreadCounts({key: earlier[key] for key in earlier.keys() & keys})
        super().build()
        self.record(unread=self._unread.logs)

    def read_batches(self, batches: Sequence[etl.Batch]) -> etl.Rows:
        parser = LineParser(LogSettings.load())
        return table_rows.changes(batches, parser, self._unread, self.scratch, self.progress)


class UnreadLines(etl.Task):
    """Reports samples of the lines that were not understood, and warns while there are any."""

    source = Source()

    def requires(self) -> LoadErrors:
        return LoadErrors(source=self.source)

    def output(self) -> etl.File:
        return self.report("unread_lines.csv")

    def build(self) -> None:
        logs = self.input().facts.get("unread", {})
        samples = list(unread_lines.samples(logs, LogSettings.load().exclude))
        unread_lines.write_report(samples, self.output().draft)
        self.record(checks=unread_lines.checks(samples, self.output().key))


class LoadErrorGroups(etl.Model):
    """Each group's count on each day."""

    table_name = daily.GROUPS
    source = Source()
    # Each warehouse has types of its own for truth values and sums.
    columns = {"is_new": "BOOLEAN", "checksum": "BIGINT"}


class DayVersions(etl.Task):
    """Computes a version for each day, which changes when that day's reports would."""

    source = Source()

    def requires(self) -> LoadErrorGroups:
        return LoadErrorGroups(source=self.source)

    def output(self) -> etl.File:
        return self.staged("day_versions.json")

    def build(self) -> None:
        sums = self.input().warehouse.query(self.sql("day_versions.sql")).to_pylist()
        self.output().write_json({s.pop("day"): etl.digest(list(s.values()))[:16] for s in sums})


class DayErrors(etl.Task):
    """Writes one day's reports. It depends on `version`, so other days' errors rebuild nothing."""

    day = luigi.DateParameter()
    # A SourceParameter is not part of the output's path, so a new version replaces the old.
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
            views = daily.of_days([self.day], self.scratch)
        write_csv(daily.select(self.sql("error_logs.sql"), views), self.output()["logs"].draft)
        write_csv(daily.select(self.sql("error_stats.sql"), views), self.output()["stats"].draft)


class OptionalDay(luigi.parameter.OptionalParameterMixin[date], luigi.DateParameter):  # type: ignore[misc]
    expected_type = date


class _ReportingTask(etl.Task):
    source = Source()
    date = OptionalDay(default=None, description="Rebuild this day's reports alone.")


class SendErrorAlert(_ReportingTask):
    """Brings the daily reports up to date, and then announces the frequent errors."""

    def requires(self) -> dict[str, etl.Task]:
        return {"groups": self.clone(LoadErrorGroups), "days": self.clone(DayVersions)}

    def expand(self) -> list[DayErrors]:
        versions = self.input()["days"].read_json()
        days = [str(self.date)] if self.date else sorted({*versions, *daily.reported_days()})
        return [
            DayErrors(date.fromisoformat(day), again=bool(self.date), version=versions.get(day))
            for day in days
        ]

    def output(self) -> etl.Batches:
        return alerting.sent_messages()

    def depends_on(self) -> dict[str, object]:
        # The URLs are secrets, and so are not observed.
        return {"destinations": len(etl.alerts.AlertSettings.load().urls)}

    def build(self) -> None:
        settings, sent = LogSettings.load(), self.output()
        groups = alerting.frequent_groups(settings.threshold, self.date)
        self._handle_changed_parsing(settings)
        alerting.send(
            groups,
            sent,
            lambda news: alerting.compose(news, settings.threshold, self.sql, self.scratch),
        )

    def _handle_changed_parsing(self, settings: LogSettings) -> None:
        """Keep a change of parser or settings from raising alerts about old errors."""
        with etl.untracked():
            errors = self.clone(LoadErrors).output().receipt()
            last = self.output().stored_receipt()
            parser = etl.digest([errors.recipe.code, settings.parsing()])
            loaded = {key: number for key, (number, _) in errors.facts["batches"].items()}
            # For each log, the number of batches that earlier runs have checked for alerts.
            judged = last.facts.get("judged") if last else {}
            if last and judged is None:
                # A receipt of 0.1.0 has only the time of that check.
                judged = alerting.batch_counts_at(last.built_at)
        if last and last.facts.get("parser") != parser:
            today = etl.started().astimezone(ZoneInfo(settings.timezone)).date()
            groups = alerting.frequent_groups(settings.threshold, None)
            alerting.record_regrouping(groups, judged or {}, today, self.output(), self.scratch)
        # A run for one day has not looked at the other days' new errors.
        self.record(parser=parser, judged=(judged or {}) if self.date else loaded)


class ErrorReport(_ReportingTask):
    """The whole pipeline. It fails at the end if any log could not be read."""

    collects_failures = True

    def requires(self) -> list[etl.Task]:
        if not (self.source or self.date or LogSettings.load().source or etl.is_offline()):
            raise etl.EtlError(_NO_SOURCE)
        return [self.clone(SendErrorAlert), self.clone(UnreadLines)]
