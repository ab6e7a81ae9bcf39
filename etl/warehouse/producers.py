"""Finds the tasks that build a table, for a task that knows only the table's name."""

import contextlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from types import ModuleType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import luigi
from luigi.task import flatten

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.core.registry import installed_pipelines
from etl.core.settings import section_values
from etl.engine.definition import TaskDefinition
from etl.stage.checked import CheckedTask
from etl.warehouse import partition_list, partitions
from etl.warehouse.base import Warehouse
from etl.warehouse.prepared_load import partition_key
from etl.warehouse.table import Table

TaskClass = type[TaskDefinition]

# The module object that defined each class. Importing a module anew gives another object.
_defining_modules: WeakKeyDictionary[type, ModuleType | None] = WeakKeyDictionary()


class BuildsTables(CheckedTask):
    """The base of loads and models, by which they are found."""

    # It grows when an import defines more subclasses, which makes the index stale.
    _subclass_count: ClassVar[int] = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        BuildsTables._subclass_count += 1
        _defining_modules[cls] = sys.modules.get(cls.__module__)

    def _tables(self) -> list[Table]:
        return [target for target in self._targets() if isinstance(target, Table)]


@dataclass(frozen=True)
class Producers:
    """The tasks that a reader of one table has to require."""

    tasks: list[TaskDefinition]
    # Whether they are from the list of the table's partitions, which grows with each new load.
    are_listed: bool = False


@dataclass
class _Index:
    # For each table, its classes, each with the partitions that a task of that class builds.
    classes: dict[tuple[Warehouse, str], dict[TaskClass, set[str]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(set))
    )
    # For each class that could not say what it builds, why not.
    errors: dict[str, str] = field(default_factory=dict)


def classes_of(reader: TaskDefinition, warehouse: Warehouse, name: str) -> list[TaskClass]:
    """The classes that build the table: those of the reader's pipeline, or else any others."""

    def among(*, is_own: bool) -> dict[TaskClass, set[str]]:
        return _index(reader, is_own=is_own).classes.get((warehouse, name), {})

    if not (found := among(is_own=True)):
        _import_rest_of_pipeline(reader, name)
        found = among(is_own=True) or among(is_own=False)
    # A subclass that builds the same rows is meant to take its parent's place.
    return [
        cls
        for cls in found
        if not any(
            cls in other.__mro__[1:] and _takes_over(found[other], found[cls]) for other in found
        )
    ]


def exist(reader: TaskDefinition, warehouse: Warehouse, name: str) -> bool:
    """Whether any task builds the table."""
    return bool(
        classes_of(reader, warehouse, name) or _listed_with_readers_values(reader, warehouse, name)
    )


def of(reader: TaskDefinition, warehouse: Warehouse, name: str) -> Producers:
    """The tasks that build the table, with the reader's parameters.

    Where the reader lacks a parameter, they are the tasks of all the table's listed partitions.
    """
    tasks: list[TaskDefinition] = []
    classes = classes_of(reader, warehouse, name)
    listed = [] if classes else _listed_with_readers_values(reader, warehouse, name)
    are_listed = any(is_partition(task, name) for task in listed)
    for cls in classes:
        given = _shared_parameters(reader, cls)
        lacking = {n: p for n, p in cls.get_params() if p.significant and n not in given}
        sample, has_defaults = _sample_task(cls, given)
        is_partitioned = is_partition(sample, name)
        if has_defaults and not (is_partitioned and lacking.keys() & sample.identity.keys()):
            tasks.append(sample)
            continue
        are_listed = are_listed or is_partitioned
        own = list(_listed_tasks(cls, given, name))
        listed += own
        # The default partition is required too, unless it is a date's and others are loaded.
        lacks_a_date = any(isinstance(getattr(sample, n), date) for n in lacking)
        if has_defaults and not (own and lacks_a_date):
            tasks.append(sample)
        if not (tasks or listed):
            mine, theirs = reader.task_family, sample.task_family
            raise EtlError(
                f"{mine} reads {name}, and {theirs} has loaded none of it yet. Run or backfill "
                f"{theirs} first, or give {mine} its parameters: {', '.join(lacking)}."
            )
    tasks += [task for task in listed if not _is_replaced_by_later_days(task, reader, name)]
    return Producers(list(dict.fromkeys(tasks)), are_listed)


