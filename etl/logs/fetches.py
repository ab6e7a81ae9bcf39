"""The tasks that list each source, and fetch the new bytes of each log."""

import json
from datetime import timedelta
from typing import Any

import luigi

import etl
from etl.logs.collect import discovery, moved_files, raw_layer, rotation
from etl.logs.parse import layout_check
from etl.logs.settings import LogSettings, checked_source


def _checked(source: object) -> Any:
    """Refuse a source that has a password, before Luigi can put it into a task id."""
    try:
        return checked_source(str(source)) if source else None
    except ValueError as error:
        raise etl.EtlError(f"--source {error}.") from None


class Origin(luigi.Parameter[str]):
    """A source or a place that identifies its task."""

    normalize = staticmethod(_checked)


class Source(etl.SourceParameter):
    """The `--source` option, which overrides `logs.source`."""

    normalize = staticmethod(_checked)

    def __init__(self) -> None:
        super().__init__("A folder, file or pattern: local, or sftp://user@host:port/folder.")


class _SourceFetch(etl.Fetch):
    """A fetch that runs in every run. If it fails, the other logs go on."""

    isolated = True

    def max_age(self) -> timedelta:
        return timedelta(0)


class ListLogs(_SourceFetch):
    """Lists the logs of one source, with their files."""

    origin = Origin()

    def output(self) -> etl.File:
        return self.staged("listing.json")

    def request(self) -> object:
        return LogSettings.load().model_dump(include={"files", "exclude"})

    def fetch(self) -> None:
        settings = LogSettings.load()
        with discovery.connect(self.origin, settings.ssh) as machine:
            listing = machine.listing(settings.files, settings.exclude, self._was_fetched)
        # In ASCII, which can also spell a local name that is not UTF-8.
        self.output().write_text(json.dumps(vars(listing)))
        self.record(logs=listing.logs())

    def _was_fetched(self, place: str, log: str) -> bool:
        return FetchLog(place, log).output().count() > 0

    def fetches(self) -> list["FetchLog"]:
        """Return a task for each log that was listed."""
        logs = [] if self.failures() else self.output().facts.get("logs", [])
        return [FetchLog(place, log, source=self.origin) for place, log in logs]


class FetchLog(_SourceFetch):
    """Stores the new bytes of one log, from its live file and its rotated files."""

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
        with discovery.connect(self.requires().origin, settings.ssh) as machine:
            is_new = not self.output().count()
            moved = moved_files.MovedFiles(machine, self.place, self.name, is_new, self.scratch)
            collector = rotation.Collector(
                self.output(),
                self.place,
                self.name,
                self.scratch,
                self.progress,
                moved.origin_of,
            )
            with collector.saving_index():
                faults = collector.collect(files, machine.opener(self.place))
                faults += layout_check.unknown_layouts(collector, self.output(), settings)
        if faults:
            raise etl.EtlError("\n  ".join(faults))
        self.record(bytes_fetched=collector.new_bytes)
