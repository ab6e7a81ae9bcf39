"""Applies batches to the typed table."""

from collections import Counter

import etl
from etl.sfgov import batches, checks, merge
from etl.sfgov.columns import Plan
from etl.sfgov.settings import Dataset
from etl.sfgov.state import State
from etl.stage.checks import QUARANTINED_SHARE


class CheckedLoad(etl.StageTask, etl.LoadTask):
    modes = ("replace", "merge")


def replace_with_last(task: CheckedLoad, raw: etl.Batches, plan: Plan, dataset: Dataset) -> None:
    """A dataset with no key is its latest batch."""
    last = raw[raw.count()]
    if not State.of(last).whole:
        raise etl.EtlError(
            f"The last batch in {raw} holds changes by key. Restore the key setting."
        )
    [text] = batches.read([last], task.scratch)
    table = text.parsed().typed(plan, dataset)
    staged = task.stage(table, checks=checks.on_load(plan, dataset, rebuilds=True))
    _record_totals(task, deletions=0, continues=False)
    task.replace(staged)


def merge_batches(task: CheckedLoad, raw: etl.Batches, plan: Plan, dataset: Dataset) -> None:
    (new,), continues = task.new_batches(raw)
    states = {batch.number: State.of(batch) for batch in new}
    texts = [text.parsed() for text in batches.read(new, task.scratch)]
    staged = task.stage(
        [text.typed(plan, dataset) for text in texts or [batches.nothing(task.scratch)]],
        checks=checks.on_load(plan, dataset, rebuilds=not continues),
        to=task.scratch / "typed.parquet",
        accumulate=continues,
        positions=True,
    )
    deleted = sum(state.deletions for state in states.values())
    _record_totals(task, deleted, continues=continues)

    deletions = None
    if deleted:
        keys = (
            t.typed(plan, dataset, plan.key, deleted=True) for t in texts if not t.state.imported
        )
        deletions = _numbered(" UNION ALL ".join(table.good for table in keys))
    present = task.matching(etl.Rows(merge.keys_of(staged.sql, plan.key))) if continues else None
    rows = merge.merged(
        _numbered(staged.sql),
        present.sql if present else None,
        deletions,
        columns=[*plan.columns],
        key=plan.key,
        updated=plan.updated,
        groups=[_group(plan, group, states) for group in plan.groups],
    )
    if continues:
        gone = etl.Rows(merge.keys_of(deletions, plan.key)) if deletions else None
        task.merge(etl.Rows(rows), plan.key, gone)
    else:
        task.replace(etl.Rows(rows), plan.key)


def _numbered(rows: str) -> str:
    return f"SELECT * EXCLUDE (_file), {batches.NUMBER} AS _batch FROM ({rows})"


def _group(plan: Plan, columns: list[str], states: dict[int, State]) -> merge.Group:
    if columns is plan.groups[0]:
        return merge.Group(columns)
    field = plan.columns[columns[0]].field
    # An extract has every field that the portal ever had: one that it has dropped is empty.
    lacking = [
        number
        for number, state in states.items()
        if field not in (state.fields if state.imported else plan.served)
    ]
    return merge.Group(columns, lacking, f"_{columns[0]}_as_of" if plan.updated else None)


def _record_totals(task: CheckedLoad, deletions: int, *, continues: bool) -> None:
    """The counts over all the batches in the table, which commit with it."""
    before = task.output().facts.get("totals", {}) if continues else {}
    failed = Counter({result["check"]: result["failed"] for result in before.get("checks", [])})
    counts = {
        "rows_read": task.facts["rows_read"],
        "rows_quarantined": task.facts["rows_quarantined"],
        "rows_deleted": deletions,
    }
    totals = {name: count + before.get(name, 0) for name, count in counts.items()}
    totals["checks"] = []
    for result in task.facts["checks"]:
        total = result["failed"] + failed[result["check"]]
        if not result["check"].startswith(QUARANTINED_SHARE):
            passed = result["passed"] and not total
            totals["checks"].append(result | {"failed": total, "passed": passed})
    task.record(totals=totals)
