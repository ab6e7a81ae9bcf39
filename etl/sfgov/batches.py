"""Writes and reads the batches, which are gzipped CSV files with every field as text."""

import gzip
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import etl
from etl import duck
from etl.sfgov.columns import VALUE, Column, Schema, column_name
from etl.sfgov.portal import ROW_ID, UPDATED_AT
from etl.sfgov.settings import Dataset
from etl.sfgov.state import State
from etl.sources.tables import DELETED, FileRows, Spelling, label

# SQL for the number of a row's batch, from the name of its file.
_BATCH_NUMBER = r"regexp_extract(_file, '(\d{8})-[^/]*$', 1)::INTEGER"
# These follow the fields. `_fault` and `_text` describe an imported row that cannot be split.
_EXTRA_COLUMNS = {
    ROW_ID: "VARCHAR",
    UPDATED_AT: "VARCHAR",
    "_row": "BIGINT",
    "_deleted": "BOOLEAN",
    "_fault": "VARCHAR",
    "_text": "VARCHAR",
}
# No field may have the name of a column that is added on the way to the table.
RESERVED = {*_EXTRA_COLUMNS, "_file", "_batch", "_n", "_arrival", "_version", "_is_deletion"}
_LONGEST_ROW = 16 << 20


@dataclass(frozen=True)
class TextRows:
    """Rows as text, which all have the same fields and write their values the same way."""

    name: str
    # A SELECT of the fields, the extra columns and `_file`.
    sql: str
    state: State
    rows: int
    deletions: int
    scratch: Path
    # Whether `sql` reads batches, and not Parquet files.
    is_csv: bool = False

    @classmethod
    def of(cls, name: str, rows: str, state: State, scratch: Path) -> Self:
        """Wrap a SELECT of rows that are not a batch yet. Any column that it lacks is NULL."""
        blank = ", ".join(f"NULL::{kind} AS {duck.name(n)}" for n, kind in _layout(state).items())
        names = ", ".join(map(duck.name, _layout(state)))
        whole = f"SELECT {blank} WHERE false UNION ALL BY NAME FROM ({rows})"
        sql = f"SELECT {names}, {duck.literal(name)} AS _file FROM ({whole})"
        return cls(name, sql, state, state.rows, state.deletions, scratch)

    def field(self, name: str) -> str:
        """Return SQL for a field's text, which is NULL if these rows lack the field."""
        return duck.name(name) if name in self.state.fields else "NULL::VARCHAR"

    def for_load(self, schema: Schema, dataset: Dataset) -> FileRows:
        """Return the typed rows and the deletions, as `LoadTask.read_batches()` wants them."""
        table = self.typed(schema, dataset)
        added = {
            g.as_of: duck.name(schema.updated or "") for g in schema.optional_groups if g.as_of
        }
        picks = "".join(f", {value} AS {duck.name(name)}" for name, value in added.items())
        rows = f"SELECT *{picks} FROM ({table.relation})"
        types = {**table.columns, **dict.fromkeys(added, "TIMESTAMP")}
        if self.deletions:
            keys = self.typed(schema, dataset, schema.key, deleted=True).good
            rows += f" UNION ALL BY NAME SELECT *, true AS {DELETED} FROM ({keys})"
            types[DELETED] = "BOOLEAN"
        return replace(table, columns=types, relation=rows)

    def typed(
        self, schema: Schema, dataset: Dataset, only: Collection[str] = (), *, deleted: bool = False
    ) -> FileRows:
        """Return the rows in the schema's types. With `deleted`, return the deletions instead."""
        parts = {name: part for name, part in schema.columns.items() if name in only or not only}
        texts = "".join(
            f"{self._text_of(part, dataset)} AS {duck.name(name)}, " for name, part in parts.items()
        )
        chosen = f"FROM ({self.sql}) WHERE _deleted IS {'' if deleted else 'NOT '}TRUE"
        rows = etl.Rows(f"SELECT {texts}_file, _row, _fault {chosen}")
        if self.is_csv:
            # Typing takes several passes, and each would parse the files and their JSON again.
            with duck.connect(self.scratch, shared=True) as db:
                rows = rows.stored(db, self.scratch)
        table = FileRows(
            name=self.name,
            columns=dict.fromkeys(parts, "VARCHAR"),
            count=self.rows,
            relation=rows.sql,
            source=self.sql,
            source_columns=tuple(self.state.fields),
            scratch=self.scratch,
            has_native_numbers=self.state.has_native_numbers,
        ).typed({name: part.type for name, part in parts.items()}, self._spelling(dataset))
        # Portals give 0,0 for a place that is not known.
        zero_as_null = ", ".join(
            f"if({latitude} = 0 AND {longitude} = 0, NULL, {half}) AS {half}"
            for latitude, longitude in (
                map(duck.name, p) for p in schema.places if {*p} <= {*parts}
            )
            for half in (latitude, longitude)
        )
        if zero_as_null:
            table = replace(
                table, relation=f"SELECT * REPLACE ({zero_as_null}) FROM ({table.relation})"
            )
        return table

    def _text_of(self, part: Column, dataset: Dataset) -> str:
        text = part.sql.replace(VALUE, self.field(part.field))
        if part.type != "VARCHAR":
            return text
        codes = [str(v) for c in dataset.checks if c.accepted == part.field for v in c.values or ()]
        if codes and self.state.imported:
            # A person may have edited the file, so ` closed` counts as the accepted value Closed.
            listed, folded = duck.literal(codes), duck.literal([code.lower() for code in codes])
            meant = f"{listed}[list_position({folded}, lower(trim({text})))]"
            text = f"if({text} IN {listed}, {text}, coalesce({meant}, {text}))"
        return _without_nuls(text)

    def _spelling(self, dataset: Dataset) -> Spelling:
        stated = dataset.spelling
        if not self.state.imported:
            return stated.model_copy(update={"dates": "mdy", "decimal": "."})
        dates = stated.dates or ("mdy" if self.state.us_dates else None)
        decimal = stated.decimal or ("." if self.state.from_json else None)
        return stated.model_copy(update={"dates": dates, "decimal": decimal})


