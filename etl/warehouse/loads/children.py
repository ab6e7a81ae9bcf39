"""Loads a list within each record as a table of its own, in the transaction of its parents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etl.core import duck
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources import records, tables
from etl.sources.rows import Rows
from etl.sources.tables import json_numbers
from etl.sources.tables.columns import DELETED, Declaration
from etl.stage.checked import CheckedTask
from etl.stage.checks import Check
from etl.storage.batches import Batch
from etl.warehouse.loads import changes, json_records
from etl.warehouse.loads.changes import Change, NewRows, Rules
from etl.warehouse.loads.json_records import Flat
from etl.warehouse.table import Table

POSITION = "_position"
_PARENTS_ROW = "_row_of_parent"


@dataclass(frozen=True)
class Child:
    """The table for a list in each record. Its key is its parent's, and `_position` from 1."""

    table: str
    columns: Declaration = field(default_factory=dict)
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class ChildLoad:
    task: CheckedTask
    # The list's place in a record.
    path: str
    child: Child
    table: Table
    spelling: tables.Spelling | None
    # The receipt of the rows that it adds to, with this table's own facts.
    follows: Receipt | None

    def work_out(self, batches: Sequence[Batch], parents: Change) -> Change:
        """A parent that is replaced or deleted loses all its children."""
        assert parents.winners
        scratch = self.task.scratch
        key = {name: records.parent_column(name) for name in parents.key}
        renamed = ", ".join(f"{duck.name(old)} AS {duck.name(new)}" for old, new in key.items())
        winners = f"SELECT {renamed}, _file, _row AS {_PARENTS_ROW} FROM {parents.winners.subquery}"
        with duck.connect(scratch, shared=True) as db:
            stored = Rows(winners).stored(db, scratch)
            types = dict(zip(key.values(), map(str, db.sql(stored.sql).types), strict=False))
            losers = None
            if parents.losers:
                # `combine_versions()` may give the table's own row back, which has no file.
                losers = Rows(f"""
                    SELECT {renamed} FROM {parents.losers.subquery} EXCEPT
                    SELECT {renamed} FROM {parents.winners.subquery} WHERE _file IS NULL""")
                losers = losers.stored(db, scratch)
        own_key = {**types, POSITION: "BIGINT"}
        flat = self._elements(batches)
        sql = f"FROM ({flat.sql}) JOIN {stored.subquery} USING (_file, {_PARENTS_ROW})"
        flat = replace(flat, sql=sql, extra=own_key)
        new = json_records.typed(flat, self.child.columns, self.spelling)
        if losers and batches:
            new.append(self._deletions(losers, own_key, flat))
        rules = Rules(self.child.checks, list(own_key))
        rows = NewRows(new, flat.files, are_batches=True)
        change = changes.work_out(self.task, self.table, rows, rules, self.follows)
        facts = change.facts | {"json_fields": flat.stored_fields()}
        return replace(change, facts=facts)

    def _elements(self, batches: Sequence[Batch]) -> Flat:
        """Those of every version, so that the types do not depend on which come together."""
        record, place = records.RECORD, records.pointer(self.path, nested=True)
        lists = f"""
            SELECT json_extract(json_extract({json_numbers.quoted(record)}, {place}), '$[*]') AS l,
                _file, _row
            FROM ({records.rows(batches)})"""
        elements = f"""
            SELECT unnest(l)::TEXT AS e, generate_subscripts(l, 1)::BIGINT AS {POSITION},
                _file, _row AS {_PARENTS_ROW}
            FROM ({lists})"""
        as_object = """if(starts_with(e, '{'), e, '{"value":' || e || '}')"""
        numbered = f"""
            SELECT {json_numbers.restored("o")} AS {record}, false AS {DELETED}, * EXCLUDE (e, o),
                row_number() OVER (PARTITION BY _file ORDER BY {_PARENTS_ROW}, {POSITION}) AS _row
            FROM (SELECT *, coalesce({as_object}, '{{}}') AS o FROM ({elements}))"""
        with duck.connect(self.task.scratch, shared=True) as db:
            rows = Rows(numbered).stored(db, self.task.scratch)
        known = self.follows.facts["json_fields"] if self.follows else {}
        flat = json_records.flatten(
            rows.sql,
            known,
            self.task.scratch,
            extra=dict.fromkeys([_PARENTS_ROW, POSITION], "BIGINT"),
            files=[tables.label(batch.path) for batch in batches],
        )
        if not (flat.fields or self.follows):
            log.warning("No record has anything in %s, so %s is empty.", self.path, self.table)
        return json_records.require_same_types(flat, known)

    def _deletions(self, parents: Rows, key: Mapping[str, str], flat: Flat) -> tables.FileRows:
        """Of the children that these parents have in the table. They come before any new row."""
        table = self.table
        held = table.warehouse.matching(table.name, parents, flat.scratch, table.values)
        picks = "".join(
            f"{duck.name(name)}::{kind} AS {duck.name(name)}, " for name, kind in key.items()
        )
        sql = f"""
            SELECT {picks} true AS {DELETED}, {duck.literal(flat.files[0])} AS _file,
                0::BIGINT AS _row, NULL::TEXT AS _fault, NULL::TEXT AS _text
            FROM {held.subquery}"""
        columns = {**key, DELETED: "BOOLEAN"}
        return replace(
            tables.FileRows.as_read(flat.name, key, 0, sql, flat.scratch), columns=columns
        )


def declared_children(children: Mapping[str, Any]) -> dict[str, Child]:
    return {path: Child(c) if isinstance(c, str) else c for path, c in children.items()}
