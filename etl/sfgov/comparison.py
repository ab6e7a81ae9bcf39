"""Compares the portal's rows with those in the batches, to find changes and deletions.

`Changes` does the comparing, and needs one row for each key. A portal may have several rows for a
key, and a file may write 7 as 7.0. So each key is normalised, and its rows are summarised.
"""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import etl
from etl import duck
from etl.sfgov import batches
from etl.sfgov.columns import Schema
from etl.sfgov.settings import Dataset
from etl.sources.changes import BatchFormat, Changes


def checksum(fields: Sequence[str]) -> str:
    """Return SQL that sums a hash of each row. Row order, row ids and NULLs do not count."""
    named = (f"{duck.literal(f'{field}=')} || {duck.name(field)}" for field in sorted(fields))
    return f"sum(md5_number_lower(concat_ws(chr(31), {', '.join(named)})))"


class Comparison(Changes):
    def __init__(
        self, db: duck.Connection, raw: etl.Batches, schema: Schema, dataset: Dataset, scratch: Path
    ) -> None:
        self.db, self.schema, self.dataset = db, schema, dataset
        # The rows of a batch that this run has added, by its number. Its file is slower to read.
        self.just_added: dict[int, batches.TextRows] = {}
        self.wanted = {c: schema.columns[c] for c in [*schema.key, schema.window] if c}
        key = [schema.columns[column].field for column in schema.key]
        self.names = [*map(duck.name, key)]

        def summary(batch: etl.Batch) -> str:
            return self._summary(
                self.just_added.get(batch.number) or batches.read([batch], scratch)[0]
            )

        super().__init__(db, raw, key, BatchFormat(summary, self.wanted, [":dated", ":imported"]))

    def changed_rows(self, text: batches.TextRows) -> str:
        """Return all the rows of each key whose rows differ from those last received."""
        keys = f"SELECT {', '.join(self.names)} FROM ({self.changed(self._summary(text))})"
        self.db.execute(f"CREATE OR REPLACE TEMP TABLE changed_keys AS {keys}")
        spelled = self._normalised([f"r.{name}" for name in self.names])
        same = " AND ".join(f"{value} = c.{name}" for name, value in spelled.items())
        return f"SELECT r.* FROM ({text.sql}) r SEMI JOIN changed_keys c ON {same}"

    def lacks_any(self, keys: str, fetched: str) -> bool:
        """Whether the portal has a key that was never downloaded, or was imported over.

        The keys in `fetched` do not count, as they have just been downloaded.
        """
        received = f'SELECT {", ".join(self.names)} FROM ({self.known_keys}) WHERE NOT ":imported"'
        unknown = f"{self._keys_of(keys)} EXCEPT {self._keys_of(fetched)} EXCEPT {received}"
        return bool(self.db.execute(f"{unknown} LIMIT 1").fetchall())

    def held(self, since: date | None) -> str:
        """Return a SELECT of the known keys in the window."""
        return f"FROM ({self.known_keys}) WHERE {self._in_window(since)}"

    def gone(self, keys: str, since: date | None) -> str:
        """Return a deletion for each known key in the window that the portal's `keys` lack."""
        return self.deleted(self._keys_of(keys), self._in_window(since))

    def _summary(self, text: batches.TextRows) -> str:
        """Return one row for each key, with its window date and a checksum of its rows."""
        is_imported = bool(text.state.imported)
        if is_imported:
            # Typed first, as a file may spell a key or a date otherwise than the portal does.
            rows = text.typed(self.schema, self.dataset, only=self.wanted).good
            values, content, deleted = {c: duck.name(c) for c in self.wanted}, "0", "false"
        else:
            rows, content, deleted = text.sql, checksum(text.state.fields), "bool_or(_deleted)"
            values = {name: text.field(column.field) for name, column in self.wanted.items()}
        dated = f"max(TRY_CAST({values.get(self.schema.window or '', 'NULL')} AS TIMESTAMP))"
        others = f'{dated} AS ":dated", {is_imported} AS ":imported", {content} AS ":content"'
        keys = self._normalised([values[column] for column in self.schema.key])
        return f"""
            SELECT {", ".join(f"{value} AS {name}" for name, value in keys.items())}, {others},
                {deleted} AS _deleted
            FROM ({rows}) GROUP BY {", ".join(keys.values())}"""

    def _in_window(self, since: date | None) -> str:
        window = [f'":dated" >= {duck.literal(since)}'] if since else []
        return " AND ".join([*(f"{name} <> ''" for name in self.names), *window])

    def _keys_of(self, rows: str) -> str:
        keys = (f"{value} AS {name}" for name, value in self._normalised(self.names).items())
        return f"SELECT {', '.join(keys)} FROM ({rows})"

    def _normalised(self, values: Sequence[str]) -> dict[str, str]:
        """Return SQL for each key column, with one spelling for each value: 7.0 becomes 7."""
        spelled = {}
        for name, given, column in zip(self.names, values, self.schema.key, strict=True):
            value, kind = f"{given}::TEXT", self.schema.columns[column].type
            if kind != "VARCHAR":
                exact = f"contains({value}, '.') AND NOT regexp_matches({value}, '\\.0*$')"
                typed = f"TRY_CAST({value} AS {kind})::TEXT"
                # A cast would round 1.5 to another row's key.
                value = f"if({exact}, {value}, {typed})" if kind == "BIGINT" else typed
            spelled[name] = f"coalesce({value}, '')"
        return spelled
