"""Tells each destination once about each group that reaches the threshold on a day.

What was sent is kept as batches in the raw layer, where no rebuild of a table touches it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import etl
from etl.core import alerts, duck
from etl.core.console import printable
from etl.core.receipt import require_format
from etl.logs import grouping, reports
from etl.stage import write_csv

FORMAT = 1
# Mail servers refuse large messages, and an alert that can never be delivered is no alert.
MAX_ATTACHMENT_BYTES = 5_000_000
_GROUPS_LISTED = 20
# A destination is its position in `alerts.urls`, or one of these.
_TERMINAL, _EVERYONE = 0, -1


class Group(NamedTuple):
    day: str
    fingerprint: str
    # One of its events, by which it is known if a change of parser gives it another fingerprint.
    event_id: str


class Message(NamedTuple):
    title: str
    body: str
    attachments: list[Path]


def reached(threshold: int, day: date | None) -> list[Group]:
    query = f'SELECT "day", fingerprint, event_id FROM {reports.GROUPS} WHERE occurrence >= $least'
    rows = etl.Warehouse.of("logs").query(query, {"least": threshold}).to_pylist()
    groups = (Group(*map(str, row.values())) for row in rows if day in (None, row["day"]))
    return sorted(groups)


def send(groups: list[Group], sent: etl.Batches, compose: Callable[[list[Group]], Message]) -> None:
    """One message to each destination that has not heard of some of these groups."""
    destinations = list(range(1, len(alerts.destinations()) + 1)) or [_TERMINAL]
    told = _told(sent)
    waiting: dict[tuple[Group, ...], list[int]] = defaultdict(list)
    for destination in destinations:
        known = told[destination] | told[_EVERYONE]
        if news := tuple(g for g in groups if not {g[:2], (g.day, g.event_id)} & known):
            waiting[news].append(destination)
    faults = []
    for news, recipients in waiting.items():
        message, delivered = compose(list(news)), []
        for destination in recipients:
            try:
                _deliver(message, destination)
                delivered.append(destination)
            except etl.EtlError as error:
                faults.append(str(error))
        if delivered:
            to = [_EVERYONE] if not faults and delivered != [_TERMINAL] else delivered
            sent.draft.write_text(f"{message.title}\n\n{message.body}\n", encoding="utf-8")
            sent.add({"format": FORMAT, "to": to, "groups": news})
    if faults:
        raise etl.EtlError("\n".join([*faults, "The next run tries again."]))


def _told(sent: etl.Batches) -> dict[int, set[tuple[str, str]]]:
    told: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for batch in sent.after():
        require_format(batch.cursor["format"], FORMAT, batch.path)
        for destination in batch.cursor["to"]:
            for day, fingerprint, event_id in batch.cursor["groups"]:
                told[destination] |= {(day, fingerprint), (day, event_id)}
    return told


def _deliver(message: Message, destination: int) -> None:
    if destination == _TERMINAL:
        hint = "Set alerts.urls to have this sent by mail or chat."
        print(printable(f"\n{message.title}\n{message.body}\n{hint}\n"), flush=True)
    else:
        alerts.send(*message, only=destination)


def compose(
    groups: list[Group], threshold: int, logs_query: str, stats_query: str, scratch: Path
) -> Message:
    """The summary, with the reports of the groups' days. No part has a session id."""
    days = sorted({date.fromisoformat(group.day) for group in groups})
    views = reports.of_days(days, scratch)
    views["events"] = _without_sessions(views["events"])
    files = [scratch / "error_logs.csv", scratch / "error_stats.csv"]
    write_csv(f"SELECT * EXCLUDE (session_id) FROM ({reports.select(logs_query, views)})", files[0])
    with duck.connect(scratch) as db:
        stats = db.sql(reports.select(stats_query, views)).to_arrow_table()
    write_csv(stats, files[1])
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


def _without_sessions(events: str) -> str:
    """A message may quote its event's session id, or label another."""
    own = "coalesce(replace(error, session_id, '***'), error)"
    error = f"regexp_replace({own}, {duck.literal(grouping.SESSION)}, '\\1***', 'g')"
    return f"SELECT * REPLACE ({error} AS error) FROM ({events})"
