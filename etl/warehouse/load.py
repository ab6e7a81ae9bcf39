"""Tasks whose output is a table."""

import contextlib
import functools
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from luigi.task import flatten

from etl.core import duck, observation, run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.engine.definition import BuildInstead, TaskDefinition
from etl.sources import records, tables
from etl.sources.tables.columns import Declaration
from etl.stage.checked import CheckedTask
from etl.stage.rows import Rows
from etl.stage.staging import stage
from etl.storage.batches import Batch, Batches, current
from etl.storage.target import Target
from etl.warehouse import (
    by_file,
    declared,
    file_selection,
    json_records,
    new_rows,
    partitions,
    progress,
    publishing,
    reshaping,
)
from etl.warehouse.base import Warehouse
from etl.warehouse.change import Load, Mode
from etl.warehouse.children import Child as Child
from etl.warehouse.children import ChildLoad, declared_children
from etl.warehouse.declared import Change, NewRows
from etl.warehouse.portable import portable
from etl.warehouse.table import Table


class LoadTask(CheckedTask):
    """Keeps a table or a partition equal to the files or the batches that it requires.

    Override `build()` to load other rows. They are checked and committed once it has returned.
    """

    # The types of these columns. Others stay as they are, under snake_case names.
    columns: ClassVar[Declaration] = {}
    spelling: ClassVar[tables.Spelling | None] = None
    # The table has one row for each value of this column or these. By default, the source's key.
    primary_key: ClassVar[str | Sequence[str] | None] = None
    # Of a key's versions, the one with the greatest value here is kept. By default the last.
    newest_by: ClassVar[str | None] = None
    # Of an API's records: the path to a list in each, and the table that its elements go to.
    children: ClassVar[Mapping[str, str | Child]] = {}
    # What an own `build()` may do, so that a warehouse that cannot is refused before any work.
    modes: ClassVar[tuple[Mode, ...]] = ("replace",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Of the build under way: the receipt of the rows that it adds to, and what it hands over.
        self._follows: Receipt | None = None
        self._loads: dict[str, Load] = {}
        # The key that came with the batches, if the task has none of its own.
        self._source_key: list[str] = []

    # What a pipeline overrides

    def build(self) -> None:
        sources = self._sources()
        if all(isinstance(source, Batches) for source in sources):
            with progress.offering_to_skip(lambda: (b for s in sources for b in s.after())):
                self._apply_batches(sources)
        elif self._checks_rows():
            new = new_rows.of_files(sources, self.columns, self.spelling, self.scratch)
            self._apply(self._only_table(), new)
        else:
            for count in ("rows_read", "rows_quarantined"):
                if all(count in file.facts for file in sources):
                    self.record(**{count: sum(file.facts[count] for file in sources)})
            self.replace(Rows.parquet(*sources))

    def read_batches(self, batches: Sequence[Batch]) -> Rows | list[tables.Table] | None:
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

    # What a pipeline calls

    def table(self, name: str) -> Table:
        warehouse = Warehouse.of(self.pipeline)
        if lacking := [mode for mode in self.modes if mode not in warehouse.modes]:
            raise warehouse.cannot(lacking[-1], name)
        partitions.note_used(self.pipeline, name)
        return Table(warehouse, name)

    def replace(self, rows: Any, key: Sequence[str] = (), *, into: Table | None = None) -> None:
        """Make `rows` the whole output: an etl.Rows, a pandas DataFrame or an Arrow table.

        Give the `key` if later loads will merge. With several outputs, say `into` which.
        """
        self._hand_over("replace", into or self._only_table(), rows, key)

    def append(self, rows: Any) -> None:
        """Add the rows of the batches that `new_batches()` found the table to lack."""
        if self._follows is None:
            raise EtlError(
                f"{self.task_family} would add its rows again each time that it is rebuilt. "
                "Append only when new_batches() says that the table holds the earlier batches, "
                "or replace a partition."
            )
        self._hand_over("append", self._only_table(), rows)

    def merge(self, rows: Any, key: Sequence[str] = (), deletions: Any = None) -> None:
        """Remove the keys in `deletions`, then put each row in the place of any with its key."""
        self._hand_over("merge", self._only_table(), rows, key, deletions)

    def matching(self, keys: Any) -> Rows:
        """The output's present rows for these keys, to work out what a merge should write."""
        table = self._only_table()
        return table.warehouse.matching(table.name, self._rows(keys), self.scratch, table.values)

    def new_batches(self, *sources: Batches) -> tuple[list[list[Batch]], bool]:
        """The batches to apply from each source, and whether the table holds the earlier ones.

        If it does, append or merge. If not, these are all the batches: replace. That is so at
        first, after a change to the code, a setting, another input or the raw layer, and when a
        folder's file was corrected. Only its last version is listed then.
        """
        pending = self._pending(sources)
        if self._follows and any(batch.replaces for batches in pending for batch in batches):
            pending = self._batches_after(None, sources)
        return list(map(current, pending)), self._follows is not None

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
        if not self.primary_key and (key := new_rows.source_key(sources, self.columns)):
            self._source_key = key
            self.record(source_key=key)
        has_same_key = follows and follows.facts.get("source_key", []) == self._source_key
        can_merge = has_same_key and "merge" in table.warehouse.modes
        apply = self._apply_in_order
        if any(source.are_files() for source in sources):
            apply = functools.partial(self._apply_files, sources)
        with contextlib.suppress(declared.MustRebuild):
            if follows and can_merge and self._come_last(pending, follows):
                return apply(table, pending)
        # It may be a child table that has to be rebuilt, after its parents were handed over.
        self._loads.clear()
        self.quarantine.draft.unlink(missing_ok=True)
        return apply(table, self._batches_after(None, sources) if follows else pending)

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
        rules = declared.Rules(self.checks, self._primary_key(), self.newest_by)
        reading = by_file.Reading(
            self.columns, self.spelling, self._own_rows, self.combine_versions
        )
        change = by_file.work_out(self, table, sources, reading, rules, self._follows)
        self._queue_change(table, change, self._follows)

    def _own_rows(self, batches: Sequence[Batch]) -> list[tables.Table] | None:
        """What `read_batches()` gives, typed."""
        own = self.read_batches(batches)
        if own is None or isinstance(own, list):
            return own
        read = new_rows.of_batch_rows(self._rows(own), batches, self.scratch)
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
            # A source with a key stores a complete batch only when its key or columns are new.
            if starts := [batch for batch in complete if batch.key or not self._primary_key()]:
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
            typed = new_rows.of_batches(
                batches, self.columns, self.spelling, self.scratch, are_the_first=is_empty
            )
            are_stored = not self.columns and [b.path.suffix for b in batches] == [".parquet"]
        files, whole = (
            [tables.label(batch.path) for batch in some] for some in (batches, complete)
        )
        combine = functools.partial(self.combine_versions, batches=batches)
        new = NewRows(
            typed, files, whole, are_batches=True, combine_versions=combine, are_stored=are_stored
        )
        change = self._apply(table, new, self._follows)
        if change and change.key and "json_fields" in self.facts:
            self._apply_children(batches, change)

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

    def _apply(self, table: Table, new: NewRows, follows: Receipt | None = None) -> Change | None:
        """Check the rows, and make them the table's or, if it `follows`, add them to it."""
        key = self._primary_key()
        if not (key or new.are_batches):
            published = table.last_receipt()
            before = published.stored["rows"] if published else None
            self._queue("replace", table, stage(self, new.tables, self.checks, before=before))
            return None
        rules = declared.Rules(self.checks, key, self.newest_by)
        change = declared.work_out(self, table, new, rules, follows)
        is_snapshot = not key and bool(new.files) and new.files[-1] in new.complete
        self._queue_change(table, change, follows, is_snapshot=is_snapshot)
        return change

    def _queue_change(
        self, table: Table, change: Change, follows: Receipt | None, *, is_snapshot: bool = False
    ) -> None:
        self.record(**change.facts)
        key = self._primary_key()
        mode: Mode = "replace" if not follows else "merge" if key else "append"
        self._queue(mode, table, change.rows, key, change.removed)
        load = self._loads[table.key]
        self._loads[table.key] = replace(load, removed=load.deletions, is_snapshot=is_snapshot)

    def _primary_key(self) -> list[str]:
        key = self.primary_key or self._source_key
        if self.newest_by and not key:
            raise EtlError(f"{self.task_family} has a newest_by, and so needs a primary_key.")
        return [key] if isinstance(key, str) else list(key)

    # Handing rows to the engine

    def _pending(self, sources: Sequence[Batches]) -> list[list[Batch]]:
        with observation.untracked():
            follows = progress.receipt_to_follow(self, sources)
        return self._batches_after(follows, sources)

    def _batches_after(
        self, follows: Receipt | None, sources: Sequence[Batches]
    ) -> list[list[Batch]]:
        self._follows = follows
        self._build.inherited = follows.observed if follows else []
        pending, reached = progress.pending(sources, follows.facts["batches"] if follows else {})
        self.record(batches=reached)
        return pending

    def _hand_over(
        self, mode: Mode, table: Table, rows: Any, key: Sequence[str] = (), deletions: Any = None
    ) -> None:
        rows, key = self._rows(rows), [key] if isinstance(key, str) else key
        gone = None if deletions is None else self._rows(deletions)
        if mode == "merge" and self.newest_by:
            raise EtlError(
                f"{self.task_family} has a newest_by, and merge() puts in every row that it is "
                "given, older or not. Leave out build(), and require batches; or leave out "
                "newest_by, and compare the rows with self.matching(keys)."
            )
        applies_batches = "batches" in self.facts
        if mode == "merge" and applies_batches and not self._follows:
            # These are all the batches. What else the table holds is not made from them.
            mode, gone = "replace", None
        key = key or self._primary_key()
        if not self._declares_rules() or self._build.has_staged:
            self._queue(mode, table, rows, key, gone)
        elif mode == "replace":
            self._apply(table, new_rows.of_rows(rows, self.columns, self.spelling, self.scratch))
        else:
            # Only the declared load knows the whole table. These checks see the new rows alone.
            new = new_rows.of_rows(rows, self.columns, self.spelling, self.scratch)
            good = stage(self, new.tables, self.checks, accumulate=self._follows is not None)
            self._queue(mode, table, good, key, gone)
        is_accumulating = not applies_batches and "merge" in (mode, *self.modes)
        load = self._loads[table.key]
        self._loads[table.key] = replace(load, key=key, is_accumulating=is_accumulating)

    def _queue(
        self,
        mode: Mode,
        table: Table,
        rows: Rows,
        key: Sequence[str] = (),
        deletions: Rows | None = None,
    ) -> None:
        if table.place not in {target.place for target in self._tables()}:
            raise EtlError(f"{self.task_family} loads {table}, which is not among its outputs.")
        if table.key in self._loads:
            raise EtlError(f"{self.task_family} loads {table} twice. Use one load, with UNION ALL.")
        # A query's files may be gone by the time of the commit, and a key takes several passes.
        if not (rows.is_stored or (rows.count is not None and not key)):
            rows = self._stored(rows)
        self._loads[table.key] = Load(
            mode,
            table.name,
            rows,
            self.scratch,
            table.values,
            key,
            deletions and self._stored(deletions),
            follows=None if mode == "replace" else self._follows,
        )

    def _stored(self, rows: Rows) -> Rows:
        with duck.connect(self.scratch, shared=True) as engine:
            return portable(rows, engine).stored(engine, self.scratch)

    def _rows(self, rows: Any) -> Rows:
        return rows if isinstance(rows, Rows) else Rows.arrow(rows, self.scratch)

    def _only_table(self) -> Table:
        outputs = [target for target in flatten(self.output()) if isinstance(target, Table)]
        if len(outputs) != 1:
            raise EtlError(
                f"{self.task_family} has {len(outputs)} tables as its output. Return one from "
                "output(), as self.table(name), or call replace(rows, into=table) for each."
            )
        return outputs[0]

    # The engine's side

    def _targets(self) -> list[Target]:
        own = super()._targets()
        return [*own, *map(self._child_table, declared_children(self.children).values())]

    def _declares_rules(self) -> bool:
        return bool(self.checks or self.columns or self.primary_key or self.newest_by)

    def _checks_rows(self) -> bool:
        if self._declares_rules():
            return True
        if type(self).build is not LoadTask.build:
            return False
        # `expand()` cannot be called before the required tasks have run.
        if type(self).expand is not LoadTask.expand:
            return True
        sources = self._sources()
        return not (sources and all(map(new_rows.is_staged, sources)))

    def _compute(self) -> None:
        self._follows, self._loads, self._source_key = None, {}, []
        super()._compute()
        if self.children and "children" not in self.facts:
            raise EtlError(
                f"{self.task_family} has children. So it needs a primary_key, has to require an "
                "etl.ApiFetch, and can have no build() or read_batches()."
            )
        for table in self._tables():
            if table.key not in self._loads:
                raise EtlError(
                    f"build() did not load {table}. Call replace(), append() or merge()."
                )

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        cleared = self._cleared(receipt)
        if reshaped := [each.table for each in cleared if reshaping.has_other_columns(each)]:
            raise BuildInstead(lambda: reshaping.rebuild(self, reshaped, _for_reshaping))
        written = publishing.commit(cleared)
        self._publish_files(receipt)
        self.record(rows_loaded=written)

    def _cleared(self, receipt: Receipt) -> list[publishing.Cleared]:
        publisher = publishing.Publisher(self, receipt)
        return [publisher.clear(table, self._loads[table.key]) for table in self._tables()]

    def _publish_files(self, receipt: Receipt) -> None:
        super()._publish([t for t in self._targets() if not isinstance(t, Table)], receipt)

    def _confirm(self, receipt: Receipt) -> None:
        publisher = publishing.Publisher(self, receipt)
        for table in self._tables():
            publisher.confirm(table)

    def _left_out(self, receipt: Receipt) -> list[str]:
        return file_selection.left_out(receipt.facts.get("refused", []))

    def _unfinished(self, receipt: Receipt) -> str | None:
        is_due = receipt.built_at < run.started() and self._left_out(receipt)
        return "a bad file was left out" if is_due else None

    def _tables(self) -> list[Table]:
        return [target for target in self._targets() if isinstance(target, Table)]


def _for_reshaping(task: TaskDefinition, receipt: Receipt) -> list[publishing.Cleared]:
    assert isinstance(task, LoadTask)
    cleared = task._cleared(receipt)
    task._publish_files(receipt)
    return cleared
