"""Takes the rows that a task has handed over past the guards, and commits them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from etl.core import environment, observation, run
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.engine import lineage
from etl.engine.definition import TaskDefinition, label
from etl.engine.walk import Walk
from etl.stage.checks import allowed_shrinkage
from etl.storage import disk
from etl.storage.batches import Batches
from etl.storage.raw import Raw
from etl.warehouse import catalog, origin
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.prepared_load import Load, PreparedLoad, as_stored
from etl.warehouse.publishing import guards
from etl.warehouse.publishing.merge_log import MergeLog
from etl.warehouse.table import Table


@dataclass(frozen=True)
class Cleared:
    """A load that has passed the guards, and what to note in raw/ once it has committed."""

    table: Table
    prepared: PreparedLoad
    entry: catalog.Entry
    editions: Sequence[tuple[Raw, Receipt]]

    def note_committed(self) -> None:
        self.entry.save()
        if self.entry.partition:
            # The table may have had no partitions before it was dropped.
            replace(self.entry, partition={}).remove()
        for raw, receipt in self.editions:
            raw.note_loaded(self.table.key, receipt)


class Publisher:
    """For one build of one task."""

    def __init__(self, task: TaskDefinition, receipt: Receipt) -> None:
        self._task, self._receipt, self._walk = task, receipt, Walk.of_run()
        self._sources = lineage.raw_targets(task, self._walk)
        self._definition = lineage.definition(task, receipt, self._walk)
        self._logic = lineage.logic_digest(label(task), self._definition)
        self._starts_over = lineage.is_named_by("start_over", task, self._walk)

    def clear(self, table: Table, load: Load) -> Cleared:
        """Raises if the load would destroy rows. Changes no table, but for keeping a copy."""
        catalog.start(self._pipeline(table), table.name)
        current, listed = table.receipt(), catalog.entry_of(table)
        last = current or table.last_receipt()
        sources = list(self._sources)
        merges = MergeLog(table.in_production()) if load.is_accumulating else None
        if merges and environment.name():
            # Its table is production's merges so far, and then this one.
            merges.batches.prepare_own()
            merges.adopt(table.in_production().last_receipt(), load.scratch)
            load = merges.resolve(load, None)
        elif merges:
            if self._starts_over:
                merges.batches.set_aside()
            is_adopted = not self._starts_over and merges.adopt(last, load.scratch)
            load = merges.resolve(load, None if is_adopted or self._task.is_forced else current)
        prepared = load.prepared(self._receipt, table.warehouse)
        if load.current:
            prepared = prepared.with_stored(current=vars(load.current))
        # An environment's rows can all be built again, and production's stay.
        if load.mode == "replace" and not environment.name():
            replaced = table.warehouse.last_receipts(table.name) if load.is_whole else [last]
            self._guard_replacement(table, prepared, [r for r in replaced if r], bool(merges))
        self._guard_shrinkage(table, prepared, last, listed)
        if merges:
            merges.commit(load.scratch)
            sources.append(merges.batches)
        came_from = origin.describe(sources)
        if load.is_snapshot:
            came_from["batches"] = {}
        prepared = prepared.with_stored(origin=came_from, logic=self._logic, key=list(load.key))
        entry = self._entry(table, prepared)
        may_be_refused = table.values and not catalog.is_partitioned(entry.pipeline, table.name)
        if not (listed or may_be_refused):
            # Were it killed just after its commit, no later run would come to list it.
            replace(entry, built_at="", stored={}, definition={}, logic="").save()
        raws = (source for source in sources if isinstance(source, Raw))
        return Cleared(table, prepared, entry, [(raw, r) for raw in raws if (r := raw.receipt())])

    def confirm(self, table: Table) -> None:
        """Note that the table's rows are those of the present code too."""
        catalog.start(self._pipeline(table), table.name)
        listed = catalog.entry_of(table)
        if listed and listed.definition != self._definition:
            built_at = self._receipt.built_at.isoformat()
            replace(
                listed, definition=self._definition, logic=self._logic, built_at=built_at
            ).save()

    def _pipeline(self, table: Table) -> str:
        return table.warehouse.pipeline or self._task.pipeline

    def _entry(self, table: Table, prepared: PreparedLoad) -> catalog.Entry:
        return catalog.Entry(
            self._pipeline(table),
            table.name,
            as_stored(table.values),
            self._receipt.builder,
            self._receipt.built_at.isoformat(),
            {k: v for k, v in prepared.receipt.stored.items() if k in ("contents", "current")},
            self._definition,
            self._logic,
        )

    def _guard_replacement(
        self, table: Table, prepared: PreparedLoad, replaced: list[Receipt], is_kept: bool
    ) -> None:
        if self._starts_over and replaced:
            keep_copy(table)
        else:
            family = self._task.task_family
            batches = [source for source in self._sources if isinstance(source, Batches)]
            others = [r for r in replaced if r.stored["partition"] or not is_kept]
            if len(others) == 1 and origin.is_continued_by(others[0], batches):
                return
            guards.require_nothing_lost(family, table, prepared, others)
            if len(others) == 1:
                guards.require_same_batches(family, table, prepared, others[0], batches)

    def _guard_shrinkage(
        self,
        table: Table,
        prepared: PreparedLoad,
        last: Receipt | None,
        listed: catalog.Entry | None,
    ) -> None:
        # If the warehouse has lost the table, the list still knows what was published.
        stored = last.stored if last else listed.stored if listed else {}
        known = {stored.get("logic"), listed and listed.logic} - {None, ""}
        if not stored or self._starts_over:
            return
        if known and self._logic not in known and not (last and self._is_next_period(last)):
            return
        feeders = lineage.feeders(self._task, self._walk)
        reads_data = any(
            read["kind"] == "file" and not read["name"].endswith(".sql")
            for read in self._receipt.observed
        )
        if not (self._sources or reads_data or any(map(lineage.is_source, feeders))):
            return
        receipts = [
            self._receipt,
            *(r for t in feeders for r in self._walk.evaluate(t).receipts[:1]),
        ]
        results = (result for r in receipts if r for result in r.facts.get("checks", []))
        before = ContentSummary.current_in(stored) or ContentSummary(stored["rows"])
        after = prepared.load.current or prepared.contents
        if complaint := guards.shrinkage(before, after, allowed_shrinkage(results)):
            if not lineage.is_named_by("allow_shrink", self._task, self._walk):
                raise guards.refuse_shrinkage(self._task.task_family, table, complaint)
            log.info("allowed   %s: %s", table, complaint)

    def _is_next_period(self, last: Receipt) -> bool:
        """Whether the same code and settings loaded the table, for another date."""
        task, parameters = self._task, last.builder[2] if last.builder else {}
        others = (name for name in task.identity if not isinstance(getattr(task, name), date))
        return (
            last.recipe.task != label(task)
            and all(parameters.get(name) == task.identity[name] for name in others)
            and catalog.has_same_logic(last, self._definition)
        )


def commit(cleared: Sequence[Cleared]) -> int:
    """Returns the number of rows written."""
    written = 0
    with observation.untracked():
        for warehouse in dict.fromkeys(each.table.warehouse for each in cleared):
            together = [each for each in cleared if each.table.warehouse == warehouse]
            written += warehouse.commit([each.prepared for each in together])
            for each in together:
                each.note_committed()
                if each.prepared.load.is_whole:
                    _unlist_partitions(each.entry)
    return written


def keep_copy(table: Table) -> None:
    """Of the whole table, under a dated name. Once in a run."""
    copy = f"{table.name[:40]}_{run.started():%Y%m%d_%H%M%S}"
    with disk.lock(f"copy {copy}"):
        if copy not in table.warehouse.tables():
            table.warehouse.keep_copy(table.name, copy)
            log.info("kept      the rows of %s in %s", table.name, copy)


def _unlist_partitions(whole: catalog.Entry) -> None:
    for entry in catalog.entries(whole.pipeline, whole.name):
        if entry.partition:
            entry.remove()
