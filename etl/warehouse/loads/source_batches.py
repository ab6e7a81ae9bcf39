"""Works out what the new batches of a load's sources do to its table and its child tables."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources import records, tables
from etl.stage.checked import CheckedTask
from etl.storage.batches import Batch, Batches
from etl.warehouse.loads import changes, children, folder_files, json_records, reading
from etl.warehouse.loads.history import History
from etl.warehouse.loads.rules import Change, MustRebuild, NewRows, Rules
from etl.warehouse.table import Table


def apply(
    task: CheckedTask,
    table: Table,
    sources: Sequence[Batches],
    pending: Sequence[Sequence[Batch]],
    rules: Rules,
    follows: Receipt | None,
) -> list[Change]:
    """The changes for each source's `pending` batches. The table's own is the last.

    The table keeps the rows of the receipt that it `follows`. If it cannot, MustRebuild is raised.
    """
    batches = list(heapq.merge(*pending, key=lambda batch: batch.added_at))
    times = [batch.added_at.isoformat() for batch in batches]
    last_added = follows.facts.get("last_added", "") if follows else ""
    if len(sources) > 1 and times and min(times) <= last_added:
        # One source's batch is older than what the table has from another.
        raise MustRebuild
    facts = {"last_added": max([last_added, *times])}
    if any(source.are_files() for source in sources):
        return [_with_facts(folder_files.work_out(task, table, sources, rules, follows), facts)]

    if (start := _new_start(batches, sources, rules, table)) is not None:
        batches, follows = batches[start:], None
    new, json_fields = _read(batches, rules, follows, task.scratch)
    change = changes.work_out(task, table, new, rules, follows)
    if json_fields is None:
        return [_with_facts(change, facts)]
    change = _with_facts(change, facts | {"json_fields": json_fields})
    if not (rules.children and change.key):
        return [change]
    of_children = {
        path: children.work_out(task, path, rules, batches, change) for path in rules.children
    }
    quarantined = sum(each.facts["rows_quarantined"] for each in (change, *of_children.values()))
    # The receipt has each child's facts apart, under its path.
    child_facts = {path: each.facts for path, each in of_children.items()}
    return [
        *(replace(each, facts={}) for each in of_children.values()),
        _with_facts(change, {"rows_quarantined": quarantined, "children": child_facts}),
    ]


def _with_facts(change: Change, facts: dict[str, Any]) -> Change:
    return replace(change, facts=change.facts | facts)


def _new_start(
    batches: Sequence[Batch], sources: Sequence[Batches], rules: Rules, table: Table
) -> int | None:
    """The position of the last batch that makes all earlier ones obsolete, if there is one."""
    complete = [place for place, batch in enumerate(batches) if batch.complete]
    if complete and len(sources) > 1:
        raise EtlError(
            f"{batches[complete[0]].path} is a complete read of its source, which says nothing of "
            f"the other sources of {table}. Load each source into a partition of its own."
        )
    starts = [place for place in complete if _starts_anew(batches[place], sources[0], rules, table)]
    return max(starts, default=None)


def _starts_anew(complete: Batch, source: Batches, rules: Rules, table: Table) -> bool:
    if not (rules.keep_history and complete.key):
        # A source with a key stores a complete batch only when its key or its columns are new.
        return bool(complete.key) or not rules.key
    # History goes on past new columns. But rows with another key are not versions of these.
    earlier_key = source[complete.number - 1].key if complete.number > 1 else ()
    has_new_key = earlier_key not in ((), complete.key)
    if has_new_key:
        log.warning(
            "The history in %s begins on %s, when its source's key changed from (%s).",
            *(table, complete.added_at.date(), ", ".join(earlier_key)),
        )
    return has_new_key


def _read(
    batches: Sequence[Batch], rules: Rules, follows: Receipt | None, scratch: Path
) -> tuple[NewRows, json_records.Fields | None]:
    """The typed rows of the batches. For an API's records, also the types of their fields."""
    earlier = follows.facts if follows else {}
    json_fields, are_stored = None, False
    # With no new batch, the table has its columns already.
    parts = reading.through_hook(batches, rules, scratch) if batches or not follows else None
    if parts is None and (records.are_records(batches) or "json_fields" in earlier):
        flat = json_records.of_batches(batches, earlier.get("json_fields"), rules.children, scratch)
        parts = json_records.typed(flat, rules.columns, rules.spelling, rules.children)
        json_fields = flat.stored_fields()
    elif parts is None:
        are_the_first = not earlier.get("totals", {}).get("rows_read")
        parts = reading.of_batches(batches, rules, scratch, are_the_first=are_the_first)
        are_stored = not rules.columns and [batch.path.suffix for batch in batches] == [".parquet"]
    by_file = {tables.label(batch.path): batch for batch in batches}
    received = {file: batch.added_at for file, batch in by_file.items()}
    new = NewRows(
        parts,
        list(by_file),
        batches,
        complete=[file for file, batch in by_file.items() if batch.complete],
        are_stored=are_stored,
        history=History(received) if rules.keep_history else None,
    )
    return new, json_fields
