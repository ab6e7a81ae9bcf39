"""Tells each destination once about each group that reaches the threshold on a day.

The messages that were sent are kept as batches in the raw layer, so that a rebuild of the tables
does not send them again.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

import etl
from etl import Message, alerts, duck
from etl.logs.collect import raw_layer
from etl.logs.collect.raw_layer import Stream
from etl.logs.parse import fingerprints
from etl.logs.report import daily
from etl.stage import write_csv

FORMAT = 2
# Mail servers refuse large messages, and an alert that can never be delivered is no alert.
MAX_ATTACHMENT_BYTES = 5_000_000
_GROUPS_LISTED = 20


class Group(NamedTuple):
    """The errors of one day that have the same fingerprint."""

    day: str
    fingerprint: str
    # One of its events. It identifies the group if a change of parsing changes the fingerprint.
    event_id: str

    @property
    def key(self) -> tuple[str, str]:
        return self.day, self.fingerprint


def sent_messages() -> etl.Batches:
    return etl.Batches("raw/logs/alerts", ".txt", FORMAT)


def frequent_groups(threshold: int, day: date | None) -> dict[Group, int]:
    """Return the groups that have reached the threshold, each with its number of errors."""
    columns = '"day", fingerprint, event_id, occurrence'
    query = f"SELECT {columns} FROM {daily.GROUPS} WHERE occurrence >= {threshold:d}"
    rows = etl.Warehouse.of("logs").query(query).to_pylist()
    return {
        Group(*(str(row[name]) for name in Group._fields)): row["occurrence"]
        for row in rows
        if day in (None, row["day"])
    }


def record_regrouping(
    groups: Iterable[Group],
    judged: Mapping[str, int],
    today: date,
    sent: etl.Batches,
    scratch: Path,
) -> None:
    """After a change of parsing, record which groups are not news, so that none is announced.

    These are the announced groups that have a new day or fingerprint, and the groups of past days
    that come only from old batches. `judged` has the number of old batches in each log.
    """
    announced = [Group(*group) for message in sent.after() for group in message.cursor["groups"]]
    present = _present_groups(announced, scratch) if announced else {}
    renamed = {
        group.event_id: present[group.event_id]
        for group in announced
        if present.get(group.event_id, group.key) != group.key
    }
    known = {group.key for group in announced} | set(present.values())
    old = _old_groups([group for group in groups if group.key not in known], judged, today, scratch)
    if old or renamed:
        note = "The parsing has changed. Nothing was sent.\n"
        etl.Outbox(sent).note(note, {"groups": [], "old": old, "renamed": renamed})


def send(
    reached: Mapping[Group, int], sent: etl.Batches, compose: Callable[[list[Group]], Message]
) -> None:
    """Send one message to each destination that has not been told of all these groups."""
    earlier = [message.cursor for message in sent.after()]
    renamed = [record["renamed"] for record in earlier if "renamed" in record]
    # An old group is announced once its count changes.
    old = {tuple(group) for record in earlier for group in record.get("old", [])}
    groups = sorted(group for group, count in reached.items() if (*group.key, count) not in old)

    def unannounced(_: int, received: Iterable[dict[str, Any]]) -> tuple[Group, ...]:
        announced = set(_group_keys(received, renamed))
        return tuple(g for g in groups if not {g.key, (g.day, g.event_id)} & announced)

    outbox = etl.Outbox(sent, None if alerts.AlertSettings.load().urls else _print)
    if faults := outbox.send(unannounced, lambda news: (compose(list(news)), {"groups": news})):
        raise etl.EtlError("\n".join([*faults, "The next run tries again."]))


def _group_keys(
    received: Iterable[dict[str, Any]], renamed: list[dict[str, Any]]
) -> Iterator[tuple[str, str]]:
    """Yield every key under which a group in these messages may appear today."""
    for record in received:
        for day, fingerprint, event_id in record["groups"]:
            yield from [(day, fingerprint), (day, event_id)]
            yield from (tuple(names[event_id]) for names in renamed if event_id in names)


def _print(message: Message) -> None:
    hint = "Set alerts.urls to have this sent by mail or chat."
    print(etl.printable(f"\n{message.title}\n{message.body}\n{hint}\n"), flush=True)


def compose(
    groups: list[Group], threshold: int, sql: Callable[[str], str], scratch: Path
) -> Message:
    """Return the message, with the reports of the groups' days attached. Session ids are masked."""
    days = sorted({date.fromisoformat(group.day) for group in groups})
    views = daily.of_days(days, scratch)
    own = "coalesce(replace(error, session_id, '***'), error)"
    views["events"] = f"SELECT * REPLACE ({own} AS error) FROM ({views['events']})"
    known = f"SELECT DISTINCT session_id FROM {daily.ERRORS} WHERE session_id IS NOT NULL"
    sessions = etl.Rows.arrow(etl.Warehouse.of("logs").query(known), scratch)

    def masked(report: str) -> str:
        rows = daily.select(sql(report), views)
        return _without_sessions(rows, sessions, sql("without_sessions.sql"))

    with duck.connect(scratch, shared=True) as db:
        stats = db.sql(masked("error_stats.sql")).to_arrow_table()
    events = f"SELECT * EXCLUDE (session_id) FROM ({masked('error_logs.sql')})"
    files = {scratch / "error_logs.csv": events, scratch / "error_stats.csv": stats}
    if not alerts.AlertSettings.load().urls:
        files = {}
    for file, content in files.items():
        write_csv(content, file)
    attached = [file for file in files if file.stat().st_size <= MAX_ATTACHMENT_BYTES]

    wanted = {group.key for group in groups}
    rows = [row for row in stats.to_pylist() if (str(row["day"]), row["fingerprint"]) in wanted]
    rows.sort(key=lambda row: (row["day"], row["occurrence"]), reverse=True)
    lines = list(_summary(rows))
    lines += [f"{file.name} is too large to attach." for file in files if file not in attached]
    count = "1 error" if len(rows) == 1 else f"{len(rows):,} errors"
    label = " (invented data)" if etl.Settings.load().invented else ""
    title = f"Log monitor: {count} seen {threshold} or more times in a day{label}"
    return Message(title, "\n".join(lines), attached)


