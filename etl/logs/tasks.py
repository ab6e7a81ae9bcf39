"""List each source, fetch each log, load and group the errors, write each day's reports, alert."""

import json
from datetime import date, timedelta
from typing import Any

import luigi

import etl
from etl.core import alerts, run
from etl.core.receipt import Recipe
from etl.logs import alerting, folders, parsing, recognition, reports, rotation, streams
from etl.logs.settings import LogSettings, checked_source
from etl.stage import write_csv

_NO_SOURCE = (
    "No source of logs is set. Give --source FOLDER or --source sftp://user@host/folder, "
    "or set logs.source in config/etl.toml. `etl demo logs` runs on invented logs."
)


def _checked(source: object) -> Any:
    """Parameters call this, before Luigi can put a password into a task id."""
    try:
        return checked_source(str(source)) if source else None
    except ValueError as error:
        raise etl.EtlError(f"--source {error}.") from None


class _Origin(luigi.Parameter[str]):
    normalize = staticmethod(_checked)


class _Source(etl.SourceParameter):
    normalize = staticmethod(_checked)

    def __init__(self) -> None:
        super().__init__("A folder, file or pattern: local, or sftp://user@host:port/folder.")


class _OptionalDay(luigi.parameter.OptionalParameterMixin[date], luigi.DateParameter):  # type: ignore[misc]
    expected_type = date


class _SourceFetch(etl.Fetch):
    """Runs once in every run. If it fails, the other logs go on."""

    isolated = True

    def max_age(self) -> timedelta:
        return timedelta(0)


class ListLogs(_SourceFetch):
    origin = _Origin()

    def output(self) -> etl.File:
        return self.staged("listing.json")

    def request(self) -> object:
        return LogSettings.load().model_dump(include={"files", "exclude"})

    def fetch(self) -> None:
        settings = LogSettings.load()
        with folders.reach(self.origin, settings.ssh) as machine:
            listing = machine.listing(settings.files, settings.exclude, self._was_fetched)
        # In ASCII, which can also spell a local name that is not UTF-8.
        self.output().write_text(json.dumps(vars(listing)))
        self.record(logs=listing.logs())

    def _was_fetched(self, place: str, log: str) -> bool:
        return FetchLog(place, log).output().count() > 0

    def fetches(self) -> list["FetchLog"]:
        logs = [] if self.failures() else self.output().facts.get("logs", [])
        return [FetchLog(place, log, source=self.origin) for place, log in logs]


class FetchLog(_SourceFetch):
    """The new bytes of one log, from its live file and its rotated ones."""

    place = _Origin()
    name = luigi.Parameter()
    source = _Source()

    def requires(self) -> ListLogs:
        return ListLogs(self.source or self.place)

    def output(self) -> etl.Batches:
        return self.batches("bytes.zst")

    def request(self) -> object:
        return self.identity

    def fetch(self) -> None:
        settings = LogSettings.load()
        listing = folders.Listing(**self.requires().output().read_json())
        follower = rotation.Follower(
            self.output(), self.place, self.name, self.scratch, self.progress
        )
        with follower.remembering(), folders.reach(self.requires().origin, settings.ssh) as machine:
            files = listing.files_of(self.place, self.name)
            faults = follower.follow(files, machine.opener(self.place))
            faults += recognition.unknown_layouts(follower, self.output(), settings)
        if faults:
            raise etl.EtlError("\n  ".join(faults))
        self.record(bytes_fetched=follower.new_bytes)


class LoadErrors(etl.LoadTask):
    """The table `log_errors`, from every log in the raw layer."""

    source = _Source()
    modes = ("replace", "merge")

    def requires(self) -> list[ListLogs]:
        sources = [self.source] if self.source else LogSettings.load().source
        if not sources and not streams.every_log():
            raise etl.EtlError(_NO_SOURCE)
        return [] if run.current().offline else [ListLogs(source) for source in sources]

    def expand(self) -> list[FetchLog]:
        # Sources may overlap.
        fetches = {(f.place, f.name): f for listing in self.requires() for f in listing.fetches()}
        return list(fetches.values())

    def output(self) -> etl.Table:
        return self.table(reports.ERRORS)

    def depends_on(self) -> dict[str, object]:
        return LogSettings.load().parsing()

    def recipe(self, inputs: dict[str, str]) -> Recipe:
        # A fetch that failed may have added batches, and a log that is gone still has its own.
        latest = {log.key: log.last() for log in streams.every_log()}
        return super().recipe({key: batch.digest for key, batch in latest.items() if batch})

    def build(self) -> None:
        logs = streams.every_log()
        pending, kept = self.new_batches(*logs)
        changes = parsing.Changes(LogSettings.load(), self.scratch)
        errors = changes.errors(list(zip(logs, pending, strict=True)), self.progress)
        if kept:
            self.merge(errors, ["event_id"], deletions=changes.reopened())
        else:
            self.replace(errors, ["event_id"])


class LoadErrorGroups(etl.LoadTask):
    """The table `log_error_groups`: each group's count on each day."""

    source = _Source()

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
    version = etl.SourceParameter(description="A digest of the day's errors.")
    again = luigi.BoolParameter(significant=False)

    def output(self) -> dict[str, etl.File]:
        return {"logs": self.report("error_logs.csv"), "stats": self.report("error_stats.csv")}

    def depends_on(self) -> dict[str, object]:
        return {"errors": self.version, "invented": etl.Settings.load().invented}

    def max_age(self) -> timedelta | None:
        return timedelta(0) if self.again else None

    def build(self) -> None:
        views = reports.of_days([self.day], self.scratch)
        write_csv(reports.select(self.sql("error_logs.sql"), views), self.output()["logs"].draft)
        write_csv(reports.select(self.sql("error_stats.sql"), views), self.output()["stats"].draft)


class _Reporting(etl.Task):
    source = _Source()
    date = _OptionalDay(default=None, description="Rebuild this day's reports alone.")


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
        destinations = len(alerts.AlertSettings.load().urls)
        return {"threshold": LogSettings.load().threshold, "destinations": destinations}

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
        if not (self.source or self.date or LogSettings.load().source or run.current().offline):
            raise etl.EtlError(_NO_SOURCE)
        return self.clone(SendErrorAlert)