def is_partition(task: TaskDefinition, name: str) -> bool:
    """Whether the task builds one partition of the table, and not all of it."""
    return any(table.values for table in _tables(task) if table.name == name)


def why_abandoned(reader: TaskDefinition, warehouse: Warehouse, name: str) -> str | None:
    """Why the task that last built the table cannot be found. None unless it is surely gone."""
    last = max(partitions.receipts_of(warehouse, name).values(), key=lambda r: r.built_at)
    # Another pipeline's code, or a script's, may be out of sight and yet run every day.
    if not last.builder or last.builder[0] == "__main__":
        return None
    if last.builder[0] in sys.modules or partition_list.count(reader.pipeline, name):
        try:
            partition_list.Entry(
                reader.pipeline, name, last.stored["partition"], last.builder
            ).task()
        except EtlError as error:
            # Leave out Luigi's guesses at other names.
            return str(error).partition(". Did you mean")[0].partition(". Candidates")[0]
    return None


def search_errors(reader: TaskDefinition) -> str:
    """Lines about the classes and modules that could not be searched, for an error message."""
    errors = _index(reader, is_own=True).errors
    lines = [f"{family} could not name its table: {error}" for family, error in errors.items()]
    failed = {module: error for module, error in _import_errors().items() if error}
    lines += [f"{module} could not be imported: {error}" for module, error in failed.items()]
    return "".join(f"\n  {line}" for line in lines)


def _import_rest_of_pipeline(reader: TaskDefinition, name: str) -> None:
    """Import the modules that may build the table. A command imports only the one it names."""
    modules = [module for module, _ in partition_list.loaders(reader.pipeline, name)]
    sections = section_values("pipelines").values()
    tasks = [str(each.get("task")) for each in sections if isinstance(each, dict)]
    final_modules = (task.partition(":")[0] for task in (*tasks, *installed_pipelines().values()))
    modules += [
        last for last in final_modules if _package_of(last) == _package_of(reader.task_module)
    ]
    errors = _import_errors()
    for module in (module for module in modules if module not in errors):
        try:
            errors[module] = ""
            partition_list.module_of_tasks(module)
        # The module may have any fault, and may have nothing to do with this table.
        except Exception as error:
            errors[module] = str(error) or repr(error)


def _package_of(module: str) -> list[str]:
    parts = module.split(".")
    return parts[:2] if parts[0] == "etl" else parts[:1]


def _import_errors() -> dict[str, str]:
    """The error of each module that the run has tried to import, or "" if it had none."""
    return run.current().once("import errors", dict)


def _takes_over(own: set[str], parents: set[str]) -> bool:
    """Whether a subclass replaces its parent, given the partition keys that each builds."""
    columns = [{frozenset(json.loads(key or "{}")) for key in keys} for keys in (own, parents)]
    return own == parents or columns[0] != columns[1]


def _is_replaced_by_later_days(task: TaskDefinition, reader: TaskDefinition, name: str) -> bool:
    """Whether it loads the whole table for one date. To require it would undo today's load."""
    dates = {key for key in task.identity if isinstance(getattr(task, key), date)}
    return bool(dates - reader.param_kwargs.keys()) and not is_partition(task, name)


