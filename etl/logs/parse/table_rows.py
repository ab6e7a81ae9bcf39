"""Turns new batches into the rows to add to `log_errors`, and the rows to delete."""

import copy
import itertools
import json
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.logs.collect import raw_layer
from etl.logs.collect.raw_layer import Stream
from etl.logs.parse import fingerprints
from etl.logs.parse.duplicates import Duplicates, LogBatch
from etl.logs.parse.events import Event
from etl.logs.parse.line_parser import LineParser
from etl.logs.parse.look_back import FileDates
from etl.logs.parse.multiline import UnreadLine
from etl.logs.parse.scanner import MAX_EVENT_BYTES, Scanner

# How far back to read for the open events. The first is nearly always enough, the second always.
_LOOK_BACK = (1 << 16, 2 * MAX_EVENT_BYTES + 2)
_COLUMNS = {
    "event_id": "VARCHAR", "occurred_at": "TIMESTAMP", "day": "DATE",
    "source": "VARCHAR", "log": "VARCHAR", "filename": "VARCHAR", "line": "BIGINT",
    "level": "VARCHAR", "app": "VARCHAR", "module": "VARCHAR", "session_id": "VARCHAR",
    "error": "VARCHAR", "exception": "VARCHAR", "trace": "VARCHAR", "fingerprint": "VARCHAR",
    "checksum": "BIGINT", "_file": "VARCHAR", "_deleted": "BOOLEAN",
}  # fmt: skip
_SAMPLES_PER_LOG = 10
_SETTLED = "settled"


class UnreadCounts:
    """For each log and reason, the number of lines that were not understood, and the first few.

    `logs` is kept in the load's receipt. Lines at the open end of a file are counted apart, and
    replaced in the next run, since the next bytes may explain them.
    """

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self.logs: dict[str, Any] = copy.deepcopy(dict(earlier))

    def add(
        self, log: str, stream: Stream, lines: Iterable[UnreadLine], part: str = _SETTLED
    ) -> None:
        for line in lines:
            blank = {"source": stream.place, "log": stream.log, "parts": {}}
            counts = self.logs.setdefault(log, blank)["parts"].setdefault(part, {})
            found = counts.setdefault(line.reason, {"count": 0, "samples": []})
            found["count"] += 1
            if len(found["samples"]) < _SAMPLES_PER_LOG:
                text = etl.printable(fingerprints.without_sessions(line.text))
                found["samples"].append([stream.filename, line.line, text])

    def set_open_end(self, log: str, stream: Stream, lines: Iterable[UnreadLine]) -> None:
        self.logs.get(log, {}).get("parts", {}).pop(str(stream.number), None)
        self.add(log, stream, lines, str(stream.number))


def changes(
    batches: Sequence[etl.Batch],
    parser: LineParser,
    unread_counts: UnreadCounts,
    scratch: Path,
    progress: Callable[[float, float], None],
) -> etl.Rows:
    """Return the errors in these batches.

    An error at the end of the previous batch may have grown. So it is deleted first, and then read
    again with its new lines.
    """
    logs = {log.location.resolve(): log for log in raw_layer.all_logs()}
    parts = [LogBatch(logs[batch.path.parent], batch) for batch in batches]
    for part in parts:
        if part.batch.number == 1:
            unread_counts.logs.pop(part.log.key, None)
    duplicates, done = Duplicates(list(logs.values())), itertools.count(1)
    # Through JSON, since Arrow would import pandas to take Python's values.
    path = scratch / f"{uuid.uuid4().hex}.jsonl"
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for run in _runs(parts, duplicates):
            scanner = _resume(parser, run[0])
            were_open, _ = scanner.open_end()
            file.writelines(_rows(were_open, run[-1], duplicates, are_deleted=True))
            found = _scan(
                scanner, run, duplicates, unread_counts, lambda: progress(next(done), len(parts))
            )
            file.writelines(_rows(found, run[-1], duplicates))
    fields = (
        f"CAST(row[{n}] AS {kind}) AS {name}" for n, (name, kind) in enumerate(_COLUMNS.items(), 1)
    )
    return etl.Rows(
        f"SELECT {', '.join(fields)} FROM read_json({duck.literal(str(path))}, "
        "format = 'newline_delimited', records = false, columns = {row: 'VARCHAR[]'})"
    )


def _runs(parts: list[LogBatch], duplicates: Duplicates) -> Iterator[list[LogBatch]]:
    """Yield runs of consecutive batches of one stream, without those that repeat another log."""
    by_stream = defaultdict(list)
    for part in parts:
        by_stream[part.identity].append(part)
    for own in by_stream.values():
        for is_new, run in itertools.groupby(own, lambda p: duplicates.shared(p) < p.stream.length):
            if is_new:
                yield list(run)


def _scan(
    scanner: Scanner,
    run: list[LogBatch],
    duplicates: Duplicates,
    unread_counts: UnreadCounts,
    on_batch_done: Callable[[], None],
) -> Iterator[Event]:
    for part in run:
        scanner.dates, shared = _dates(part), duplicates.shared(part)
        for events in raw_layer.map_in_threads(scanner.feed, raw_layer.blocks_of(part.batch)):
            yield from events
            own = (line for line in scanner.take_unread() if line.offset >= shared)
            unread_counts.add(part.log.key, part.stream, own)
        on_batch_done()
    last, unread = scanner.open_end()
    unread_counts.set_open_end(part.log.key, part.stream, (u for u in unread if u.offset >= shared))
    yield from last


def _dates(part: LogBatch) -> FileDates:
    fetched, modified = part.batch.added_at, part.stream.modified
    return FileDates(datetime.fromtimestamp(modified, UTC) if modified else fetched, fetched)


def _resume(parser: LineParser, part: LogBatch) -> Scanner:
    """Return a scanner in the state that it had after the stream's earlier batches."""
    stream = part.stream
    for reach in _LOOK_BACK:
        start = max(stream.start - reach, 0)
        earlier = raw_layer.read(part.log, stream, start, stream.start) if stream.start else b""
        line = stream.start_line - earlier.count(b"\n") + 1
        scanner = Scanner(parser, start, line, mid_line=start > 0, encoding=stream.encoding)
        scanner.dates = _dates(part)
        for _ in scanner.feed(earlier):
            pass
        if not start or scanner.has_enough_history():
            break
    scanner.take_unread()
    return scanner


def _rows(
    events: Iterable[Event], part: LogBatch, duplicates: Duplicates, *, are_deleted: bool = False
) -> Iterator[str]:
    """Yield a line of JSON for each event, with the values of `_COLUMNS`."""
    encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
    is_unique, batch = duplicates.is_unique(part), part.batch.path.name
    for e in events:
        # An error keeps the id and the source that it has in the log that had it first.
        owner = part if is_unique else duplicates.owner(part, e.offset)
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
