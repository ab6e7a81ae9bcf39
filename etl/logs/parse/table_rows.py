"""Turns batches into the changes that they make to `log_errors`."""

import itertools
import json
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import etl
from etl import duck
from etl.logs.collect import raw_layer
from etl.logs.parse.duplicates import Copies, Part
from etl.logs.parse.events import Event
from etl.logs.parse.line_parser import Parser
from etl.logs.parse.look_back import FileDates
from etl.logs.parse.scanner import MAX_EVENT_BYTES, Scanner
from etl.logs.report.unread_lines import Tally

# How far back to read for the events that were open: nearly always enough, then certainly.
_LOOK_BACK = (1 << 16, 2 * MAX_EVENT_BYTES + 2)
_TYPES = {"occurred_at": "TIMESTAMP", "day": "DATE", "_deleted": "BOOLEAN"}
_TYPES |= {"line": "BIGINT", "checksum": "BIGINT"}
_NAMES = (
    "event_id occurred_at day source log filename line level app module session_id "
    "error exception trace fingerprint checksum _file _deleted"
)
_COLUMNS = [(name, _TYPES.get(name, "VARCHAR")) for name in _NAMES.split()]


def changes(
    batches: Sequence[etl.Batch],
    parser: Parser,
    tally: Tally,
    scratch: Path,
    progress: Callable[[float, float], None],
) -> etl.Rows:
    """The errors in these batches, after a deletion of each open one that they may change."""
    logs = {log.location.resolve(): log for log in raw_layer.every_log()}
    parts = [Part(logs[batch.path.parent], batch) for batch in batches]
    for part in parts:
        if part.batch.number == 1:
            tally.logs.pop(part.log.key, None)
    copies, done = Copies(list(logs.values())), itertools.count(1)
    # Through JSON, since Arrow would import pandas to take Python's values.
    path = scratch / f"{uuid.uuid4().hex}.jsonl"
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for run in _runs(parts, copies):
            scanner = _resume(parser, run[0])
            file.writelines(_rows(scanner.open_events(), run[-1], copies, are_deleted=True))
            found = _scan(scanner, run, copies, tally, lambda: progress(next(done), len(parts)))
            file.writelines(_rows(found, run[-1], copies))
    fields = (f"CAST(row[{n}] AS {kind}) AS {name}" for n, (name, kind) in enumerate(_COLUMNS, 1))
    return etl.Rows(
        f"SELECT {', '.join(fields)} FROM read_json({duck.literal(str(path))}, "
        "format = 'newline_delimited', records = false, columns = {row: 'VARCHAR[]'})"
    )


def _runs(parts: list[Part], copies: Copies) -> Iterator[list[Part]]:
    """Batches of one stream that follow each other, without those that only repeat another log."""
    by_stream = defaultdict(list)
    for part in parts:
        by_stream[part.identity].append(part)
    for own in by_stream.values():
        for is_new, run in itertools.groupby(own, lambda p: copies.shared(p) < p.stream.length):
            if is_new:
                yield list(run)


def _scan(
    scanner: Scanner, run: list[Part], copies: Copies, tally: Tally, tick: Callable[[], None]
) -> Iterator[Event]:
    for part in run:
        scanner.dates, shared = _dates(part), copies.shared(part)
        for events in raw_layer.in_background(scanner.feed, raw_layer.blocks_of(part.batch)):
            yield from events
            own = (line for line in scanner.take_unread() if line.offset >= shared)
            tally.add(part.log.key, part.stream, own)
        tick()
    last, unread = scanner.open_end()
    tally.set_open_end(part.log.key, part.stream, (u for u in unread if u.offset >= shared))
    yield from last


def _dates(part: Part) -> FileDates:
    fetched, modified = part.batch.added_at, part.stream.modified
    return FileDates(datetime.fromtimestamp(modified, UTC) if modified else fetched, fetched)


def _resume(parser: Parser, part: Part) -> Scanner:
    """A scanner as it was after the stream's earlier batches, made from their last bytes."""
    stream = part.stream
    for reach in _LOOK_BACK:
        start = max(stream.start - reach, 0)
        earlier = raw_layer.stored(part.log, stream, start, stream.start) if stream.start else b""
        line = stream.start_line - earlier.count(b"\n") + 1
        scanner = Scanner(parser, start, line, mid_line=start > 0, encoding=stream.encoding)
        scanner.dates = _dates(part)
        for _ in scanner.feed(earlier):
            pass
        if not start or scanner.is_in_step():
            break
    scanner.take_unread()
    return scanner


def _rows(
    events: Iterable[Event], part: Part, copies: Copies, *, are_deleted: bool = False
) -> Iterator[str]:
    """A line of JSON for each, with the values of `_COLUMNS`."""
    encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
    is_alone, batch = copies.is_alone(part), part.batch.path.name
    for e in events:
        # An error keeps the id and the source that it has in the log that had it first.
        owner = part if is_alone else copies.owner(part, e.offset)
        event_id, stream = f"{owner.identity}-{e.offset}", owner.stream
        time = e.occurred_at and str(e.occurred_at)
        # Covers all that a report shows, so that a day's sum says whether its reports are current.
        shown = f"{event_id} {time} {e.level} {e.app} {e.module} {e.session_id}{e.error}"
        checksum = zlib.crc32(f"{shown} {e.fingerprint}".encode())
        row = (
            event_id, time, time and time[:10], stream.place, stream.log, stream.filename, e.line,
            e.level, e.app, e.module, e.session_id, e.error, e.exception, e.trace, e.fingerprint,
            checksum, batch, are_deleted,
        )  # fmt: skip
        yield encode(row) + "\n"
