"""Turns batches into the changes that they make to `log_errors`."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.logs import streams
from etl.logs.events import MAX_EVENT_BYTES, Event, Parser, Scanner
from etl.logs.settings import LogSettings
from etl.logs.streams import Stream

# How far back to look for the start of the event that was open: nearly always, then certainly.
_LOOK_BACK = (1 << 16, 2 * MAX_EVENT_BYTES + 2)
_GROUP_BYTES = 8 << 20

_Run = tuple[etl.Batches, list[etl.Batch]]


class Changes:
    """Errors found in new batches, and the ids of the open ones that they take the place of."""

    def __init__(self, settings: LogSettings, scratch: Path) -> None:
        self._parser, self._scratch = Parser(settings), scratch
        self._reopened: list[str] = []
        self._undated = 0

    def errors(
        self,
        pending: Sequence[_Run],
        progress: Callable[[float, float], None],
    ) -> etl.Rows:
        import pyarrow.parquet

        path = self._scratch / "errors.parquet"
        runs = _longest(pending)
        total, done = sum(len(run) for _, run in runs), itertools.count(1)
        with pyarrow.parquet.ParquetWriter(path, _schema()) as file:
            for log, run in runs:
                stream = Stream.after(run[0])
                found = self._scan(log, stream, run, lambda: progress(next(done), total))
                for events in _in_groups(found):
                    self._undated += sum(event.occurred_at is None for event in events)
                    file.write_table(_table(stream.identity(log), stream, events))
        if self._undated:
            etl.log.warning(
                "%d errors have a time that cannot be read. They are in log_errors with no day, "
                "and in no report. See logs.time_formats.",
                self._undated,
            )
        return etl.Rows.parquet(path)

    def reopened(self) -> etl.Rows:
        ids = duck.literal(self._reopened)
        return etl.Rows(f"SELECT unnest(CAST({ids} AS VARCHAR[])) AS event_id")

    def _scan(
        self, log: etl.Batches, stream: Stream, batches: list[etl.Batch], tick: Callable[[], None]
    ) -> Iterator[list[Event]]:
        scanner = self._resume(log, stream)
        self._reopened += [f"{stream.identity(log)}-{e.offset}" for e in scanner.open_events()]
        for batch in batches:
            fed = streams.in_background(scanner.feed, streams.blocks_of(batch))
            yield from map(list, fed)
            tick()
        yield scanner.open_events()

    def _resume(self, log: etl.Batches, stream: Stream) -> Scanner:
        """A scanner as it was after the stream's earlier batches, made from their last bytes."""
        for reach in _LOOK_BACK:
            start = max(stream.start - reach, 0)
            earlier = streams.stored(log, stream, start, stream.start)
            line = stream.start_line - earlier.count(b"\n") + 1
            scanner = Scanner(self._parser, start, line, mid_line=start > 0)
            scanner.feed(earlier)
            if scanner.found_start or not start:
                break
        return scanner


def _stream(batch: etl.Batch) -> int:
    return Stream.after(batch).number


def _longest(pending: Sequence[_Run]) -> list[_Run]:
    """The batches of each stream. Of a file that is in several logs, as it moved, the most."""
    runs = [
        (log, list(run))
        for log, batches in pending
        for _, run in itertools.groupby(sorted(batches, key=_stream), key=_stream)
    ]
    runs.sort(key=lambda run: (Stream.after(run[1][-1]).length, run[1][-1].added_at))
    return list({Stream.after(run[0]).identity(log): (log, run) for log, run in runs}.values())


def _in_groups(found: Iterator[list[Event]]) -> Iterator[list[Event]]:
    group: list[Event] = []
    size = 0
    for events in found:
        group += events
        size += sum(500 + len(event.error) + len(event.trace or "") for event in events)
        if size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _schema() -> Any:
    import pyarrow

    other = {"occurred_at": "timestamp[us]", "day": "date32", "line": "int64", "checksum": "int64"}
    columns = (
        "event_id occurred_at day source log filename line level app module session_id "
        "error exception trace fingerprint checksum"
    )
    return pyarrow.schema((name, other.get(name, "string")) for name in columns.split())


def _table(identity: str, stream: Stream, events: list[Event]) -> Any:
    import pyarrow

    columns: dict[str, Any] = dict(zip(Event._fields, zip(*events, strict=True), strict=True))
    origin = {"source": stream.place, "log": stream.log, "filename": stream.filename}
    columns |= {
        name: [text.encode(errors="replace").decode()] * len(events)
        for name, text in origin.items()
    }
    columns["event_id"] = [f"{identity}-{offset}" for offset in columns.pop("offset")]
    columns["day"] = [time and time.date() for time in columns["occurred_at"]]
    # Covers all that a report shows, so that a day's sum says whether its reports are current.
    columns["checksum"] = [
        zlib.crc32(
            f"{event_id} {e.occurred_at} {e.level} {e.app} {e.module} {e.session_id}"
            f"{e.error} {e.fingerprint}".encode()
        )
        for event_id, e in zip(columns["event_id"], events, strict=True)
    ]
    return pyarrow.table(columns, schema=_schema())
