"""Keeps a change of parsing from raising alerts about errors that are no news."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

import etl
from etl import duck
from etl.logs import reports, streams
from etl.logs.streams import Stream


class Group(NamedTuple):
    day: str
    fingerprint: str
    # One of its events, by which it is known if a change of parser gives it another fingerprint.
    event_id: str


def fetched_by(moment: datetime) -> dict[str, int]:
    """For each log, the number of the batches that it had at a moment."""
    return {
        log.key: sum(batch.added_at <= moment for batch in log.after())
        for log in streams.every_log()
    }


def present_names(told: Iterable[Sequence[str]], scratch: Path) -> dict[str, tuple[str, str]]:
    """The day and the fingerprint that the event of each announced group has now."""
    ids = duck.literal(sorted({event_id for *_, event_id in told}))
    keys = etl.Rows(f"SELECT unnest({ids}::VARCHAR[]) AS event_id")
    events = etl.Warehouse.of("logs").matching(reports.ERRORS, keys, scratch)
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
        for log in streams.every_log()
        for batch in log.after()[: judged.get(log.key, 0)]
    }
    days = sorted({date.fromisoformat(day) for day, _ in wanted})
    counted = f"""
        SELECT day, fingerprint, count(*) FROM ({reports.of_days(days, scratch)["events"]})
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
