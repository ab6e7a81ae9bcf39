"""A task that is one query and its checks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from luigi.task import flatten

from etl.core import run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Recipe
from etl.engine.definition import named_digests, read_query
from etl.sources import tables
from etl.sources.tables.columns import Declaration
from etl.stage.query_file import query_file
from etl.stage.staging import StageTask
from etl.storage.batches import Batches
from etl.storage.files import File
from etl.storage.raw import Raw


class SqlTask(StageTask):
    """Stages the result of the query beside its class: stage_orders.sql for StageOrders.

    What it requires is the view `source`, or one view for each key of a dict. Its parameters are
    bound as `$name`.
    """

    # The types of the columns of its raw inputs. Those not named here stay as they are.
    columns: Declaration = {}
    spelling: tables.Spelling | None = None

    def output(self) -> File:
        return self.staged(f"{tables.snake_case(self.task_family)}.parquet")

    def parameters(self) -> Mapping[str, object]:
        """The values that the query may name."""
        return {name: getattr(self, name) for name in self.identity}

    def columns_of(self, view: str) -> Declaration:
        """Override this where raw inputs differ in their columns."""
        return self.columns

    def spelling_of(self, view: str) -> tables.Spelling | None:
        """Override this where they differ in their spelling, as two sheets of a workbook do."""
        return self.spelling

    def build(self) -> None:
        path = query_file(type(self), SqlTask, ": SELECT * FROM source")
        inputs = self.input()
        named = inputs if isinstance(inputs, dict) else {"source": inputs}
        views = {view: self._read(view, flatten(targets)) for view, targets in named.items()}
        self.stage(
            views,
            read_query(path),
            parameters=self._parameters,
            to=self.output().draft,
        )

    def _recipe(self, inputs: dict[str, str]) -> Recipe:
        recipe = super()._recipe(inputs)
        # The query gets the very values that its receipt records, even if they follow the clock.
        self._parameters = run.current().once((self, digest(inputs), "parameters"), self.parameters)
        named = named_digests("query parameter", self._parameters)
        return replace(recipe, settings=recipe.settings | named)

    def _read(self, view: str, targets: list[Any]) -> list[tables.FileRows]:
        columns, spelling, found = self.columns_of(view), self.spelling_of(view), []
        for target in targets:
            if isinstance(target, Batches):
                paths = [batch.path for batch in target.after()]
            elif hasattr(target, "path"):
                paths = [target.path]
            else:
                raise EtlError(f"{self.task_family} reads files, and {target} is not one.")
            table = tables.read(paths, self.scratch, tables.names(columns), spelling)
            is_staged = isinstance(target, File) and not isinstance(target, Raw)
            is_typed = is_staged and target.path.suffix == ".parquet"
            found.append(table if is_typed else table.typed(columns))
        return found
