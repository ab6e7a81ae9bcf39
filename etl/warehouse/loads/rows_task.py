"""How a task hands its rows to the engine, which checks and commits them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from etl.core import duck, observation
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows
from etl.sources.tables.columns import Declaration
from etl.stage.staging import stage
from etl.storage.batches import Batch, Batches, current
from etl.warehouse.loads import changes, history, progress, reading
from etl.warehouse.loads.changes import Change, NewRows
from etl.warehouse.portable import portable
from etl.warehouse.prepared_load import Load, Mode
from etl.warehouse.table import Table
from etl.warehouse.table_task import TableTask


class RowsTask(TableTask):
    """The half of `LoadTask` that takes rows. The other half works them out from a declaration."""

    # The types of these columns. Others stay as they are, under snake_case names.
    columns: ClassVar[Declaration] = {}
    spelling: ClassVar[tables.Spelling | None] = None
    # Of a key's versions, the one with the greatest value here is kept. By default the last.
    newest_by: ClassVar[str | None] = None
    # What an own `build()` may do, so that a warehouse that cannot is refused before any work.
    modes: ClassVar[tuple[Mode, ...]] = ("replace",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Of the build under way: the receipt of the rows that it adds to.
        self._follows: Receipt | None = None
        # The key that came with the batches, if the task has none of its own.
        self._source_key: list[str] = []

    # What a pipeline calls

    def table(self, name: str) -> Table:
        table = super().table(name)
        if lacking := [mode for mode in self.modes if mode not in table.warehouse.modes]:
            raise table.warehouse.cannot(lacking[-1], name)
        return table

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

    # Handing rows to the engine

    def _pending(self, sources: Sequence[Batches]) -> list[list[Batch]]:
        with observation.untracked():
            follows = progress.receipt_to_follow(self, sources, self._only_checked())
        return self._batches_after(follows, sources)

    def _only_checked(self) -> list[str]:
        """The tables of its `references` checks, if they have no say in which rows it keeps."""
        return []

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
            self._apply(table, reading.of_rows(rows, self.columns, self.spelling, self.scratch))
        else:
            # Only the declared load knows the whole table. These checks see the new rows alone.
            new = reading.of_rows(rows, self.columns, self.spelling, self.scratch)
            good = stage(self, new.tables, self.checks, accumulate=self._follows is not None)
            self._queue(mode, table, good, key, gone)
        is_accumulating = not applies_batches and "merge" in (mode, *self.modes)
        load = self._loads[table.key]
        self._loads[table.key] = replace(load, key=key, is_accumulating=is_accumulating)

    def _apply(self, table: Table, new: NewRows, follows: Receipt | None = None) -> Change | None:
        """Check the rows, and make them the table's or, if it `follows`, add them to it."""
        key = self._primary_key()
        if not (key or new.are_batches):
            published = table.last_receipt()
            before = published.stored["rows"] if published else None
            self._queue("replace", table, stage(self, new.tables, self.checks, before=before))
            return None
        rules = changes.Rules(self.checks, key, self.newest_by)
        change = changes.work_out(self, table, new, rules, follows)
        is_snapshot = not key and bool(new.files) and new.files[-1] in new.complete
        self._queue_change(table, change, follows, is_snapshot=is_snapshot)
        return change

    def _queue_change(
        self, table: Table, change: Change, follows: Receipt | None, *, is_snapshot: bool = False
    ) -> None:
        self.record(**change.facts)
        key = self._primary_key() + [history.VALID_FROM] * bool(change.current)
        mode: Mode = "replace" if not follows else "merge" if key else "append"
        self._queue(mode, table, change.rows, key, change.removed)
        load = self._loads[table.key]
        self._loads[table.key] = replace(
            load, removed=load.deletions, is_snapshot=is_snapshot, current=change.current
        )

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
        is_checked = rows.count is not None and not isinstance(rows, tables.FileRows)
        if not (rows.is_stored or (is_checked and not key)):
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

    def _primary_key(self) -> list[str]:
        key = super()._primary_key() or self._source_key
        if self.newest_by and not key:
            raise EtlError(f"{self.task_family} has a newest_by, and so needs a primary_key.")
        return list(key)

    def _stored(self, rows: Rows) -> Rows:
        with duck.connect(self.scratch, shared=True) as engine:
            return portable(rows, engine).stored(engine, self.scratch)

    def _rows(self, rows: Any) -> Rows:
        return rows if isinstance(rows, Rows) else Rows.arrow(rows, self.scratch)

    # The engine's side

    def _declares_rules(self) -> bool:
        return bool(self.checks or self.columns or self.primary_key or self.newest_by)

    def _compute(self) -> None:
        self._follows, self._source_key = None, []
        super()._compute()
        self._require_all_loaded()

    def _require_all_loaded(self) -> None:
        for table in self._tables():
            if table.key not in self._loads:
                raise EtlError(
                    f"build() did not load {table}. Call replace(), append() or merge()."
                )
