"""The SQL that turns each key's versions and deletions into rows with the time they were valid.

A key's *events* are its versions and its ends. An end is a deletion, or a complete batch that lacks
the key. The versions between two ends are one *life*. A key's rows in the table stand for all its
earlier events, so new events can be added to those rows, and no old batch is read again.

All rows here are given as SELECTs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.changes import row_hash
from etl.warehouse.schema import Schema

VALID_FROM = "valid_from"
COLUMNS: Schema = {VALID_FROM: "TIMESTAMP", "valid_to": "TIMESTAMP"}
# The table's key includes `valid_from`, which takes this much of an index's room.
KEY_BYTES = len("2000-01-01 00:00:00.000000")


@dataclass(frozen=True)
class History:
    """What a load knows about its batches, from which their rows get their times."""

    # When each batch was received, by its `_file`.
    received: Mapping[str, datetime]
    # The columns in which a change makes no new version.
    ignored: Collection[str] = ()


def require_free_names(table: str, schema: Schema) -> None:
    """Raise if the rows have a column that history adds."""
    for name in (name for name in schema if name.lower() in COLUMNS):
        raise EtlError(
            f"The rows for {table} have a column {name}, and keep_history adds one. Give theirs "
            f'another name, as in columns = {{"source_{name}": etl.Column("{schema[name]}", '
            f'aliases=["{name}"])}}.'
        )


@dataclass(frozen=True)
class Timeline:
    """Writes the SQL for the history of the keys that one load may change."""

    db: duck.Connection
    history: History
    # The batches' `_file`s, in the order of `_arrival`.
    files: Sequence[str]
    schema: Schema
    key: Sequence[str]
    newest_by: str | None

    def periods(self, new: str, ends: str | None, held: str | None) -> str:
        """The key, `valid_from` and `valid_to` of each version, and where its values are.

        That is `_n` among the `new` versions, or `_held_from` among the rows that the table `held`.
        """
        keys = duck.names(self.key)
        in_order = "_life, _is_end DESC, _version NULLS FIRST, _arrival, _row, _n"
        # Drops a version that equals the one before it, and an end that has nothing to end.
        changes = f"""
            SELECT *, row_number() OVER (PARTITION BY {keys} ORDER BY {in_order}) AS _step FROM (
                FROM ({self._timed(self._events(new, ends, held))})
                QUALIFY _hash IS DISTINCT FROM lag(_hash) OVER (
                    PARTITION BY {keys} ORDER BY {in_order})
            )"""
        # Each event comes at least a microsecond after the one before it.
        rising = f"""
            SELECT *, make_timestamp(_step + max(epoch_us(_time) - _step) OVER (
                PARTITION BY {keys} ORDER BY _step)) AS valid_from
            FROM ({changes})"""
        return f"""
            SELECT {keys}, _n, _held_from, valid_from,
                lead(valid_from) OVER (PARTITION BY {keys} ORDER BY _step) AS valid_to
            FROM ({rising}) QUALIFY NOT _is_end"""

    def rows(self, periods: str, new: str, held: str | None) -> str:
        """The `periods` with their values."""
        values = ", ".join(f"v.{duck.name(name)}" for name in self.schema)
        select = f"SELECT {values}, p.valid_from, p.valid_to FROM ({periods}) p JOIN"
        rows = f"{select} ({new}) v USING (_n)"
        if held:
            same = " AND ".join(f"p.{name} = v.{name}" for name in map(duck.name, self.key))
            rows += f" UNION ALL {select} ({held}) v ON {same} AND p._held_from = v.valid_from"
        return rows

    def without_current_rows(self, rows: str, newest: str, kept: str) -> str:
        """A key whose `newest` version was not `kept`, as a repeat, has past rows only."""
        keys = duck.names(self.key)
        repeats = f"""
            SELECT {keys}, true AS _is_repeat FROM ({newest}) ANTI JOIN ({kept}) USING ({keys})"""
        return f"""
            FROM ({rows}) LEFT JOIN ({repeats}) USING ({keys})
            WHERE valid_to IS NOT NULL OR _is_repeat IS NULL"""

    def _events(self, new: str, ends: str | None, held: str | None) -> str:
        """An end has no `_hash`. Events that the table holds have arrival 0, and their time."""
        keys = duck.names(self.key)
        compared = duck.names(name for name in self.schema if name not in self.history.ignored)
        digest = row_hash(self.db, f"SELECT {compared or 0} FROM ({new})")
        version = duck.name(self.newest_by) if self.newest_by else "0"
        select = f"SELECT {keys}, {version} AS _version, {digest} AS _hash"
        events = [f"{select}, _arrival, _row, _n, NULL::TIMESTAMP AS _held_from FROM ({new})"]
        events += [ends] if ends else []
        if held:
            place = "0 AS _arrival, epoch_us({0}) AS _row, {0} AS _held_from"
            events.append(f"{select}, {place.format('valid_from')} FROM ({held})")
            events.append(f"""
                SELECT {keys}, {place.format("valid_to")} FROM ({held})
                QUALIFY valid_to IS DISTINCT FROM
                    lead(valid_from) OVER (PARTITION BY {keys} ORDER BY valid_from)""")
        united = " UNION ALL BY NAME ".join(f"({select})" for select in events)
        return f"SELECT *, _hash IS NULL AS _is_end FROM ({united})"

    def _timed(self, events: str) -> str:
        """The events with their `_life` and `_time`. An end counts among the next life."""
        keys = duck.names(self.key)
        lives = f"""
            SELECT *, sum(_is_end::INTEGER) OVER (
                PARTITION BY {keys} ORDER BY _arrival, _row, _n ROWS UNBOUNDED PRECEDING
            )::BIGINT AS _life FROM ({events})"""
        greatest = "max(if(_is_end, NULL, _version))"
        before = "RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
        own_time, is_late = "NULL::TIMESTAMP", "false"
        if self.newest_by:
            newest = f"{greatest} OVER (PARTITION BY {keys}, _life ORDER BY _arrival {before})"
            is_late = f"coalesce(_version < {newest}, {newest} IS NOT NULL)"
        if self.newest_by and self.schema[self.newest_by] in ("DATE", "TIMESTAMP"):
            # A deletion, or a row that is restored, may still bear the time of the last edit.
            last_edit = f"{greatest} OVER (PARTITION BY {keys} ORDER BY _life {before})"
            own_time = f"if(_version <= {last_edit}, NULL, _version::TIMESTAMP)"
        times = duck.literal([self.history.received[file].isoformat() for file in self.files])
        received = f"({times}::TIMESTAMPTZ[]::TIMESTAMP[])[_arrival]"
        # A late version belongs in the past, and only a time of its own can say where.
        return f"""
            SELECT *, coalesce(_held_from, _own_time, {received}) AS _time
            FROM (SELECT *, {own_time} AS _own_time, {is_late} AS _is_late FROM ({lives}))
            WHERE _is_end OR _own_time IS NOT NULL OR NOT _is_late"""
