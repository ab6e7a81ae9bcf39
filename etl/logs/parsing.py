"""Turns batches into the changes that they make to `log_errors`."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import etl
from etl.logs import streams
from etl.logs.events import MAX_EVENT_BYTES, Event, Parser, Scanner
from etl.logs.settings import LogSettings
from etl.logs.streams import Stream

# How far back to look for the start of the event that was open: nearly always, then certainly.
_LOOK_BACK = (1 << 16, 2 * MAX_EVENT_BYTES + 2)
_GROUP_BYTES = 8 << 20

_Run = tuple[etl.Batches, list[etl.Batch]]


def changes(
    batches: Sequence[etl.Batch],
    settings: LogSettings,
    scratch: Path,
    progress: Callable[[float, float], None],
) -> etl.Rows:
    """The errors in these batches, after a deletion of each open one that they may change."""
    import pyarrow.parquet

    parser, path = Parser(settings), scratch / f"errors-{len(batches)}.parquet"
    logs = {log.location.resolve(): log for log in streams.every_log()}
    pending = [(log, [b for b in batches if b.path.parent == at]) for at, log in logs.items()]
    done, undated = itertools.count(1), 0
    with pyarrow.parquet.ParquetWriter(path, _schema()) as file:
        for log, run in _longest(pending):
            stream = Stream.after(run[0])
            scanner = _resume(parser, log, stream)
            origin = stream.identity(log), stream, run[-1]
            if reopened := scanner.open_events():
                file.write_table(_table(*origin, reopened, deleted=True))
            for events in _in_groups(
                _scan(scanner, run, lambda: progress(next(done), len(batches)))
            ):
                undated += sum(event.occurred_at is None for event in events)
                file.write_table(_table(*origin, events))
    if undated:
        etl.log.warning(
            "%d errors have a time that cannot be read. They are in log_errors with no day, "
            "and in no report. See logs.time_formats.",
            undated,
        )
    return etl.Rows.parquet(path)


def _scan(
    scanner: Scanner, batches: list[etl.Batch], tick: Callable[[], None]
) -> Iterator[list[Event]]:
    for batch in batches:
        yield from map(list, streams.in_background(scanner.feed, streams.blocks_of(batch)))
        tick()
    yield scanner.open_events()


def _resume(parser: Parser, log: etl.Batches, stream: Stream) -> Scanner:
    """A scanner as it was after the stream's earlier batches, made from their last bytes."""
    for reach in _LOOK_BACK:
        start = max(stream.start - reach, 0)
        earlier = streams.stored(log, stream, start, stream.start)
        line = stream.start_line - earlier.count(b"\n") + 1
        scanner = Scanner(parser, start, line, mid_line=start > 0)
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
    other["_deleted"] = "bool"
    columns = (
        "event_id occurred_at day source log filename line level app module session_id "
        "error exception trace fingerprint checksum _file _deleted"
    )
    return pyarrow.schema((name, other.get(name, "string")) for name in columns.split())


def _table(
    identity: str, stream: Stream, batch: etl.Batch, events: list[Event], *, deleted: bool = False
) -> Any:
    import pyarrow

    columns: dict[str, Any] = dict(zip(Event._fields, zip(*events, strict=True), strict=True))
    origin = {"source": stream.place, "log": stream.log, "filename": stream.filename}
    columns |= {
        name: [text.encode(errors="replace").decode()] * len(events)
        for name, text in origin.items()
    }
    columns["_file"], columns["_deleted"] = [batch.path.name] * len(events), [deleted] * len(events)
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
