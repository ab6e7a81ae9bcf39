"""Tasks whose output is a table."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import ClassVar

from luigi.task import flatten

from etl.core.errors import EtlError
from etl.core.raw import Batch, Batches
from etl.core.receipt import Receipt, Recipe, digest
from etl.core.targets import File
from etl.core.task import Task
from etl.core.walk import label
from etl.warehouse.base import Load, Mode, Warehouse
from etl.warehouse.rows import Rows
from etl.warehouse.table import Table


class LoadTask(Task):
    """Replaces its table or partition with the staged files that it requires.

    Override `build()` to load other rows, or to append or merge. It loads each table once.
    """

    # What `build()` may do, so that a warehouse that cannot is refused before any work.
    modes: ClassVar[tuple[Mode, ...]] = ("replace",)

    def table(self, name: str) -> Table:
        warehouse = Warehouse.of(self.pipeline)
        if lacking := [mode for mode in self.modes if mode not in warehouse.modes]:
            raise warehouse.cannot(lacking[-1], name)
        return Table(warehouse, name)

    def begin(self, recipe: Recipe, scratch: Path) -> None:
        super().begin(recipe, scratch)
        self._follows: Receipt | None = None
        self._written: dict[str, int] = {}

    def build(self) -> None:
        staged = [target for target in flatten(self.input()) if isinstance(target, File)]
        if not staged or any(file.path.suffix != ".parquet" for file in staged):
            raise EtlError(
                f"{self.task_family} has no build(), and so can load only Parquet files. "
                "Require a task that stages them, such as an etl.SqlTask."
            )
        for count in ("rows_read", "rows_quarantined"):
            if all(count in file.facts for file in staged):
                self.record(**{count: sum(file.facts[count] for file in staged)})
        self.replace(Rows.parquet(*staged))

    def replace(self, rows: Rows, key: Sequence[str] = (), *, into: Table | None = None) -> None:
        """Make `rows` the whole output. Give the `key` if later loads will merge.

        A task with several tables as its output loads `into` each, one after the other.
        """
        self._load("replace", into or self.output(), rows, key)

    def append(self, rows: Rows) -> None:
        """Add the rows of the batches that `new_batches()` found the table to lack."""
        if self._follows is None:
            raise EtlError(
                f"{self.task_family} would add its rows again each time that it is rebuilt. "
                "Append only when new_batches() says that the table holds the earlier batches, "
                "or replace a partition."
            )
        self._load("append", self.output(), rows)

    def merge(self, rows: Rows, key: Sequence[str], deletions: Rows | None = None) -> None:
        """Remove the keys in `deletions`, then put each row in the place of any with its key."""
        self._load("merge", self.output(), rows, key, deletions)

    def matching(self, keys: Rows) -> Rows:
        """The output's present rows for these keys, to work out what a merge should write."""
        table: Table = self.output()
        return table.warehouse.matching(table.name, keys, self.scratch, table.values)

    def new_batches(self, *sources: Batches) -> tuple[list[list[Batch]], bool]:
        """The batches to apply from each source, and whether the table holds the earlier ones.

        If it does, append or merge. If not, these are all the batches: replace. That is so at
        first, and after a change to the code, a setting, another input or the raw layer.
        """
        receipt = self.output().receipt()
        applied = self._applied(receipt, sources)
        self._follows = None if applied is None else receipt
        pending = [source.after(applied.get(source.key, 0) if applied else 0) for source in sources]
        reached = {}
        for source, batches in zip(sources, pending, strict=True):
            number = batches[-1].number if batches else (applied or {}).get(source.key, 0)
            if number:
                reached[source.key] = [number, source[number].digest]
        self.record(batches=reached)
        return pending, applied is not None

    def _applied(
        self, receipt: Receipt | None, sources: Sequence[Batches]
    ) -> dict[str, int] | None:
        if receipt is None or "batches" not in receipt.facts or self.is_forced:
            return None
        batched = self._input_names(sources)
        if _apart_from(batched, receipt.recipe) != _apart_from(batched, self._recipe):
            return None
        # The table commits first, so a kill can leave a quarantine without its last batches.
        if any(not (r := t.receipt()) or r.recipe != receipt.recipe for t in self.byproducts()):
            return None
        by_key = {source.key: source for source in sources}
        for key, (number, chain) in receipt.facts["batches"].items():
            source = by_key.get(key)
            if source is None or source.count() < number or source[number].digest != chain:
                return None
        return {key: number for key, (number, _) in receipt.facts["batches"].items()}

    def _input_names(self, sources: Sequence[Batches]) -> set[str]:
        """What a recipe may call these sources: their keys, or the tasks that make nothing else."""
        keys = {source.key for source in sources}
        names = set(keys)
        for task in flatten([self.requires(), self.expand()]):
            outputs = {getattr(target, "key", None) for target in flatten(task.output())}
            if outputs and outputs <= keys:
                names.add(label(task))
        return names

    def _load(
        self,
        mode: Mode,
        table: Table,
        rows: Rows,
        key: Sequence[str] = (),
        deletions: Rows | None = None,
    ) -> None:
        if table.key in self._written:
            raise EtlError(
                f"{self.task_family} loads {table} twice, but the first load commits the receipt. "
                "Make it one load, with UNION ALL."
            )
        stamp = self.stamp()
        # Hashing a table would cost more than loading it; equal recipes give equal rows.
        receipt = replace(stamp, digest=digest(asdict(stamp.recipe)))
        load = Load(mode, table.name, rows, receipt, self.scratch, table.values, key, deletions)
        if mode != "replace":
            load = replace(load, follows=self._follows)
        self._written[table.key] = table.warehouse.load(load)
        self.record(rows_loaded=sum(self._written.values()))


def _apart_from(inputs: set[str], recipe: Recipe) -> Recipe:
    return replace(recipe, inputs={k: v for k, v in recipe.inputs.items() if k not in inputs})
