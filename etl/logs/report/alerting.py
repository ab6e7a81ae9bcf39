"""Tells each destination once about each group that reaches the threshold on a day.

What was sent is kept as batches in the raw layer, where no rebuild of a table touches it.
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
    day: str
    fingerprint: str
    # One of its events, by which it is known if a change of parser gives it another fingerprint.
    event_id: str


def sent_messages() -> etl.Batches:
    return etl.Batches("raw/logs/alerts", ".txt", FORMAT)


def reached(threshold: int, day: date | None) -> dict[Group, int]:
    """The groups that have reached the threshold, each with the number of its errors."""
    columns = '"day", fingerprint, event_id, occurrence'
    query = f"SELECT {columns} FROM {daily.GROUPS} WHERE occurrence >= {threshold:d}"
    rows = etl.Warehouse.of("logs").query(query).to_pylist()
    return {
        Group(*(str(row[name]) for name in Group._fields)): row["occurrence"]
        for row in rows
        if day in (None, row["day"])
    }


def pass_over_old(
    groups: Iterable[Group],
    judged: Mapping[str, int],
    today: date,
    sent: etl.Batches,
    scratch: Path,
) -> None:
    """After a change of parsing, note what was announced or judged under the earlier one."""
    told = [group for message in sent.after() for group in message.cursor["groups"]]
    renamed = present_names(told, scratch) if told else {}
    moved = {id_: renamed[id_] for *old, id_ in told if renamed.get(id_, (*old,)) != (*old,)}
    known = {(day, fingerprint) for day, fingerprint, _ in told} | {*renamed.values()}
    old = old_groups([g for g in groups if g[:2] not in known], judged, today, scratch)
    if old or moved:
        note = "The parsing has changed. Nothing was sent.\n"
        etl.Outbox(sent).note(note, {"groups": [], "old": old, "renamed": moved})


def send(
    reached: Mapping[Group, int], sent: etl.Batches, compose: Callable[[list[Group]], Message]
) -> None:
    """One message to each destination that has not heard of some of these groups."""
    earlier = [message.cursor for message in sent.after()]
    renamed = [record["renamed"] for record in earlier if "renamed" in record]
    # An old group becomes news with its next error.
    old = {(*group,) for record in earlier for group in record.get("old", [])}
    groups = sorted(group for group, count in reached.items() if (*group[:2], count) not in old)

    def news_after(_: int, heard: Iterable[dict[str, Any]]) -> tuple[Group, ...]:
        told = set(_names_of(heard, renamed))
        return tuple(g for g in groups if not {g[:2], (g.day, g.event_id)} & told)

    outbox = etl.Outbox(sent, None if alerts.AlertSettings.load().urls else _print)
    if faults := outbox.send(news_after, lambda news: (compose(list(news)), {"groups": news})):
        raise etl.EtlError("\n".join([*faults, "The next run tries again."]))


def _names_of(
    heard: Iterable[dict[str, Any]], renamed: list[dict[str, Any]]
) -> Iterator[tuple[str, str]]:
    """Each way to name the groups of these messages."""
    for record in heard:
        for day, fingerprint, event_id in record["groups"]:
            yield from [(day, fingerprint), (day, event_id)]
            yield from ((*names[event_id],) for names in renamed if event_id in names)


def _print(message: Message) -> None:
    hint = "Set alerts.urls to have this sent by mail or chat."
    print(etl.printable(f"\n{message.title}\n{message.body}\n{hint}\n"), flush=True)


def compose(
    groups: list[Group], threshold: int, sql: Callable[[str], str], scratch: Path
) -> Message:
    """The summary, with the reports of the groups' days. No part has a session id."""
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

    wanted = {group[:2] for group in groups}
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
    """A message may quote any event's session id, with a label or without."""
    error = "error"
    for pattern in fingerprints.SESSIONS:
        error = f"regexp_replace({error}, {duck.literal(pattern)}, '\\1***', 'g')"
    rows = f"SELECT * REPLACE ({error} AS error), row_number() OVER () AS place FROM ({report})"
    return etl.Rows.of(query, report=etl.Rows(rows), sessions=sessions).sql


def fetched_by(moment: datetime) -> dict[str, int]:
    """For each log, the number of the batches that it had at a moment."""
    return {
        log.key: sum(batch.added_at <= moment for batch in log.after())
        for log in raw_layer.every_log()
    }


def present_names(told: Iterable[Sequence[str]], scratch: Path) -> dict[str, tuple[str, str]]:
    """The day and the fingerprint that the event of each announced group has now."""
    ids = duck.literal(sorted({event_id for *_, event_id in told}))
    keys = etl.Rows(f"SELECT unnest({ids}::VARCHAR[]) AS event_id")
    events = etl.Warehouse.of("logs").matching(daily.ERRORS, keys, scratch)
    rows = _rows(f"SELECT event_id, day, fingerprint FROM ({events.sql})", scratch)
    return {event_id: (str(day), fingerprint) for event_id, day, fingerprint in rows}


def old_groups(
    groups: Sequence[Group], judged: Mapping[str, int], today: date, scratch: Path
) -> list[list[Any]]:
    """Those of past days whose errors were all in batches that have been `judged` for alerts.

    Each is given as its day, its fingerprint and the number of its errors.
    """
    wanted = {group[:2] for group in groups if group.day < today.isoformat()}
    if not wanted:
        return []
    lengths = {
        (stream := Stream.after(batch)).identity(log): stream.length
        for log in raw_layer.every_log()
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
