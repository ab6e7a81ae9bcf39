"""`LoadTask`: what a pipeline declares about a table, and how it hands rows to the engine."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from luigi.task import flatten

from etl.core import duck, observation, run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows, as_rows
from etl.sources.tables.columns import Declaration
from etl.stage.checks import Check
from etl.stage.staging import stage
from etl.storage.batches import Batch, Batches, current
from etl.storage.target import Target
from etl.warehouse.loads import changes, file_selection, progress, reading, source_batches
from etl.warehouse.loads.children import declared_children
from etl.warehouse.loads.rules import Change, Child, MustRebuild, NewRows, Rules
from etl.warehouse.portable import portable
from etl.warehouse.prepared_load import Load, Mode
from etl.warehouse.table import Table
from etl.warehouse.table_task import TableTask


class LoadTask(TableTask):
    """Keeps a table or a partition equal to the files or the batches that it requires.

    Override `build()` to load other rows. They are checked and committed once it has returned.
    """

    # The types of these columns. Others stay as they are, under snake_case names.
    columns: ClassVar[Declaration] = {}
    # How the files write their dates and numbers, where their values cannot tell.
    spelling: ClassVar[tables.Spelling | None] = None
    # Of a key's versions, the one with the greatest value here is kept. By default the last.
    newest_by: ClassVar[str | None] = None
    # Keep a row for each version of a key, with `valid_from` and `valid_to` (NULL while current).
    keep_history: ClassVar[bool] = False
    # For an API's records: the path to a list in each, and the table that its elements go to.
    children: ClassVar[Mapping[str, str | Child]] = {}
    # What your `build()` may do, so that a warehouse that cannot is refused before any work.
    modes: ClassVar[tuple[Mode, ...]] = ("replace",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # During a build: the receipt of the rows that the table keeps, if it only gets more.
        self._follows: Receipt | None = None

    # What a pipeline overrides

    def build(self) -> None:
        sources = self._sources()
        if all(isinstance(source, Batches) for source in sources):
            with progress.offering_to_skip(sources):
                self._load_batches(sources)
        elif self._checks_rows():
            new = reading.of_files(sources, self.columns, self.spelling, self.scratch)
            self._check_and_replace(self._only_table(), new)
        else:
            # Staged files have been typed and checked already.
            for count in ("rows_read", "rows_quarantined"):
                if all(count in file.facts for file in sources):
                    self.record(**{count: sum(file.facts[count] for file in sources)})
            self.replace(Rows.parquet(*sources))

    def read_batches(self, batches: Sequence[Batch]) -> Rows | Sequence[Rows] | None:
        """The rows of batches that are not CSV, JSON or Parquet tables as they stand.

        Give each row's batch as its path in `_file`, and optionally its place as `_row`.
        Or give a list of what `tables.read()` gives for the batches' files, typed already.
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
        if self.newest_by:
            raise EtlError(
                f"{self.task_family} has a newest_by, and merge() puts in every row that it is "
                "given, older or not. Leave out build(), and require batches; or leave out "
                "newest_by, and compare the rows with self.matching(keys)."
            )
        if "batches" in self.facts and not self._follows:
            # The rows are those of all the batches, so nothing that the table holds may stay.
            self._hand_over("replace", self._only_table(), rows, key)
        else:
            self._hand_over("merge", self._only_table(), rows, key, deletions)

    def matching(self, keys: Any) -> Rows:
        """The output's present rows for these keys, to work out what a merge should write."""
        table, keys = self._only_table(), as_rows(keys, self.scratch)
        return table.warehouse.matching(table.name, keys, self.scratch, table.values)

    def new_batches(self, *sources: Batches) -> tuple[list[list[Batch]], bool]:
        """The batches to apply from each source, and whether the table holds the earlier ones.

        If it does, append or merge. If not, these are all the batches: replace. That is so at
        first, after a change to the code, a setting, another input or the raw layer, and when a
        folder's file was corrected. Only its last version is listed then.
        """
        pending = self._batches_after(self._receipt_to_follow(sources), sources)
        if self._follows and any(batch.replaces for batches in pending for batch in batches):
            pending = self._batches_after(None, sources)
        return list(map(current, pending)), self._follows is not None

    # A load with no build() of its own

    def _sources(self) -> list[Any]:
        """The files or the batches to load."""
        with observation.untracked():
            given = self.reads()
            if given is None:
                given = [self.input(), [task.output() for task in flatten(self.expand())]]
        # A required table only has to come first.
        sources = [target for target in flatten(given) if not isinstance(target, Table)]
        are_batches = all(isinstance(source, Batches) for source in sources)
        are_files = all(hasattr(type(s), "path") or "path" in vars(s) for s in sources)
        if not (are_batches or are_files) or not (sources or self.reads() is not None):
            raise EtlError(
                f"{self.task_family} has no build(), and so has to require either files or batches."
            )
        return sources

    def _load_batches(self, sources: list[Batches]) -> None:
        """Add the new batches to the table if that is possible, and else apply all of them."""
        table, follows = self._only_table(), self._receipt_to_follow(sources)
        source_key = [] if self.primary_key else reading.source_key(sources, self.columns)
        if self.primary_key and not self._overrides("read_batches"):
            key = self._primary_key()
            reading.require_source_key(self.task_family, key, sources, self.columns, table)
        rules = self._rules(self._primary_key() or source_key)

        def apply(follows: Receipt | None) -> None:
            pending = self._batches_after(follows, sources)
            for change in source_batches.apply(self, table, sources, pending, rules, follows):
                self._queue_change(change)

        if source_key:
            self.record(source_key=source_key)
        has_same_key = follows and follows.facts.get("source_key", []) == source_key
        if has_same_key and "merge" in table.warehouse.modes:
            with contextlib.suppress(MustRebuild):
                return apply(follows)
            self.quarantine.draft.unlink(missing_ok=True)
        return apply(None)

    def _rules(self, key: Sequence[str]) -> Rules:
        for option in ("newest_by", "keep_history"):
            if getattr(self, option) and not key:
                raise EtlError(f"{self.task_family} has {option}, and so needs a primary_key.")
        return Rules(
            checks=self.checks,
            key=key,
            newest_by=self.newest_by,
            columns=self.columns,
            spelling=self.spelling,
            keep_history=self.keep_history,
            children=self._child_tables(),
            read_batches=self.read_batches,
            combine_versions=self.combine_versions,
        )

    def _child_tables(self) -> dict[str, tuple[Child, Table]]:
        return {
            path: (child, self.table(child.table).partition(**self._only_table().values))
            for path, child in declared_children(self.children).items()
        }

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(LoadTask, method)

    def _declares_rules(self) -> bool:
        return bool(self.checks or self.columns or self.primary_key or self.newest_by)

    # Which batches are new

    def _receipt_to_follow(self, sources: Sequence[Batches]) -> Receipt | None:
        # The tables of `references` checks may change without a rebuild, unless they can affect
        # which rows are kept: through a quarantine, or through the user's own code.
        affects_rows = any(map(self._overrides, ("build", "read_batches", "combine_versions")))
        affects_rows |= any(check.action == "quarantine" for check in self._references())
        with observation.untracked():
            return progress.receipt_to_follow(
                self, sources, [] if affects_rows else self._parents()
            )

    def _batches_after(
        self, follows: Receipt | None, sources: Sequence[Batches]
    ) -> list[list[Batch]]:
        """Each source's batches after those of this receipt, which the build then adds to."""
        self._follows = follows
        self._build.inherited = follows.observed if follows else []
        pending, reached = progress.pending(sources, follows.facts["batches"] if follows else {})
        self.record(batches=reached)
        return pending

    # Handing rows to the engine

    def _hand_over(
        self, mode: Mode, table: Table, given: Any, key: Sequence[str] = (), deletions: Any = None
    ) -> None:
        """Check the rows that `build()` gives, and queue them for the commit."""
        rows = as_rows(given, self.scratch)
        deleted = None if deletions is None else as_rows(deletions, self.scratch)
        key = [key] if isinstance(key, str) else key or self._rules(self._primary_key()).key
        if not self._declares_rules() or self._build.has_staged:
            self._queue(mode, table, rows, key, deleted)
        else:
            new = reading.of_rows(rows, self.columns, self.spelling, self.scratch)
            if mode == "replace":
                self._check_and_replace(table, new)
            else:
                # These checks see the new rows alone, and not the rest of the table.
                good = stage(self, new.parts, self.checks, accumulate=self._follows is not None)
                self._queue(mode, table, good, key, deleted)
        is_accumulating = "batches" not in self.facts and "merge" in (mode, *self.modes)
        self._amend(table, key=key, is_accumulating=is_accumulating)

    def _check_and_replace(self, table: Table, new: NewRows) -> None:
        rules = self._rules(self._primary_key())
        if rules.key:
            self._queue_change(changes.work_out(self, table, new, rules, None))
        else:
            last = table.last_receipt()
            before = last.stored["rows"] if last else None
            self._queue("replace", table, stage(self, new.parts, self.checks, before=before))

    def _queue_change(self, change: Change) -> None:
        self.record(**change.facts)
        mode: Mode = "replace"
        if change.follows:
            mode = "merge" if change.table_key else "append"
        load = self._queue(mode, change.table, change.rows, change.table_key, change.removed)
        self._amend(
            change.table,
            follows=change.follows,
            removed=load.deletions,
            is_snapshot=change.is_snapshot,
            current=change.current,
        )

    def _queue(
        self,
        mode: Mode,
        table: Table,
        rows: Rows,
        key: Sequence[str] = (),
        deletions: Rows | None = None,
    ) -> Load:
        if table.place not in {target.place for target in self._tables()}:
            raise EtlError(f"{self.task_family} loads {table}, which is not among its outputs.")
        if table.key in self._loads:
            raise EtlError(f"{self.task_family} loads {table} twice. Use one load, with UNION ALL.")
        # A query's files may be gone by the time of the commit, and a key takes several passes.
        is_checked = rows.count is not None and not isinstance(rows, tables.FileRows)
        if not (rows.is_stored or (is_checked and not key)):
            rows = self._copy(rows)
        self._loads[table.key] = Load(
            mode,
            table.name,
            rows,
            self.scratch,
            table.values,
            key,
            deletions and self._copy(deletions),
            follows=None if mode == "replace" else self._follows,
        )
        return self._loads[table.key]

    def _amend(self, table: Table, **fields: Any) -> None:
        self._loads[table.key] = replace(self._loads[table.key], **fields)

    def _copy(self, rows: Rows) -> Rows:
        with duck.connect(self.scratch, shared=True) as db:
            return portable(rows, db).stored(db, self.scratch)

    # The engine's side

    def _compute(self) -> None:
        self._follows = None
        if self.keep_history:
            self._require_history_is_possible()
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

    def _require_history_is_possible(self) -> None:
        for method in filter(self._overrides, ("build", "combine_versions")):
            raise EtlError(
                f"{self.task_family} has keep_history, so it can have no {method}(). Keep the "
                "history of the rows as they come, and compute the rest in a model."
            )
        if not all(isinstance(source, Batches) for source in self._sources()):
            raise EtlError(
                f"{self.task_family} has keep_history, and requires a file, which holds only the "
                "present. Require an ApiFetch or a DatabaseFetch, or a fetch that stores each "
                "file with self.batches(name).add({}, complete=True)."
            )

    def _targets(self) -> list[Target]:
        return [*super()._targets(), *(table for _, table in self._child_tables().values())]

    def _references(self) -> list[Check]:
        children = declared_children(self.children).values()
        of_children = (check for child in children for check in child.checks if check.parent)
        return [*super()._references(), *of_children]

    def _checks_rows(self) -> bool:
        if self._declares_rules():
            return True
        if self._overrides("build"):
            return False
        # `expand()` cannot be called before the required tasks have run.
        if self._overrides("expand"):
            return True
        sources = self._sources()
        return not (sources and all(map(reading.is_staged, sources)))

    def _rejected_inputs(self, receipt: Receipt) -> list[str]:
        return file_selection.left_out(receipt.facts.get("refused", []))

    def _unfinished(self, receipt: Receipt) -> str | None:
        is_due = receipt.built_at < run.started() and self._rejected_inputs(receipt)
        return "a bad file was left out" if is_due else None
