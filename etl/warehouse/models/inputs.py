"""Sorts the tables that a model's query names into those that tasks build and external ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from luigi.task import flatten

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.engine.definition import TaskDefinition
from etl.warehouse import partitions, producers
from etl.warehouse.base import Warehouse
from etl.warehouse.models.query import NamedTable
from etl.warehouse.table import Table


@dataclass
class Inputs:
    # Those that an imported task builds.
    built: list[NamedTable] = field(default_factory=list)
    # Those that have receipts from a task that is not imported.
    loaded: list[NamedTable] = field(default_factory=list)
    # Those of which nothing tells when they change.
    external: list[NamedTable] = field(default_factory=list)


def sort(model: TaskDefinition, warehouse: Warehouse, tables: list[NamedTable]) -> Inputs:
    """Raises if one of them does not exist."""
    inputs = Inputs()
    for table in tables:
        is_built = bool(producers.classes_of(model, warehouse, table.name))
        if is_built and table.qualifier and warehouse.is_own_schema(table.qualifier):
            raise EtlError(
                f"{model.task_family} reads {table.qualifier}.{table.name}, which a task builds. "
                f"Write just {table.name}, so that the model works in any schema."
            )
        if not table.qualifier and is_built:
            inputs.built.append(table)
        elif not table.qualifier and partitions.receipts_digest(warehouse, table.name):
            inputs.loaded.append(table)
        else:
            _require_there(model, warehouse, table)
            inputs.external.append(table)
    return inputs


def reads_only_required_partitions(
    table: NamedTable, required: producers.Producers, values: Mapping[str, object]
) -> bool:
    """Whether the query says `day = $day` for each column that singles out these partitions."""
    outputs = flatten([task.output() for task in required.tasks])
    held = [t.values for t in outputs if isinstance(t, Table) and t.name == table.name]
    fixed = {column: str(values.get(name)) for column, name in table.fixed.items()}
    if required.are_listed:
        # The others are told apart by a parameter that the model lacks, such as a region.
        passed_on = set(map(str, values.values()))
        held = [{c: v for c, v in each.items() if str(v) in passed_on} for each in held]
    return all(fixed.get(c) == str(value) for each in held for c, value in each.items())


def _require_there(model: TaskDefinition, warehouse: Warehouse, table: NamedTable) -> None:
    def look() -> str:
        with observation.untracked():
            try:
                warehouse.query(f"SELECT 1 AS one FROM {table.spelled} LIMIT 0")
            except EtlError as error:
                return str(error).partition("\n")[0]
        return ""

    if cause := run.current().once((warehouse, "probe", table.spelled), look):
        name = ".".join(filter(None, [table.qualifier, table.name]))
        raise EtlError(
            f"{model.task_family} reads the table {name}, which no imported task builds and "
            f"{warehouse} does not show. Correct the name, or import the module of the task that "
            f"builds it.\n  {cause}{producers.doubts(model)}"
        )
