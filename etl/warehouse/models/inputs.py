"""Sorts the tables that a model's query names into those that tasks build and external ones."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from luigi.task import flatten

from etl.core import observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.engine.definition import TaskDefinition
from etl.warehouse import partitions, producers
from etl.warehouse.base import Warehouse
from etl.warehouse.models import query, views_and_functions
from etl.warehouse.models.query import NamedTable
from etl.warehouse.sql_tokens import tables_named
from etl.warehouse.table import Table


class UnknownTable(EtlError):
    """A query names a table that neither a task nor the warehouse has."""

    table = ""


@dataclass
class Inputs:
    """The tables that a model reads."""

    # Those whose tasks the model requires automatically. A view's tables are among them.
    built: list[NamedTable] = field(default_factory=list)
    # Other tables that etl has loaded: their task is out of sight, or named in `requires()`.
    loaded: list[NamedTable] = field(default_factory=list)
    # Those that etl has not loaded, so that nothing tells when they change.
    external: list[NamedTable] = field(default_factory=list)
    # The names of the tables that it reads through views.
    behind_views: list[str] = field(default_factory=list)


def classify(
    model: TaskDefinition,
    warehouse: Warehouse,
    tables: list[NamedTable],
    required: Collection[str],
    retired: Collection[str],
) -> Inputs:
    """Raises if a table does not exist. The `required` ones are from the model's `requires()`."""
    inputs = Inputs()

    def is_built(name: str) -> bool:
        return name in required or producers.exist(model, warehouse, name)

    def is_loaded(name: str) -> bool:
        has_receipts = bool(partitions.receipts_digest(warehouse, name))
        if has_receipts and name not in retired:
            _require_still_built(model, warehouse, name)
        return has_receipts

    for table in tables:
        name = table.name
        if table.qualifier and is_built(name) and warehouse.is_own_schema(table.qualifier):
            raise EtlError(
                f"{model.task_family} reads {table.qualifier}.{name}, which a task builds. "
                f"Write just {name}, so that the model works in any schema."
            )
        if not table.qualifier and is_built(name):
            (inputs.loaded if name in required else inputs.built).append(table)
        elif not table.qualifier and is_loaded(name):
            inputs.loaded.append(table)
        else:
            _require_there(model, warehouse, table)
            inputs.external.append(table)
    inputs.behind_views = list(_behind_views(warehouse, inputs.external))
    for name in inputs.behind_views:
        if name not in required and is_built(name):
            inputs.built.append(query.declared(name))
        elif name in required or is_loaded(name):
            inputs.loaded.append(query.declared(name))
    return inputs


def _behind_views(warehouse: Warehouse, tables: list[NamedTable]) -> Iterator[str]:
    """The tables of etl's own schema that these read, if they are views."""
    seen = list(tables)
    for table in seen:
        if not (sql := views_and_functions.view(warehouse, table)):
            continue
        cache_name = f"_views/{digest([str(warehouse), table.spelled])}"
        # Where sqlglot cannot parse it, the words after FROM and JOIN have to do.
        found = query.parse_cached(sql, warehouse.dialect.family, cache_name).tables
        for inner in found or [query.declared(named.name) for named in tables_named(sql)]:
            if inner not in seen:
                seen.append(inner)
                if not inner.qualifier or warehouse.production.is_own_schema(inner.qualifier):
                    yield inner.name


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


def _require_still_built(model: TaskDefinition, warehouse: Warehouse, name: str) -> None:
    if cause := producers.why_abandoned(model, warehouse, name):
        raise EtlError(
            f"{model.task_family} reads the table {name}, which no task builds any more, so its "
            "rows would never change. If it was renamed, correct the SQL. To go on reading it as "
            f'it is, give {model.task_family} retired_tables = ["{name}"].\n  {cause}'
        )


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
        error = UnknownTable(
            f"{model.task_family} reads the table {name}, which no imported task builds and "
            f"{warehouse} does not show. Correct the name, or import the module of the task that "
            f"builds it, or return that task from requires().\n  {cause}"
            f"{producers.search_errors(model)}"
        )
        error.table = name
        raise error