def _listed_with_readers_values(
    reader: TaskDefinition, warehouse: Warehouse, name: str
) -> list[TaskDefinition]:
    """The table's listed tasks with the reader's parameters, for a table named by a parameter."""
    entries = (
        partition_list.entries(reader.pipeline, name)
        if partition_list.count(reader.pipeline, name)
        else []
    )
    own, tasks = reader.to_str_params(only_significant=True), []
    for entry in entries:
        module, family, values = entry.builder
        with contextlib.suppress(EtlError), partitions.without_noting_use():
            task = partition_list.task_of(
                [module, family, {n: own.get(n, v) for n, v in values.items()}]
            )
            if any((t.warehouse, t.name) == (warehouse, name) for t in _tables(task)):
                tasks.append(task)
    return tasks


def _index(reader: TaskDefinition, *, is_own: bool) -> _Index:
    """The tables of the classes in the reader's pipeline or, unless `is_own`, in all others."""

    def make() -> _Index:
        index = _Index()
        with observation.untracked(), partitions.without_noting_use():
            for cls in _imported():
                if (cls.pipeline == reader.pipeline) != is_own:
                    continue
                try:
                    outputs = _tables(_sample_task(cls, _shared_parameters(reader, cls))[0])
                # A user's output() may have any fault, and it may be no concern of this reader's.
                except Exception as error:
                    index.errors[cls.get_task_family()] = str(error) or repr(error)
                    continue
                for table in outputs:
                    index.classes[table.warehouse, table.name][cls].add(partition_key(table.values))
        return index

    key = (_Index, BuildsTables._subclass_count, reader.pipeline, is_own, naming_values(reader))
    return run.current().once(key, make)


def naming_values(task: TaskDefinition) -> str:
    """The parameters on which the name of a table may depend. Dates name partitions."""
    return repr([item for item in task.param_kwargs.items() if not isinstance(item[1], date)])


def _imported() -> list[TaskClass]:
    """The tasks that can build tables, without those of a module that has been imported anew."""
    found: dict[tuple[str, str], TaskClass] = {}
    stack: list[TaskClass] = [BuildsTables]
    for cls in stack:
        stack += cls.__subclasses__()
        module = sys.modules.get(cls.__module__)
        is_current = (
            module is _defining_modules.get(cls) and getattr(module, cls.__name__, cls) is cls
        )
        is_base = cls.__name__.startswith("_") or cls.__module__.startswith("etl.warehouse.")
        if is_current and cls._visible_in_registry and not is_base:
            found[cls.__module__, cls.__name__] = cls
    return list(found.values())


def _shared_parameters(reader: TaskDefinition, cls: TaskClass) -> dict[str, Any]:
    own = reader.param_kwargs
    return {name: own[name] for name, _ in cls.get_params() if name in own}


def _sample_task(cls: TaskClass, given: dict[str, Any]) -> tuple[TaskDefinition, bool]:
    """A task of the class, to ask for its output. False if a parameter had to be made up."""
    with contextlib.suppress(luigi.parameter.MissingParameterException, EtlError):
        return cls(**given), True
    settings = cls.settings.model_fields if cls.settings else {}
    made_up = {
        name: _any_value(parameter)
        for name, parameter in cls.get_params()
        if name not in settings and not parameter.has_task_value(cls.get_task_family(), name)
    }
    return cls(**made_up | given), False


def _any_value(parameter: Any) -> object:
    if hasattr(parameter, "date_format"):
        has_time = "%H" in parameter.date_format
        return datetime(2000, 1, 1) if has_time else date(2000, 1, 1)
    if choices := getattr(parameter, "_choices", None):
        return min(choices)
    return parameter.parse("1")


def _tables(task: TaskDefinition) -> list[Table]:
    return task._tables() if isinstance(task, BuildsTables) and flatten(task.output()) else []


def _listed_tasks(cls: TaskClass, given: dict[str, Any], name: str) -> Iterator[TaskDefinition]:
    wanted = {n: p.serialize(given[n]) for n, p in cls.get_params() if n in given}
    for entry in partition_list.entries(cls.pipeline, name):
        if all(entry.builder[2].get(n, text) == text for n, text in wanted.items()):
            # `etl verify` reports a partition whose task is gone.
            with contextlib.suppress(EtlError):
                yield entry.task()
