"""An index of the raw layer: each live key, with its date and a hash of its last row.

It lets an extract tell what is new and what is gone without reading old batches. It is derived
from the batches alone, so it may be deleted at any time.
"""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import etl
from etl import duck
from etl.sfgov import batches
from etl.sfgov.columns import Plan
from etl.sfgov.settings import Dataset
from etl.sfgov.state import FORMAT

# In place of the hash of a row that came from a file.
_IMPORTED = "0"


def row_text(fields: Sequence[str]) -> str:
    """A row's values as one text, which a new empty column or a new row id does not change."""
    named = (f"{duck.literal(f'{field}=')} || {duck.name(field)}" for field in sorted(fields))
    return f"concat_ws(chr(31), {', '.join(named)})"


class KeyIndex:
    """Its tables live in the database of `db`."""

    def __init__(self, db: duck.Connection, plan: Plan, dataset: Dataset) -> None:
        self._db, self._plan, self._dataset = db, plan, dataset
        self._slots = [f"_key{nth}" for nth in range(len(plan.key))]
        self._keys = ", ".join(self._slots)
        self._fields = [duck.name(plan.columns[column].field) for column in plan.key]

    def catch_up(self, source: etl.Batches, scratch: Path) -> None:
        import duckdb

        indexed = [self._plan.columns[c] for c in [*self._plan.key, self._plan.window] if c]
        # hash() may differ between DuckDB's releases.
        design = etl.digest([FORMAT, duckdb.__version__, indexed])
        db = self._db
        db.begin()
        db.execute("CREATE TABLE IF NOT EXISTS applied (design TEXT, number INTEGER, chain TEXT)")
        was, number, chain = db.execute("FROM applied").fetchone() or ("", 0, "")
        is_valid = was == design and number <= source.count() and source[number].digest == chain
        new = source.after(number if is_valid else 0)
        # These are from a time with no key. Each takes the place of all before it, as in the table.
        if complete := [batch for batch in new if batch.complete]:
            is_valid, new = False, new[new.index(complete[-1]) :]
        if not is_valid:
            slots = ", ".join(f"{slot} TEXT" for slot in self._slots)
            db.execute(f"CREATE OR REPLACE TABLE ledger ({slots}, dated TIMESTAMP, hash HUGEINT)")
        if new:
            self._apply(batches.read(new, scratch))
            reached = ", ".join(map(duck.literal, [design, new[-1].number, new[-1].digest]))
            db.execute(f"DELETE FROM applied; INSERT INTO applied VALUES ({reached})")
        db.commit()

    def changed(self, rows: str, fields: Sequence[str]) -> str:
        """Those of the portal's `rows` that differ from the last received for their key."""
        keyed = f"SELECT *, {self._spelled(self._fields)} FROM ({rows})"
        self._db.execute(f"""
            CREATE OR REPLACE TEMP TABLE unchanged AS
            SELECT {self._keys}
            FROM (SELECT {self._keys}, sum(hash({row_text(fields)})) AS hash
                  FROM ({keyed}) GROUP BY ALL)
            SEMI JOIN ledger USING ({self._keys}, hash)""")
        return f"""
            SELECT * EXCLUDE ({self._keys})
            FROM ({keyed}) ANTI JOIN unchanged USING ({self._keys})"""

    def lacks_any(self, keys: str, fetched: str) -> bool:
        """Whether any of the portal's `keys`, bar those `fetched`, is unknown or last imported."""
        received = f"SELECT {self._keys} FROM ledger WHERE hash <> {_IMPORTED}"
        known = f"{received} UNION ALL {self._keys_of(fetched)}"
        unknown = f"FROM ({self._keys_of(keys)}) ANTI JOIN ({known}) USING ({self._keys}) LIMIT 1"
        return bool(self._db.execute(unknown).fetchall())

    def held(self, since: date | None) -> int:
        [(count,)] = self._db.execute(f"SELECT count(*) FROM ({self._within(since)})").fetchall()
        return int(count)

    def gone(self, keys: str, since: date | None) -> str:
        """The known keys in the window that are not among the portal's `keys`."""
        named = (f"{s} AS {f}" for s, f in zip(self._slots, self._fields, strict=True))
        return f"""
            SELECT {", ".join(named)}
            FROM ({self._within(since)}) ANTI JOIN ({self._keys_of(keys)}) USING ({self._keys})"""

    def _apply(self, texts: Sequence[batches.TextRows]) -> None:
        entries = " UNION ALL ".join(map(self._entries, texts))
        self._db.execute(f"""
            MERGE INTO ledger USING (
                SELECT {self._keys}, arg_max(dated, _batch) AS dated,
                       arg_max(hash, _batch) AS hash, arg_max(deleted, _batch) AS deleted
                FROM (SELECT {self._keys}, _batch, max(dated) AS dated, sum(hash) AS hash,
                             bool_or(deleted) AS deleted
                      FROM ({entries}) GROUP BY ALL)
                GROUP BY ALL
            ) new USING ({self._keys})
            WHEN MATCHED AND new.deleted THEN DELETE
            WHEN MATCHED THEN UPDATE SET dated = coalesce(new.dated, ledger.dated), hash = new.hash
            WHEN NOT MATCHED AND NOT new.deleted
                THEN INSERT VALUES (new.{", new.".join(self._slots)}, new.dated, new.hash)""")

    def _entries(self, text: batches.TextRows) -> str:
        plan = self._plan
        wanted = [column for column in [*plan.key, plan.window] if column]
        if text.state.imported:
            # Typed first, as a file may spell a key or a date otherwise than the portal does.
            rows = text.typed(plan, self._dataset, only=wanted).good
            values, row_hash, deleted = [*map(duck.name, wanted)], _IMPORTED, "false"
        else:
            rows, values = text.sql, [text.field(plan.columns[column].field) for column in wanted]
            row_hash, deleted = f"hash({row_text(text.state.fields)})", "_deleted IS TRUE"
        dated = f"TRY_CAST({values.pop() if plan.window else 'NULL'} AS TIMESTAMP)"
        return f"""
            SELECT {self._spelled(values)}, {batches.NUMBER} AS _batch, {dated} AS dated,
                   {row_hash} AS hash, {deleted} AS deleted
            FROM ({rows})"""

    def _within(self, since: date | None) -> str:
        conditions = [f"{slot} <> ''" for slot in self._slots]
        if since:
            conditions.append(f"dated >= {duck.literal(since)}")
        return f"SELECT {self._keys} FROM ledger WHERE {' AND '.join(conditions)}"

    def _keys_of(self, rows: str) -> str:
        return f"SELECT {self._spelled(self._fields)} FROM ({rows})"

    def _spelled(self, names: Sequence[str]) -> str:
        """The key in one spelling for each value, so that 7.0 is 7."""
        spelled = []
        for slot, name, column in zip(self._slots, names, self._plan.key, strict=True):
            value, kind = f"{name}::TEXT", self._plan.columns[column].type
            if kind != "VARCHAR":
                exact = f"contains({value}, '.') AND NOT regexp_matches({value}, '\\.0*$')"
                typed = f"TRY_CAST({value} AS {kind})::TEXT"
                # A cast would round 1.5 to another row's key.
                value = f"if({exact}, {value}, {typed})" if kind == "BIGINT" else typed
            spelled.append(f"coalesce({value}, '') AS {slot}")
        return ", ".join(spelled)
