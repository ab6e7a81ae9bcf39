"""The declared load: a table that equals the files or the batches that its task requires."""

import contextlib
import functools
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from luigi.task import flatten

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources import records, tables
from etl.sources.rows import Rows
from etl.stage.checks import Check
from etl.storage.batches import Batch, Batches
from etl.storage.target import Target
from etl.warehouse.loads import (
    changes,
    file_selection,
    folder_files,
    json_records,
    progress,
    reading,
)
from etl.warehouse.loads.changes import Change, NewRows
from etl.warehouse.loads.children import Child as Child
from etl.warehouse.loads.children import ChildLoad, declared_children
from etl.warehouse.loads.history import History
from etl.warehouse.loads.rows_task import RowsTask
from etl.warehouse.prepared_load import Mode
from etl.warehouse.table import Table


class LoadTask(RowsTask):
    """Keeps a table or a partition equal to the files or the batches that it requires.

    Override `build()` to load other rows. They are checked and committed once it has returned.
    """

    # Of an API's records: the path to a list in each, and the table that its elements go to.
    children: ClassVar[Mapping[str, str | Child]] = {}
    # Keep a row for each version of a key, with `valid_from` and `valid_to` (NULL while current).
    keep_history: ClassVar[bool] = False

    # What a pipeline overrides

    def build(self) -> None:
        sources = self._sources()
        if all(isinstance(source, Batches) for source in sources):
            with progress.offering_to_skip(lambda: (b for s in sources for b in s.after())):
                self._apply_batches(sources)
        elif self._checks_rows():
            new = reading.of_files(sources, self.columns, self.spelling, self.scratch)
            self._apply(self._only_table(), new)
        else:
            for count in ("rows_read", "rows_quarantined"):
                if all(count in file.facts for file in sources):
                    self.record(**{count: sum(file.facts[count] for file in sources)})
            self.replace(Rows.parquet(*sources))

    def read_batches(self, batches: Sequence[Batch]) -> Rows | list[tables.FileRows] | None:
        """The rows of batches that are not CSV, JSON or Parquet tables as they stand.

        Give each row's batch as its path in `_file`, and optionally its place as `_row`.
        Or give tables that are typed already, whose `_file` is the batch's `tables.label()`.
        """
        return None

    def combine_versions(self, versions: Rows, batches: Sequence[Batch]) -> Rows | None:
        """One row for each key of `versions`, with the same columns. By default the newest.

        They are the good rows of the new `batches`, in the order of `_arrival` and `_row`, and
        before those the table's own row for the key, whose `_file` is NULL.
        """
        return None

    # The declared load

    def _sources(self) -> list[Any]:
        with observation.untracked():
            given = self.reads()
            if given is None:
                given = [self.input(), [task.output() for task in flatten(self.expand())]]
        # A required table only has to come first.
        sources = [target for target in flatten(given) if not isinstance(target, Table)]
        are_batches = [isinstance(source, Batches) for source in sources]
        are_files = all(hasattr(type(s), "path") or "path" in vars(s) for s in sources)
        if not (all(are_batches) or are_files) or not (sources or self.reads() is not None):
            raise EtlError(
                f"{self.task_family} has no build(), and so has to require either files or batches."
            )
        return sources

    def _apply_batches(self, sources: list[Batches]) -> None:
        pending = self._pending(sources)
        table, follows = self._only_table(), self._follows
        if not self.primary_key and (key := reading.source_key(sources, self.columns)):
            self._source_key = key
            self.record(source_key=key)
        if self.primary_key and type(self).read_batches is LoadTask.read_batches:
            own = self._primary_key()
            reading.require_sources_key(self.task_family, own, sources, self.columns, table)
        if self.keep_history and not self._primary_key():
            raise EtlError(f"{self.task_family} has keep_history, and so needs a primary_key.")
        has_same_key = follows and follows.facts.get("source_key", []) == self._source_key
        can_merge = has_same_key and "merge" in table.warehouse.modes
        apply = self._apply_in_order
        if any(source.are_files() for source in sources):
            apply = functools.partial(self._apply_files, sources)
        with contextlib.suppress(changes.MustRebuild):
            if follows and can_merge and self._come_last(pending, follows):
                return apply(table, pending)
        # It may be a child table that has to be rebuilt, after its parents were handed over.
        self._loads.clear()
        self.quarantine.draft.unlink(missing_ok=True)
        return apply(table, self._batches_after(None, sources) if follows else pending)

    def _only_checked(self) -> list[str]:
        hooks = ("build", "read_batches", "combine_versions")
        if any(getattr(type(self), hook) is not getattr(LoadTask, hook) for hook in hooks):
            return []
        is_sifted = any(check.action == "quarantine" for check in self._references())
        return [] if is_sifted else self._parents()

    def _references(self) -> list[Check]:
        own = (
            check for child in declared_children(self.children).values() for check in child.checks
        )
        return [*super()._references(), *(check for check in own if check.parent)]

    def _come_last(self, pending: list[list[Batch]], follows: Receipt) -> bool:
        """Whether these batches of several sources are all later than those in the table."""
        firsts = [batches[0].added_at.isoformat() for batches in pending if batches]
        return len(pending) == 1 or all(at > follows.facts.get("last_added", "") for at in firsts)

    def _in_order(self, pending: list[list[Batch]]) -> list[Batch]:
        batches = list(heapq.merge(*pending, key=lambda batch: batch.added_at))
        earlier = self._follows.facts.get("last_added", "") if self._follows else ""
        self.record(last_added=max([earlier, *(batch.added_at.isoformat() for batch in batches)]))
        return batches

    def _apply_files(self, sources: list[Batches], table: Table, new: list[list[Batch]]) -> None:
        self._in_order(new)
        rules = changes.Rules(self.checks, self._primary_key(), self.newest_by)
        given = folder_files.Reading(
            self.columns, self.spelling, self._own_rows, self.combine_versions, self.keep_history
        )
        change = folder_files.work_out(self, table, sources, given, rules, self._follows)
        self._queue_change(table, change, self._follows)

    def _own_rows(self, batches: Sequence[Batch]) -> list[tables.FileRows] | None:
        """What `read_batches()` gives, typed."""
        own = self.read_batches(batches)
        if own is None or isinstance(own, list):
            return own
        read = reading.of_batch_rows(self._rows(own), batches, self.scratch)
        return [read.typed(self.columns, self.spelling) if self.columns else read]

    def _apply_in_order(self, table: Table, pending: list[list[Batch]]) -> None:
        batches = self._in_order(pending)
        earlier = self._follows.facts if self._follows else {}
        if complete := [batch for batch in batches if batch.complete]:
            if len(pending) > 1:
                raise EtlError(
                    f"{complete[0].path} is a complete read of its source, which says nothing of "
                    f"the other sources of {table}. Load each source into a partition of its own."
                )
            if starts := [batch for batch in complete if self._starts_again(batch)]:
                batches, earlier, self._follows = batches[batches.index(starts[-1]) :], {}, None
                complete = [batch for batch in batches if batch.complete]
        # With no new batch, the table has the columns already.
        typed = self._own_rows(batches) if batches or not self._follows else None
        are_stored = False
        if typed is None and (records.are_records(batches) or "json_fields" in earlier):
            known = earlier.get("json_fields")
            flat = json_records.of_batches(batches, known, self.children, self.scratch)
            typed = json_records.typed(flat, self.columns, self.spelling, self.children)
            self.record(json_fields=flat.stored_fields())
        elif typed is None:
            is_empty = not earlier.get("totals", {}).get("rows_read")
            typed = reading.of_batches(
                batches,
                self.columns,
                self.spelling,
                self.scratch,
                are_the_first=is_empty,
                columns_may_change=self.keep_history and any(batch.key for batch in batches),
            )
            are_stored = not self.columns and [b.path.suffix for b in batches] == [".parquet"]
        files, whole = (
            [tables.label(batch.path) for batch in some] for some in (batches, complete)
        )
        combine = functools.partial(self.combine_versions, batches=batches)
        new = NewRows(
            typed, files, whole, are_batches=True, combine_versions=combine, are_stored=are_stored
        )
        if self.keep_history:
            received = {file: batch.added_at for file, batch in zip(files, batches, strict=True)}
            new = replace(new, history=History(received))
        change = self._apply(table, new, self._follows)
        if change and change.key and "json_fields" in self.facts:
            self._apply_children(batches, change)

    def _starts_again(self, complete: Batch) -> bool:
        """Whether the table is to be made without the batches before this one."""
        if not (self.keep_history and complete.key):
            # A source with a key stores a complete batch only when its key or columns are new.
            return bool(complete.key) or not self._primary_key()
        # History goes on past new columns. Rows with another key are not versions of these.
        [source] = self._sources()
        earlier = source[complete.number - 1].key if complete.number > 1 else ()
        if has_new_key := earlier not in ((), complete.key):
            log.warning(
                "The history in %s begins on %s, when its source's key changed from (%s).",
                *(self._only_table(), complete.added_at.date(), ", ".join(earlier)),
            )
        return has_new_key

    def _apply_children(self, batches: Sequence[Batch], parents: Change) -> None:
        facts = {}
        for path, child in declared_children(self.children).items():
            table = self._child_table(child)
            follows = self._follows and table.receipt()
            own = follows and replace(follows, facts=follows.facts["children"][path])
            child_load = ChildLoad(self, path, child, table, self.spelling, own)
            change = child_load.work_out(batches, parents)
            mode: Mode = "merge" if follows else "replace"
            self._queue(mode, table, change.rows, change.key, change.removed)
            load = self._loads[table.key]
            self._loads[table.key] = replace(load, removed=load.deletions, follows=follows)
            facts[path] = change.facts
            self.facts["rows_quarantined"] += change.facts["rows_quarantined"]
        if facts:
            self.record(children=facts)

    def _child_table(self, child: Child) -> Table:
        return self.table(child.table).partition(**self._only_table().values)

    # The engine's side

    def _compute(self) -> None:
        if self.keep_history:
            self._require_plain_batches()
        super()._compute()

    def _require_plain_batches(self) -> None:
        for hook in ("build", "combine_versions"):
            if getattr(type(self), hook) is not getattr(LoadTask, hook):
                raise EtlError(
                    f"{self.task_family} has keep_history, so it can have no {hook}(). Keep the "
                    "history of the rows as they come, and compute the rest in a model."
                )
        if not all(isinstance(source, Batches) for source in self._sources()):
            raise EtlError(
                f"{self.task_family} has keep_history, and requires a file, which holds only the "
                "present. Require an ApiFetch or a DatabaseFetch, or a fetch that stores each "
                "file with self.batches(name).add({}, complete=True)."
            )

    def _targets(self) -> list[Target]:
        own = super()._targets()
        return [*own, *map(self._child_table, declared_children(self.children).values())]

    def _checks_rows(self) -> bool:
        if self._declares_rules():
            return True
        if type(self).build is not LoadTask.build:
            return False
        # `expand()` cannot be called before the required tasks have run.
        if type(self).expand is not LoadTask.expand:
            return True
        sources = self._sources()
        return not (sources and all(map(reading.is_staged, sources)))

    def _rejected_inputs(self, receipt: Receipt) -> list[str]:
        return file_selection.left_out(receipt.facts.get("refused", []))

    def _unfinished(self, receipt: Receipt) -> str | None:
        is_due = receipt.built_at < run.started() and self._rejected_inputs(receipt)
        return "a bad file was left out" if is_due else None

    def _require_all_loaded(self) -> None:
        if self.children and "children" not in self.facts:
            raise EtlError(
                f"{self.task_family} has children. So it needs a primary_key, has to require an "
                "etl.ApiFetch, and can have no build() or read_batches()."
            )
        super()._require_all_loaded()