def _summary(rows: list[dict[str, Any]]) -> Iterator[str]:
    for day, of_day in itertools.groupby(rows[:_GROUPS_LISTED], key=lambda row: row["day"]):
        yield str(day)
        for row in of_day:
            error, kind = row["error"][:200], row["exception"]
            cause = f" [{kind}]" if kind and kind not in error else ""
            yield f"{row['occurrence']:>7,} x {'(new) ' if row['is_new'] else ''}{error}{cause}"
    if len(rows) > _GROUPS_LISTED:
        yield f"... and {len(rows) - _GROUPS_LISTED:,} more, in error_stats.csv."


def _without_sessions(report: str, sessions: etl.Rows, query: str) -> str:
    """Mask session ids in a report's `error`. A message may quote any event's, even unlabelled."""
    error = "error"
    for pattern in fingerprints.SESSION_PATTERNS:
        error = f"regexp_replace({error}, {duck.literal(pattern)}, '\\1***', 'g')"
    rows = f"SELECT * REPLACE ({error} AS error), row_number() OVER () AS place FROM ({report})"
    return etl.Rows.of(query, report=etl.Rows(rows), sessions=sessions).sql


def batch_counts_at(moment: datetime) -> dict[str, int]:
    """Return the number of batches that each log had at this time."""
    return {
        log.key: sum(batch.added_at <= moment for batch in log.after())
        for log in raw_layer.all_logs()
    }


def _present_groups(announced: Iterable[Group], scratch: Path) -> dict[str, tuple[str, str]]:
    """Return the present day and fingerprint of each announced group, by its event id."""
    ids = duck.literal(sorted({group.event_id for group in announced}))
    keys = etl.Rows(f"SELECT unnest({ids}::VARCHAR[]) AS event_id")
    events = etl.Warehouse.of("logs").matching(daily.ERRORS, keys, scratch)
    rows = _rows(f"SELECT event_id, day, fingerprint FROM ({events.sql})", scratch)
    return {event_id: (str(day), fingerprint) for event_id, day, fingerprint in rows}


def _old_groups(
    groups: Sequence[Group], judged: Mapping[str, int], today: date, scratch: Path
) -> list[list[Any]]:
    """Return the groups of past days whose errors are all in `judged` batches.

    Each is a list of its day, its fingerprint and its number of errors.
    """
    wanted = {group.key for group in groups if group.day < today.isoformat()}
    if not wanted:
        return []
    lengths = {
        (stream := Stream.from_batch(batch)).identity(log): stream.length
        for log in raw_layer.all_logs()
        for batch in log.after()[: judged.get(log.key, 0)]
    }
    days = sorted({date.fromisoformat(day) for day, _ in wanted})
    counted = f"""
        SELECT day, fingerprint, count(*) FROM ({daily.of_days(days, scratch)["events"]})
        LEFT JOIN (
            SELECT unnest({duck.literal(list(lengths))}::VARCHAR[]) AS stream,
                unnest({duck.literal(list(lengths.values()))}::BIGINT[]) AS length
        ) ON stream = regexp_replace(event_id, '-[0-9]+$', '')
        GROUP BY ALL
        HAVING bool_and(split_part(event_id, '-', -1)::BIGINT < coalesce(length, 0))"""
    found = ([str(day), fingerprint, count] for day, fingerprint, count in _rows(counted, scratch))
    return sorted(group for group in found if tuple(group[:2]) in wanted)


def _rows(query: str, scratch: Path) -> list[Any]:
    with duck.connect(scratch, shared=True) as db:
        return db.execute(query).fetchall()
