"""What is asked of each source of logs."""

import json
from datetime import date, timedelta
from typing import Any

import luigi

import etl
from etl.logs.collect import discovery, moved_files, raw_layer, rotation
from etl.logs.parse import layout_check
from etl.logs.settings import LogSettings, checked_source


def _checked(source: object) -> Any:
    """Parameters call this, before Luigi can put a password into a task id."""
    try:
        return checked_source(str(source)) if source else None
    except ValueError as error:
        raise etl.EtlError(f"--source {error}.") from None


class Origin(luigi.Parameter[str]):
    normalize = staticmethod(_checked)


class Source(etl.SourceParameter):
    normalize = staticmethod(_checked)

    def __init__(self) -> None:
        super().__init__("A folder, file or pattern: local, or sftp://user@host:port/folder.")


class OptionalDay(luigi.parameter.OptionalParameterMixin[date], luigi.DateParameter):  # type: ignore[misc]
    expected_type = date


class _SourceFetch(etl.Fetch):
    """Runs once in every run. If it fails, the other logs go on."""

    isolated = True

    def max_age(self) -> timedelta:
        return timedelta(0)


class ListLogs(_SourceFetch):
    origin = Origin()

    def output(self) -> etl.File:
        return self.staged("listing.json")

    def request(self) -> object:
        return LogSettings.load().model_dump(include={"files", "exclude"})

    def fetch(self) -> None:
        settings = LogSettings.load()
        with discovery.reach(self.origin, settings.ssh) as machine:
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

    place = Origin()
    name = luigi.Parameter()
    source = Source()

    def requires(self) -> ListLogs:
        return ListLogs(self.source or self.place)

    def output(self) -> etl.Batches:
        return self.batches("bytes.zst", raw_layer.FORMAT)

    def request(self) -> object:
        return self.identity

    def source_id(self) -> object:
        # Files are recognised by their content, so any route to the folder is the same source.
        return self.name

    def fetch(self) -> None:
        settings = LogSettings.load()
        listing = discovery.Listing(**self.requires().output().read_json())
        files = listing.files_of(self.place, self.name)
        with discovery.reach(self.requires().origin, settings.ssh) as machine:
            is_new = not self.output().count()
            relatives = moved_files.Relatives(machine, self.place, self.name, is_new, self.scratch)
            follower = rotation.Follower(
                self.output(),
                self.place,
                self.name,
                self.scratch,
                self.progress,
                relatives.origin_of,
            )
            with follower.remembering():
                faults = follower.follow(files, machine.opener(self.place))
                faults += layout_check.unknown_layouts(follower, self.output(), settings)
        if faults:
            raise etl.EtlError("\n  ".join(faults))
        self.record(bytes_fetched=follower.new_bytes)
