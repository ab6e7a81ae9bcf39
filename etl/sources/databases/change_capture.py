"""One run of a database source: read as little as is safe, and store what has changed."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError, one_line
from etl.core.log import log
from etl.sources.changes import Changes, row_hash
from etl.sources.databases.copy_text import Exported
from etl.sources.databases.snapshot import Snapshot
from etl.sources.tables.columns import snake_names
from etl.storage.batches import Batch, Batches

# A prime, so that keys with a regular step still spread over all buckets.
_BUCKETS = 4093


@dataclass(frozen=True)
class Read:
    """Rows from the source, in a Parquet file."""

    path: Path
    count: int
    # The columns that are stored as text, because a value does not fit their type.
    as_text: set[str]
    is_complete: bool
    # A SELECT of the source's keys that meet the condition `among`. None if none was deleted.
    present: str | None = None
    among: str = "true"

    @property
    def sql(self) -> str:
        return f"SELECT * FROM {duck.parquet(self.path)}"


class ChangeCapture:
    """Reads a snapshot and stores its changes. Columns have the batches' snake_case names."""

    def __init__(
        self,
        db: duck.Connection,
        snapshot: Snapshot,
        batches: Batches,
        key: Sequence[str],
        scratch: Path,
    ) -> None:
        self._db, self._snapshot, self._batches, self._scratch = db, snapshot, batches, scratch
        places = {column.name: place for place, column in enumerate(snapshot.columns, 1)}
        if len(places) < len(snapshot.columns):
            raise EtlError(f"Two columns read from {snapshot.selection} have one name. Rename one.")
        # Maps each column's name in the source to its snake_case name.
        self.names = snake_names(places, ())
        self._columns = {self.names[column.name]: column for column in snapshot.columns}
        self._types = [[name, column.type] for name, column in self._columns.items()]
        self._key = [self.names[name] for name in key]
        self._is_key_enforced = snapshot.is_key_enforced and set(key) == set(snapshot.key)
        self._changes = Changes(db, batches, self._key)
        # The last batch's cursor, unless there is none to compare with.
        self._last = {} if self._changes.is_first else batches[batches.count()].cursor

    def read(self, condition: str | None, *, retype: bool) -> Read:
        """Read the rows that meet the condition, or all rows if that is not enough.

        This ends the snapshot. A column that once had to become text stays text, unless `retype` is
        set.
        """
        unchanged = {pair[0] for pair in self._last.get("columns", ()) if pair in self._types}
        as_text = set() if retype else unchanged & set(self._last.get("as_text", ()))
        can_merge = self._key and self._last.get("columns") == self._types
        if condition and can_merge and (changed := self._read_changed(condition, as_text)):
            self._snapshot.end()
            return changed
        exported = self._export(list(self._columns), "true")
        self._snapshot.end()
        read = self._to_parquet(exported, as_text, is_complete=True)
        for name in sorted(read.as_text - as_text):
            log.warning(
                "%s of %s is stored as text, since it has a value that %s cannot hold exactly.",
                self._columns[name].name,
                self._snapshot.selection,
                self._columns[name].type,
            )
        return replace(read, present=read.sql)

    def store(self, read: Read, cursor: dict[str, Any]) -> Batch | None:
        """Add a batch, unless nothing has changed."""
        layout: dict[str, Any] = {"columns": self._types, "as_text": sorted(read.as_text)}
        if not self._key:
            total = f"SELECT sum({row_hash(self._db, read.sql)})::TEXT FROM ({read.sql})"
            [(layout["checksum"],)] = self._rows(total)
        if any(self._last.get(part) != value for part, value in layout.items()):
            shutil.move(read.path, self._batches.draft)
            return self._batches.add(cursor | layout, complete=True, key=self._key)
        if self._key and (read.count or read.present):
            return self._changes.store(read.sql, cursor | layout, read.present, read.among)
        return None

    def _read_changed(self, condition: str, as_text: set[str]) -> Read | None:
        """Read the changed rows and find deletions. Returns None if all rows must be read."""
        exported = self._export(list(self._columns), condition)
        read = self._to_parquet(exported, as_text, is_complete=False)
        if read.as_text != as_text:
            return None
        names = ", ".join(map(duck.name, self._key))
        new = self._changes.unknown(f"SELECT {names} FROM ({read.sql})")
        self._db.execute(f"CREATE TEMP TABLE new_keys AS {new}")
        expected = f"{self._changes.known_keys} UNION ALL FROM new_keys"
        # All new rows have been read, so the counts agree only if no row was deleted.
        [(expected_count,)] = self._rows(f"SELECT count(*) FROM ({expected})")
        if self._snapshot.count() == expected_count:
            return read
        in_source, among = self._where_keys_differ(expected, as_text)
        keys = self._to_parquet(self._export(self._key, in_source), as_text, is_complete=False)
        missed = f"FROM ({keys.sql}) ANTI JOIN ({expected}) USING ({names}) LIMIT 1"
        if keys.as_text != as_text or self._rows(missed):
            return None
        return replace(read, present=keys.sql, among=among)

    def _where_keys_differ(self, expected: str, as_text: set[str]) -> tuple[str, str]:
        """Return a condition that all deleted keys meet, as SQL for the source and for DuckDB.

        Integer keys are put in buckets by their remainder, which all databases compute alike. Only
        the buckets whose counts differ have to be read.
        """
        name, column = self._key[0], self._columns[self._key[0]]
        if column.type not in ("INTEGER", "BIGINT") or name in as_text:
            return "true", "true"
        source_sql = f"q.{self._snapshot.quoted(column.name)} % {_BUCKETS}"
        local_sql = f"{duck.name(name)} % {_BUCKETS}"
        found = self._snapshot.run(
            f"SELECT {source_sql}, count(*) FROM {self._snapshot.relation} GROUP BY 1"
        )
        stored = self._rows(f"SELECT {local_sql}, count(*) FROM ({expected}) GROUP BY 1")
        differing = {remainder for remainder, _ in set(found) ^ set(stored)}
        if not differing or None in differing:
            return "true", "true"
        listed = ", ".join(str(int(remainder)) for remainder in differing)
        return f"{source_sql} IN ({listed})", f"{local_sql} IN ({listed})"

    def _rows(self, sql: str) -> list[Any]:
        return self._db.execute(sql).fetchall()

    def _export(self, names: Sequence[str], condition: str) -> Exported:
        path = self._scratch / f"{uuid.uuid4().hex}.txt"
        columns = {name: self._columns[name] for name in names}
        with path.open("wb", buffering=1 << 20) as file:
            count = self._snapshot.export(list(columns.values()), condition, file)
        return Exported(path, count, columns)

    def _to_parquet(self, exported: Exported, as_text: set[str], *, is_complete: bool) -> Read:
        path = exported.path.with_suffix(".parquet")
        read = Read(path, exported.count, exported.to_parquet(self._db, path, as_text), is_complete)
        exported.path.unlink()
        if self._key and not self._is_key_enforced:
            self._require_key(read.sql)
        return read

    def _require_key(self, rows: str) -> None:
        """Fail if a key is NULL or repeats, since all but one of its rows would be lost."""
        names = list(map(duck.name, self._key))
        is_null = " OR ".join(f"{name} IS NULL" for name in names)
        for has_null, value in self._rows(f"""
            SELECT {is_null}, left(concat_ws(', ', {", ".join(names)}), 80) FROM ({rows})
            GROUP BY {", ".join(names)} HAVING count(*) > 1 OR {is_null} LIMIT 1"""):
            fault = "is NULL in a row" if has_null else f"repeats, at ({one_line(value)})"
            raise EtlError(
                f"The key ({', '.join(self._key)}) of {self._snapshot.selection} {fault}. Nothing "
                "was stored. Declare another primary_key, or primary_key = () for none."
            )
