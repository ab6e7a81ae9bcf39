"""Loads a list within each record as a table of its own, in the transaction of its parents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.log import log
from etl.sources import records, tables
from etl.sources.rows import Rows
from etl.sources.tables import json_numbers
from etl.sources.tables.columns import DELETED
from etl.stage.checked import CheckedTask
from etl.storage.batches import Batch
from etl.warehouse.loads import changes, json_records
from etl.warehouse.loads.json_records import Flat
from etl.warehouse.loads.rules import Change, Child, NewRows, Rules
from etl.warehouse.table import Table

POSITION = "_position"
_PARENT_ROW = "_row_of_parent"


def declared_children(children: Mapping[str, Any]) -> dict[str, Child]:
    """A load's `children`, in which a name stands for a `Child` with no columns or checks."""
    return {path: Child(c) if isinstance(c, str) else c for path, c in children.items()}


def work_out(
    task: CheckedTask, path: str, rules: Rules, batches: Sequence[Batch], parents: Change
) -> Change:
    """The change to the table of the list at `path`. A changed parent gets all children anew."""
    child, table = rules.children[path]
    receipt = parents.follows and table.receipt()
    follows = receipt and replace(receipt, facts=receipt.facts["children"][path])
    winners, losers, key = _changed_parents(parents, task.scratch)
    key[POSITION] = "BIGINT"

    known = follows.facts["json_fields"] if follows else {}
    flat = _elements(batches, path, known, task.scratch)
    if not (flat.fields or follows):
        log.warning("No record has anything in %s, so %s is empty.", path, table)
    of_winners = f"FROM ({flat.sql}) JOIN {winners.subquery} USING (_file, {_PARENT_ROW})"
    flat = replace(flat, sql=of_winners, extra=key)
    parts = json_records.typed(flat, child.columns, rules.spelling)
    if losers and batches:
        parts.append(_deletions(table, losers, key, flat))

    new = NewRows(parts, flat.files, batches)
    change = changes.work_out(task, table, new, Rules(child.checks, list(key)), follows)
    facts = change.facts | {"json_fields": flat.stored_fields()}
    return replace(change, facts=facts, follows=receipt)


def _changed_parents(parents: Change, scratch: Path) -> tuple[Rows, Rows | None, dict[str, str]]:
    """The keys of the new parents and of the replaced ones, and the types of the key's columns."""
    names = {name: records.parent_column(name) for name in parents.key}
    key = ", ".join(f"{duck.name(old)} AS {duck.name(new)}" for old, new in names.items())
    with duck.connect(scratch, shared=True) as db:
        placed = f"SELECT {key}, _file, _row AS {_PARENT_ROW} FROM {parents.winners.subquery}"
        winners, losers = Rows(placed).stored(db, scratch), None
        types = dict(zip(names.values(), map(str, db.sql(winners.sql).types), strict=False))
        if parents.losers:
            # `combine_versions()` may give the table's own row back, which has no file.
            losers = Rows(f"""
                SELECT {key} FROM {parents.losers.subquery} EXCEPT
                SELECT {key} FROM {parents.winners.subquery} WHERE _file IS NULL""")
            losers = losers.stored(db, scratch)
    return winners, losers, types


def _elements(
    batches: Sequence[Batch], path: str, known: json_records.Fields, scratch: Path
) -> Flat:
    """The lists of every version, so that the types do not depend on which are loaded together."""
    record, pointer = records.RECORD, records.pointer(path, nested=True)
    lists = f"""
        SELECT json_extract(json_extract({json_numbers.quoted(record)}, {pointer}), '$[*]') AS l,
            _file, _row
        FROM ({records.rows(batches)})"""
    elements = f"""
        SELECT unnest(l)::TEXT AS e, generate_subscripts(l, 1)::BIGINT AS {POSITION},
            _file, _row AS {_PARENT_ROW}
        FROM ({lists})"""
    as_object = """if(starts_with(e, '{'), e, '{"value":' || e || '}')"""
    numbered = f"""
        SELECT {json_numbers.restored("o")} AS {record}, false AS {DELETED}, * EXCLUDE (e, o),
            row_number() OVER (PARTITION BY _file ORDER BY {_PARENT_ROW}, {POSITION}) AS _row
        FROM (SELECT *, coalesce({as_object}, '{{}}') AS o FROM ({elements}))"""
    with duck.connect(scratch, shared=True) as db:
        rows = Rows(numbered).stored(db, scratch)
    flat = json_records.flatten(
        rows.sql,
        known,
        scratch,
        extra=dict.fromkeys([_PARENT_ROW, POSITION], "BIGINT"),
        files=[tables.label(batch.path) for batch in batches],
    )
    return json_records.require_same_types(flat, known)


def _deletions(table: Table, parents: Rows, key: Mapping[str, str], flat: Flat) -> tables.FileRows:
    """A deletion of each child that these parents have in the table, before any new row."""
    held = table.warehouse.matching(table.name, parents, flat.scratch, table.values)
    picks = "".join(
        f"{duck.name(name)}::{kind} AS {duck.name(name)}, " for name, kind in key.items()
    )
    sql = f"""
        SELECT {picks} true AS {DELETED}, {duck.literal(flat.files[0])} AS _file,
            0::BIGINT AS _row, NULL::TEXT AS _fault, NULL::TEXT AS _text
        FROM {held.subquery}"""
    rows = tables.FileRows.as_read(flat.name, key, 0, sql, flat.scratch)
    return replace(rows, columns={**key, DELETED: "BOOLEAN"})
