"""Queries on the records of a finished read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources import records
from etl.sources.api.cursor import Since
from etl.sources.api.page_store import MAX_RECORD_BYTES, PageStore
from etl.sources.records import RECORD
from etl.sources.tables.columns import DELETED
from etl.sources.tables.text import row_group


class FetchedRecords:
    """The records of a page store, copied to Parquet with their keys extracted."""

    def __init__(
        self,
        db: duck.Connection,
        store: PageStore,
        key: Sequence[str],
        cursor: Since | None,
        tombstone: str | None,
        scratch: Path,
    ) -> None:
        self._db, self._key, self._cursor = db, key, cursor
        self._columns = [records.column_name(field) for field in key]
        self._names = ", ".join(map(duck.name, self._columns))
        self._has_key = (
            " AND ".join(f"{duck.name(c)} IS NOT NULL" for c in self._columns) or "false"
        )
        # One pass over each record extracts the cursor's field, the tombstone, and then the key.
        pointers = [
            records.pointer(cursor.field if cursor else "", nested=True),
            records.pointer(tombstone or "", nested=True),
            *map(records.pointer, key),
        ]
        wanted = f"[{', '.join(pointers)}]"
        keys = "".join(f"v[{n}] AS {duck.name(c)}, " for n, c in enumerate(self._columns, 3))
        is_deleted = "coalesce(v[2] NOT IN ('false', '0', ''), false)" if tombstone else "false"
        lines = (
            f"read_json_objects({duck.files(store.path)}, format = 'newline_delimited', "
            f"hive_partitioning = false, maximum_object_size = {MAX_RECORD_BYTES})"
        )
        extent, path = store.progress.extent, scratch / "received.parquet"
        db.execute(f"""
            COPY (
                SELECT {keys} v[1] AS _cursor, {is_deleted} AS {DELETED},
                    coalesce(json::TEXT, 'null') AS {RECORD}
                FROM (SELECT *, json_extract_string(json, {wanted}) AS v FROM {lines})
            ) TO {duck.literal(str(path))} ({row_group(extent.size, extent.records)})""")
        self._all = f"SELECT *, file_row_number AS _line FROM {duck.parquet(path)}"
        self._require_key()

    @property
    def rows(self) -> str:
        """A SELECT in the layout of a batch. If a key came more than once, its last record wins."""
        if not self._key:
            return f"SELECT {RECORD} FROM ({self._all})"
        is_deleted = f"{DELETED} AND {self._has_key}"
        return f"""
            SELECT {self._names}, if({is_deleted}, NULL, {RECORD}) AS {RECORD},
                {is_deleted} AS {DELETED}
            FROM ({self._all}) WHERE _line NOT IN ({self._superseded_lines})"""

    def count(self) -> int:
        return int(self._first_row(f"SELECT count(*) FROM ({self.rows})")[0])

    def checksum(self) -> str:
        """Return a checksum of all records, which does not depend on their order."""
        total = f"SELECT count(*) || '/' || coalesce(sum(md5_number({RECORD}) >> 64)::TEXT, '')"
        return str(self._first_row(f"{total} FROM ({self._all})")[0])

    def newest(self) -> str | None:
        """The greatest value of the cursor's field. None if there is no record."""
        assert self._cursor
        newest, unreadable, count = self._first_row(f"""
            SELECT arg_max(_cursor, place), min(_cursor) FILTER (place IS NULL AND _cursor <> ''),
                count(*) FILTER (NOT {DELETED})
            FROM (SELECT *, {self._cursor.sort_sql("_cursor")} AS place FROM ({self._all}))""")
        if count and newest is None:
            raise self._cursor.unreadable_error(unreadable)
        return str(newest) if newest else None

    @property
    def _superseded_lines(self) -> str:
        return f"""
            SELECT _line FROM ({self._all}) WHERE {self._has_key}
            QUALIFY _line < max(_line) OVER (PARTITION BY {self._names})"""

    def _require_key(self) -> None:
        for field, column in zip(self._key, self._columns, strict=True):
            count, with_key = self._first_row(
                f"SELECT count(*), count({duck.name(column)}) FROM ({self._all})"
            )
            if count and not with_key:
                [fields] = self._first_row(f"SELECT json_keys({RECORD}) FROM ({self._all}) LIMIT 1")
                raise EtlError(
                    f"No record has a value for {field}, which is in the primary_key. The first "
                    f"one's fields are: {', '.join(fields)[:800] or 'none'}."
                )

    def _first_row(self, sql: str) -> tuple[Any, ...]:
        return self._db.execute(sql).fetchall()[0]
