"""What loads and models share: how their rows are published, and their checks on tables."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any, ClassVar

import luigi
from luigi.task import flatten

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt, Recipe
from etl.engine.definition import BuildInstead, TaskDefinition, label
from etl.stage.checks import Check
from etl.storage.target import Target
from etl.warehouse import partition_list, partitions, producers, table_checks
from etl.warehouse.base import Warehouse
from etl.warehouse.prepared_load import Load
from etl.warehouse.publishing import publisher, reshaping
from etl.warehouse.table import Table


class TableTask(producers.BuildsTables):
    """A task whose outputs are tables."""

    # The column or columns that identify a row. A load's are by default its source's.
    primary_key: ClassVar[str | Sequence[str] | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # What the build under way has prepared for each of its tables.
        self._loads: dict[str, Load] = {}

    def table(self, name: str) -> Table:
        """A table in its pipeline's warehouse, for `output()`."""
        partitions.note_used(self.pipeline, name)
        return Table(Warehouse.of(self.pipeline), name)

    def _primary_key(self) -> list[str]:
        key = self.primary_key or ()
        return [key] if isinstance(key, str) else list(key)

    def _only_table(self) -> Table:
        outputs = [target for target in flatten(self.output()) if isinstance(target, Table)]
        if len(outputs) != 1:
            raise EtlError(
                f"{self.task_family} has {len(outputs)} tables as its output. Return one from "
                "output(), as self.table(name), or call replace(rows, into=table) for each."
            )
        return outputs[0]

    # The engine's side

    def _compute(self) -> None:
        self._loads = {}
        super()._compute()

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        approved = self._approved(receipt)
        if reshaped := [each.table for each in approved if reshaping.has_other_columns(each)]:
            raise BuildInstead(lambda: reshaping.rebuild(self, reshaped, _approve_for_rebuild))
        written = publisher.commit(approved)
        self._publish_files(receipt)
        self.record(rows_loaded=written)

    def _approved(self, receipt: Receipt) -> list[publisher.Approved]:
        guard = publisher.Publisher(self, receipt)
        return [guard.approve(table, self._loads[table.key]) for table in self._tables()]

    def _publish_files(self, receipt: Receipt) -> None:
        super()._publish([t for t in self._targets() if not isinstance(t, Table)], receipt)

    def _confirm(self, receipt: Receipt) -> None:
        guard = publisher.Publisher(self, receipt)
        for table in self._tables():
            guard.confirm(table)

    def _drop_from_environment(self) -> None:
        super()._drop_from_environment()
        for table in self._tables():
            partition_list.unlist_own(table)

    # Checks against other tables and against the clock

    def _references(self) -> list[Check]:
        """Its `references` checks."""
        return [check for check in self.checks if check.parent]

    def _parents(self) -> list[str]:
        """The other tables that its `references` checks name."""
        named = dict.fromkeys(check.parent[0] for check in self._references() if check.parent)
        own = [table.name for table in self._tables()] if named else []
        return [name for name in named if name not in own]

    def _producers_of(self, name: str) -> producers.Producers:
        def find() -> producers.Producers:
            with observation.untracked():
                return producers.of(self, self._tables()[0].warehouse, name)

        # Readers with the same parameters, as a month's several models are, have the same answer.
        place = (self.pipeline, self._tables()[0].warehouse, name, repr(self.param_kwargs))
        return run.current().once((producers.Producers, *place), find)

    def _implied(self) -> list[luigi.Task]:
        return [task for name in self._parents() for task in self._producers_of(name).tasks]

    def _recipe(self, inputs: dict[str, str]) -> Recipe:
        recipe = super()._recipe(inputs)
        # They count even if `reads()` takes the place of the required tasks.
        implied = {name: inputs[name] for name in map(label, self._implied()) if name in inputs}
        return replace(recipe, inputs=recipe.inputs | implied)

    def _period(self) -> date | None:
        """None if what it quarantines depends on all the partitions of another table."""
        quarantining = {
            c.parent[0] for c in self._references() if c.parent and c.action == "quarantine"
        }
        for name in quarantining.intersection(self._parents()):
            if any(producers.is_partition(task, name) for task in self._producers_of(name).tasks):
                return None
        return super()._period()

    def _runnable(self, check: Check) -> Check:
        if not check.parent:
            return check
        return table_checks.with_parents_keys(check, self._tables()[0], self.scratch)

    @property
    def _has_freshness_checks(self) -> bool:
        return any(check.max_age for check in self.checks)

    def _failed_freshness_checks(self) -> list[dict[str, Any]]:
        return [
            {"check": c.name, "action": c.action, "failed": 1, "passed": False, "complaint": found}
            for c in self.checks
            if c.max_age and (found := table_checks.staleness(c, self._tables()[0]))
        ]


def _approve_for_rebuild(task: TaskDefinition, receipt: Receipt) -> list[publisher.Approved]:
    """Publish the files of a partition's task. Its rows are committed with the whole table."""
    assert isinstance(task, TableTask)
    approved = task._approved(receipt)
    task._publish_files(receipt)
    return approved
