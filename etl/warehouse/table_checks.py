"""The checks that need more than the new rows: `references` and `fresh`."""

import contextlib
import re
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path

from etl.core import duck, observation, run
from etl.core.digests import digest
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.sources.rows import of_chunks
from etl.stage.checks import Check
from etl.storage import disk
from etl.storage.state import StateFile
from etl.warehouse import partitions
from etl.warehouse.dialect import Dialect
from etl.warehouse.schema import match_columns
from etl.warehouse.table import Table

FORMAT = 1
# Local times run up to this far ahead. A later value is a mistake, and must not pass for news.
_AHEAD = timedelta(days=1)
# A period as text: 2024, 2024-01, 2024-W05, 2024Q1, Q1-2024, FY2024 or 01/2024.
_PERIOD = re.compile(r"([QHW]?\d\d?[-/ .]|FY)*(19|20)\d\d[-/ .:_\dQHWT]*", re.IGNORECASE)


def with_parents_keys(check: Check, table: Table, scratch: Path) -> Check:
    """A `references` check that DuckDB can run on a load's rows, against a copy of the keys."""
    assert check.parent
    name, column = check.parent
    if name == table.name:
        raise EtlError(f"{check.name} refers to the load's own table. Put it on a model of that.")
    if not (columns := table.warehouse.columns(name)):
        raise EtlError(f"{check.name} needs the table {name}, which {table.warehouse} lacks.")
    key = duck.name(match_columns([column], columns, name)[0])
    select = f"SELECT DISTINCT {key} FROM {duck.name(name)} WHERE {key} IS NOT NULL"
    keys, own = of_chunks(table.warehouse.stream(select), scratch), duck.name(check.columns[0])
    return replace(check, broken=f"{own} IS NOT NULL AND {own} NOT IN {keys.subquery}")


def orphans(check: Check, table: Table, db: duck.Connection, scratch: Path, where: str) -> int:
    """How many of the rows that a table holds break a check from `with_parents_keys()`."""
    column = duck.name(check.columns[0])
    [own] = match_columns(check.columns, table.columns(), table.name)
    select = f"""
        SELECT {duck.name(own)} AS {column}, count(*) AS _etl_rows FROM {duck.name(table.name)} t
        WHERE {Dialect().within(table.values)} AND {where} GROUP BY {duck.name(own)}"""
    counts = of_chunks(table.warehouse.stream(select), scratch)
    counting = f"SELECT sum(_etl_rows) FROM {counts.subquery} WHERE {check.broken}"
    return int(db.execute(counting).fetchall()[0][0] or 0)


def staleness(check: Check, table: Table) -> str | None:
    """What is wrong, if the table's newest value is older than a `fresh` check allows."""
    assert check.max_age
    now, [column] = run.started().replace(tzinfo=None), check.columns
    table = Table(table.warehouse, table.name, _source_of(table))
    place = f"{table.warehouse.pipeline}.{table.name}.{digest([column, table.values])[:8]}.json"
    file = StateFile(own_dir() / "state/freshness" / place, FORMAT)
    with observation.untracked():
        if not (version := partitions.receipts_digest(table.warehouse, table.name)):
            return None
        # While what was found last time is recent enough, an idle run asks the warehouse nothing.
        kept = file.read()
        known = kept["newest"] if kept.get("version") == version else None
        if known and -_AHEAD <= now - datetime.fromisoformat(known) <= check.max_age:
            return None
        newest = _newest(check, table, now + _AHEAD)
        with contextlib.suppress(OSError), disk.lock("freshness"):
            file.write(version=version, newest=newest and newest.isoformat())
    if newest is None:
        return f"{table} has no {column} yet"
    if (age := now - newest) <= check.max_age:
        return None
    hours = age / timedelta(hours=1)
    return f"the newest {column} in {table} is {newest:%Y-%m-%d %H:%M}, {hours:,.0f} hours ago"


def _source_of(table: Table) -> dict[str, object]:
    """The values of a partition that are no period, such as a region. Each is checked apart."""
    texts = {column: value for column, value in table.values.items() if isinstance(value, str)}
    return {column: text for column, text in texts.items() if not _PERIOD.fullmatch(text)}


def _newest(check: Check, table: Table, latest: datetime) -> datetime | None:
    columns = table.columns()
    [column] = match_columns(check.columns, columns, table.name)
    if not columns[column].startswith(("DATE", "TIMESTAMP")):
        raise EtlError(f"{check.name} needs a DATE or a TIMESTAMP, not a {columns[column]}.")
    name = duck.name(column)
    select = f"""
        SELECT max({name}) AS newest FROM {duck.name(table.name)} t
        WHERE {Dialect().within(table.values)} AND {name} <= $latest"""
    newest: date | None = table.warehouse.row(select, {"latest": latest})[0]
    if newest is None or isinstance(newest, datetime):
        return newest
    return datetime.combine(newest, datetime.min.time())
