"""Compares the portal's rows with the batches, through the ledger of changes.

A key may have several rows, and several spellings. So the ledger gets one summary for each key.
"""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import etl
from etl import duck
from etl.sfgov import batches
from etl.sfgov.columns import Plan
from etl.sfgov.settings import Dataset
from etl.sources.changes import BatchFormat, Changes


def checksum(fields: Sequence[str]) -> str:
    """An aggregate of rows' values. Their order, their ids and empty columns do not count."""
    named = (f"{duck.literal(f'{field}=')} || {duck.name(field)}" for field in sorted(fields))
    return f"sum(md5_number_lower(concat_ws(chr(31), {', '.join(named)})))"


class Comparison(Changes):
    def __init__(
        self, db: duck.Connection, raw: etl.Batches, plan: Plan, dataset: Dataset, scratch: Path
    ) -> None:
        self.db, self.plan, self.dataset = db, plan, dataset
        # The rows of batches that are at hand, by number. Their files are slower to read.
        self.at_hand: dict[int, batches.TextRows] = {}
        self.wanted = {c: plan.columns[c] for c in [*plan.key, plan.window] if c}
        key = [plan.columns[column].field for column in plan.key]
        self.names = [*map(duck.name, key)]

        def summary(batch: etl.Batch) -> str:
            return self._summary(
                self.at_hand.get(batch.number) or batches.read([batch], scratch)[0]
            )

        super().__init__(db, raw, key, BatchFormat(summary, self.wanted, [":dated", ":imported"]))

    def changed_rows(self, text: batches.TextRows) -> str:
        """All the rows of each key whose rows differ from the last received."""
        keys = f"SELECT {', '.join(self.names)} FROM ({self.changed(self._summary(text))})"
        self.db.execute(f"CREATE OR REPLACE TEMP TABLE changed_keys AS {keys}")
        spelled = self._spelled([f"r.{name}" for name in self.names])
        same = " AND ".join(f"{value} = c.{name}" for name, value in spelled.items())
        return f"SELECT r.* FROM ({text.sql}) r SEMI JOIN changed_keys c ON {same}"

    def lacks_any(self, keys: str, fetched: str) -> bool:
        """Whether any of the portal's `keys`, bar those `fetched`, is unknown or last imported."""
        received = f'SELECT {", ".join(self.names)} FROM ({self.known_keys}) WHERE NOT ":imported"'
        unknown = f"{self._keys_of(keys)} EXCEPT {self._keys_of(fetched)} EXCEPT {received}"
        return bool(self.db.execute(f"{unknown} LIMIT 1").fetchall())

    def held(self, since: date | None) -> str:
        """The known keys in the window."""
        return f"FROM ({self.known_keys}) WHERE {self._within(since)}"

    def gone(self, keys: str, since: date | None) -> str:
        """A deletion for each of those that is not among the portal's `keys`."""
        return self.deleted(self._keys_of(keys), self._within(since))

    def _summary(self, text: batches.TextRows) -> str:
        if is_imported := bool(text.state.imported):
            # Typed first, as a file may spell a key or a date otherwise than the portal does.
            rows = text.typed(self.plan, self.dataset, only=self.wanted).good
            values, content, deleted = {c: duck.name(c) for c in self.wanted}, "0", "false"
        else:
            rows, content, deleted = text.sql, checksum(text.state.fields), "bool_or(_deleted)"
            values = {name: text.field(column.field) for name, column in self.wanted.items()}
        dated = f"max(TRY_CAST({values.get(self.plan.window or '', 'NULL')} AS TIMESTAMP))"
        others = f'{dated} AS ":dated", {is_imported} AS ":imported", {content} AS ":content"'
        keys = self._spelled([values[column] for column in self.plan.key])
        return f"""
            SELECT {", ".join(f"{value} AS {name}" for name, value in keys.items())}, {others},
                {deleted} AS _deleted
            FROM ({rows}) GROUP BY {", ".join(keys.values())}"""

    def _within(self, since: date | None) -> str:
        window = [f'":dated" >= {duck.literal(since)}'] if since else []
        return " AND ".join([*(f"{name} <> ''" for name in self.names), *window])

    def _keys_of(self, rows: str) -> str:
        keys = (f"{value} AS {name}" for name, value in self._spelled(self.names).items())
        return f"SELECT {', '.join(keys)} FROM ({rows})"

    def _spelled(self, values: Sequence[str]) -> dict[str, str]:
        """The key in one spelling for each value, so that 7.0 is 7."""
        spelled = {}
        for name, given, column in zip(self.names, values, self.plan.key, strict=True):
            value, kind = f"{given}::TEXT", self.plan.columns[column].type
            if kind != "VARCHAR":
                exact = f"contains({value}, '.') AND NOT regexp_matches({value}, '\\.0*$')"
                typed = f"TRY_CAST({value} AS {kind})::TEXT"
                # A cast would round 1.5 to another row's key.
                value = f"if({exact}, {value}, {typed})" if kind == "BIGINT" else typed
            spelled[name] = f"coalesce({value}, '')"
        return spelled
