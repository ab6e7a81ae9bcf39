"""Takes the rows that a task has handed over past the guards, and commits them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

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
from etl.warehouse import origin, partition_list
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.prepared_load import Load, PreparedLoad, as_stored
from etl.warehouse.publishing import guards
from etl.warehouse.publishing.merge_log import MergeLog
from etl.warehouse.table import Table


@dataclass(frozen=True)
class Approved:
    """A load that has passed the guards, and what to note in raw/ once it has committed."""

    table: Table
    prepared: PreparedLoad
    entry: partition_list.Entry
    editions: Sequence[tuple[Raw, Receipt]]

    def note_committed(self) -> None:
        self.entry.save()
        if self.entry.partition:
            # The table may have had no partitions before it was dropped.
            replace(self.entry, partition={}).remove()
        for raw, receipt in self.editions:
            raw.note_loaded(self.table.key, receipt)


class Publisher:
    """Decides whether the loads of one build may be committed."""

    def __init__(self, task: TaskDefinition, receipt: Receipt) -> None:
        self._task, self._receipt, self._walk = task, receipt, Walk.of_run()
        self._sources = lineage.raw_targets(task, self._walk)
        self._definition = lineage.definition(task, receipt, self._walk)
        self._logic = lineage.logic_digest(label(task), self._definition)
        self._starts_over = lineage.is_named_by("start_over", task, self._walk)

    def approve(self, table: Table, load: Load) -> Approved:
        """Raise if the load would destroy rows. The table itself is not changed yet."""
        partition_list.start(self._pipeline(table), table.name)
        current, listed = table.receipt(), partition_list.entry_of(table)
        last = current or table.last_receipt()
        merge_log = MergeLog(table.in_production()) if load.is_accumulating else None
        if merge_log:
            load = self._with_earlier_merges(merge_log, table, load, current, last)
        prepared = load.prepared(self._receipt, table.warehouse)
        if load.current:
            prepared = prepared.with_stored(current=vars(load.current))

        # An environment's rows can all be built again, and production's stay.
        if load.mode == "replace" and not environment.name():
            self._guard_replacement(table, prepared, last, has_merge_log=bool(merge_log))
        self._guard_shrinkage(table, prepared, last, listed)

        sources = list(self._sources)
        if merge_log:
            merge_log.commit(load.scratch)
            sources.append(merge_log.batches)
        came_from = origin.describe(sources)
        if load.is_snapshot:
            came_from["batches"] = {}
        prepared = prepared.with_stored(origin=came_from, logic=self._logic, key=list(load.key))
        entry = self._entry(table, prepared)
        may_be_refused = table.values and not partition_list.is_partitioned(
            entry.pipeline, table.name
        )
        if not (listed or may_be_refused):
            # List it now: after a kill just past the commit, no later run would.
            replace(entry, built_at="", stored={}, definition={}, logic="").save()
        raws = (source for source in sources if isinstance(source, Raw))
        return Approved(table, prepared, entry, [(raw, r) for raw in raws if (r := raw.receipt())])

    def confirm(self, table: Table) -> None:
        """Note that the table's rows are also those that the present code would give."""
        partition_list.start(self._pipeline(table), table.name)
        listed = partition_list.entry_of(table)
        if listed and listed.definition != self._definition:
            built_at = self._receipt.built_at.isoformat()
            replace(
                listed, definition=self._definition, logic=self._logic, built_at=built_at
            ).save()

    def _pipeline(self, table: Table) -> str:
        return table.warehouse.pipeline or self._task.pipeline

    def _entry(self, table: Table, prepared: PreparedLoad) -> partition_list.Entry:
        return partition_list.Entry(
            self._pipeline(table),
            table.name,
            as_stored(table.values),
            self._receipt.builder,
            self._receipt.built_at.isoformat(),
            {k: v for k, v in prepared.receipt.stored.items() if k in ("contents", "current")},
            self._definition,
            self._logic,
            partition_list.files_in(self._receipt),
        )

    def _with_earlier_merges(
        self,
        merge_log: MergeLog,
        table: Table,
        load: Load,
        current: Receipt | None,
        last: Receipt | None,
    ) -> Load:
        if environment.name():
            # An environment's table is production's merges so far, and then this one.
            merge_log.batches.prepare_own()
            merge_log.adopt(table.in_production().last_receipt(), load.scratch)
            return merge_log.resolve(load, None)
        if self._starts_over:
            merge_log.batches.set_aside()
        is_adopted = not self._starts_over and merge_log.adopt(last, load.scratch)
        return merge_log.resolve(load, None if is_adopted or self._task.is_forced else current)

    def _guard_replacement(
        self, table: Table, prepared: PreparedLoad, last: Receipt | None, *, has_merge_log: bool
    ) -> None:
        receipts = table.warehouse.last_receipts(table.name) if prepared.load.is_whole else [last]
        replaced = [receipt for receipt in receipts if receipt]
        if self._starts_over and replaced:
            keep_copy(table)
            return
        # The merge log has the rows of an unpartitioned table by now.
        at_risk = [r for r in replaced if r.stored["partition"] or not has_merge_log]
        batches = [source for source in self._sources if isinstance(source, Batches)]
        guards.require_nothing_lost(self._task.task_family, table, prepared, at_risk, batches)

    def _guard_shrinkage(
        self,
        table: Table,
        prepared: PreparedLoad,
        last: Receipt | None,
        listed: partition_list.Entry | None,
    ) -> None:
        """Refuse a sharp drop in rows that comes from the data, and not from an edit."""
        # If the warehouse has lost the table, the list still knows what was published.
        published = last or listed
        if not (published and published.stored) or self._starts_over:
            return
        known = {published.stored.get("logic"), listed and listed.logic} - {None, ""}
        is_edited = known and self._logic not in known and not (last and self._is_next_period(last))
        if is_edited or not self._reads_outside_data():
            return
        before = ContentSummary.current_in(published.stored)
        before = before or ContentSummary(published.stored["rows"])
        after = prepared.load.current or prepared.contents
        if complaint := guards.shrinkage(before, after, allowed_shrinkage(self._check_results())):
            if not lineage.is_named_by("allow_shrink", self._task, self._walk):
                raise guards.refuse_shrinkage(self._task.task_family, table, complaint)
            log.info("allowed   %s: %s", table, complaint)

    def _reads_outside_data(self) -> bool:
        """False for a table that is made only from other tables, which have their own guard."""
        reads_a_file = any(
            read["kind"] == "file" and not read["name"].endswith(".sql")
            for read in self._receipt.observed
        )
        feeders = lineage.feeders(self._task, self._walk)
        return bool(self._sources) or reads_a_file or any(map(lineage.is_source, feeders))

    def _check_results(self) -> list[dict[str, Any]]:
        """The results of the task's own checks, and of those on the files that it loads."""
        receipts = [self._receipt]
        for task in lineage.feeders(self._task, self._walk):
            receipts += filter(None, self._walk.evaluate(task).receipts[:1])
        return [result for receipt in receipts for result in receipt.facts.get("checks", [])]

    def _is_next_period(self, last: Receipt) -> bool:
        """Whether the same code and settings loaded the table, for another date."""
        task, parameters = self._task, last.builder[2] if last.builder else {}
        others = (name for name in task.identity if not isinstance(getattr(task, name), date))
        return (
            last.recipe.task != label(task)
            and all(parameters.get(name) == task.identity[name] for name in others)
            and partition_list.has_same_logic(last, self._definition)
        )


def commit(approved: Sequence[Approved]) -> int:
    """Commit the loads of each warehouse together, and return the number of rows written."""
    written = 0
    with observation.untracked():
        for warehouse in dict.fromkeys(each.table.warehouse for each in approved):
            together = [each for each in approved if each.table.warehouse == warehouse]
            written += warehouse.commit([each.prepared for each in together])
            for each in together:
                each.note_committed()
                if each.prepared.load.is_whole:
                    _unlist_partitions(each.entry)
    return written


def keep_copy(table: Table) -> None:
    """Copy the whole table to a dated name, once in a run."""
    copy = f"{table.name[:40]}_{run.started():%Y%m%d_%H%M%S}"
    with disk.lock(f"copy {copy}"):
        if copy not in table.warehouse.tables():
            table.warehouse.keep_copy(table.name, copy)
            log.info("kept      the rows of %s in %s", table.name, copy)


def _unlist_partitions(whole: partition_list.Entry) -> None:
    for entry in partition_list.entries(whole.pipeline, whole.name):
        if entry.partition:
            entry.remove()