def add(raw: etl.Batches, text: TextRows) -> None:
    """Add the rows to the raw layer as one batch."""
    plain = text.scratch / "batch.csv"
    with duck.connect(text.scratch) as db:
        db.execute(f"COPY (SELECT * EXCLUDE _file FROM ({text.sql})) TO {duck.literal(str(plain))}")
    # DuckDB's own gzip has one level, and it would take longer than all the rest of a load.
    with (
        plain.open("rb") as rows,
        raw.draft.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
    ):
        shutil.copyfileobj(rows, packed, 1 << 20)
    plain.unlink()
    raw.add(text.state.as_cursor(), complete=bool(text.state.whole))


def read(batches: Sequence[etl.Batch], scratch: Path) -> list[TextRows]:
    """Group the batches that are alike into one scan each, so that a thousand cost little more."""
    alike: dict[object, list[tuple[etl.Batch, State]]] = defaultdict(list)
    for batch in batches:
        state = State.of(batch)
        # Each imported CSV may write dates and numbers in its own way, so it is scanned alone.
        own_spelling = batch.number if state.imported and not state.from_json else 0
        kind = (*state.fields, bool(state.imported), state.us_dates, own_spelling)
        alike[kind].append((batch, state))
    return [_scan(group, scratch) for group in alike.values()]


def as_received(texts: Sequence[TextRows]) -> etl.Rows:
    """Return every row as text, for the raw table."""
    selects = [
        "SELECT NULL::INTEGER AS _batch, NULL::BIGINT AS _row, false AS _deleted WHERE false"
    ]
    for text in texts:
        values = ", ".join(
            f"{_without_nuls(duck.name(name))} AS {duck.name(column_name(name))}"
            for name in [*text.state.fields, ROW_ID, UPDATED_AT, "_text"]
        )
        selects.append(
            f"SELECT {_BATCH_NUMBER} AS _batch, _row, _deleted IS TRUE AS _deleted, {values} "
            f"FROM ({text.sql})"
        )
    # With a count, they go to the warehouse straight from the batches.
    count = sum(text.rows + text.deletions for text in texts)
    return etl.Rows(" UNION ALL BY NAME ".join(selects), count=count)


def _scan(group: list[tuple[etl.Batch, State]], scratch: Path) -> TextRows:
    _, state = group[0]
    labels = [label(batch.path) for batch, _ in group]
    # Read by position, since a field named file_index would hide DuckDB's own.
    layout = _layout(state)
    columns = ", ".join(f"c{nth}: '{kind}'" for nth, kind in enumerate(layout.values()))
    named = ", ".join(f"c{nth} AS {duck.name(name)}" for nth, name in enumerate(layout))
    sql = f"""
        SELECT {named}, {duck.literal(labels)}[file_index::BIGINT + 1] AS _file
        FROM read_csv({duck.files(*(batch.path for batch, _ in group))}, columns = {{{columns}}},
            auto_detect = false, header = true, delim = ',', quote = '"', escape = '"',
            new_line = '\\n', allow_quoted_nulls = false, compression = 'gzip',
            hive_partitioning = false,
            max_line_size = {_LONGEST_ROW}, buffer_size = {_LONGEST_ROW})"""
    name = labels[0] if len(labels) == 1 else f"{labels[0]} and {len(labels) - 1:,} more"
    rows, deletions = sum(s.rows for _, s in group), sum(s.deletions for _, s in group)
    return TextRows(name, sql, state, rows, deletions, scratch, is_csv=True)


def _layout(state: State) -> dict[str, str]:
    """Return the columns of a batch's file, with their types."""
    return dict.fromkeys(state.fields, "VARCHAR") | _EXTRA_COLUMNS


def _without_nuls(text: str) -> str:
    """Replace each NUL. No warehouse takes one, and a batch must never block its table."""
    return f"replace({text}, chr(0), chr(65533))"
