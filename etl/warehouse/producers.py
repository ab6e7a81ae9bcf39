"""Finds the imported tasks that build a table, for a task that knows only the table's name."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any

import luigi
from luigi.task import flatten

from etl.core import observation, run
from etl.core.errors import EtlError
from etl.engine.definition import TaskDefinition
from etl.stage.checked import CheckedTask
from etl.warehouse import catalog, partitions
from etl.warehouse.base import Warehouse
from etl.warehouse.table import Table

TaskClass = type[TaskDefinition]


class BuildsTables(CheckedTask):
    """The base of loads and models, by which they are found."""

    def _tables(self) -> list[Table]:
        return [target for target in self._targets() if isinstance(target, Table)]


@dataclass(frozen=True)
class Producers:
    tasks: list[TaskDefinition]
    # Whether they are from the list of the table's partitions, which grows with each new load.
    are_listed: bool = False


@dataclass
class _Index:
    classes: dict[tuple[Warehouse, str], list[TaskClass]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # For each class that could not say what it builds, why not.
    errors: dict[str, str] = field(default_factory=dict)


def classes_of(reader: TaskDefinition, warehouse: Warehouse, name: str) -> list[TaskClass]:
    """Those that build the table. The classes of the reader's own pipeline come before others."""
    found: list[TaskClass] = []
    for is_own in (True, False):
        found = found or _index(reader, is_own=is_own).classes.get((warehouse, name), [])
    # A subclass that builds the same table is meant to take its parent's place.
    return [cls for cls in found if not any(cls in other.__mro__[1:] for other in found)]


def of(reader: TaskDefinition, warehouse: Warehouse, name: str) -> Producers:
    """With the reader's parameters. Where it lacks one, those of all listed partitions."""
    tasks: list[TaskDefinition] = []
    are_listed = False
    for cls in classes_of(reader, warehouse, name):
        given = _passed_on(reader, cls)
        lacking = {n: p for n, p in cls.get_params() if p.significant and n not in given}
        sample, has_defaults = _sample(cls, given)
        is_partition = any(t.values for t in _tables(sample) if t.name == name)
        if has_defaults and not (is_partition and lacking.keys() & sample.identity.keys()):
            tasks.append(sample)
            continue
        are_listed, listed = True, list(_listed(cls, given, name))
        is_for_a_period = any(isinstance(getattr(sample, n), date) for n in lacking)
        tasks += [sample, *listed] if has_defaults and not (listed and is_for_a_period) else listed
        if not tasks:
            mine, theirs = reader.task_family, sample.task_family
            raise EtlError(
                f"{mine} reads {name}, and {theirs} has loaded none of it yet. Run or backfill "
                f"{theirs} first, or give {mine} its parameters: {', '.join(lacking)}."
            )
    return Producers(list(dict.fromkeys(tasks)), are_listed)


def doubts(reader: TaskDefinition) -> str:
    """For a message about a table that no task seems to build."""
    errors = _index(reader, is_own=True).errors
    return "".join(f"\n  {family} could not name its table: {e}" for family, e in errors.items())


def _index(reader: TaskDefinition, *, is_own: bool) -> _Index:
    def make() -> _Index:
        index = _Index()
        with observation.untracked(), partitions.unnoted():
            for cls in _imported():
                if (cls.pipeline == reader.pipeline) != is_own:
                    continue
                try:
                    outputs = _tables(_sample(cls, _passed_on(reader, cls))[0])
                # A user's output() may have any fault, and it may be no concern of this reader's.
                except Exception as error:
                    index.errors[cls.get_task_family()] = str(error) or repr(error)
                    continue
                for place in {(table.warehouse, table.name) for table in outputs}:
                    index.classes[place].append(cls)
        return index

    return run.current().once((_Index, reader.pipeline, is_own, naming_values(reader)), make)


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
        is_current = module and getattr(module, cls.__name__, cls) is cls
        is_base = cls.__name__.startswith("_") or cls.__module__.startswith("etl.warehouse.")
        if is_current and cls._visible_in_registry and not is_base:
            found[cls.__module__, cls.__name__] = cls
    return list(found.values())


def _passed_on(reader: TaskDefinition, cls: TaskClass) -> dict[str, Any]:
    own = reader.param_kwargs
    return {name: own[name] for name, _ in cls.get_params() if name in own}


def _sample(cls: TaskClass, given: dict[str, Any]) -> tuple[TaskDefinition, bool]:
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


def _listed(cls: TaskClass, given: dict[str, Any], name: str) -> Iterator[TaskDefinition]:
    wanted = {n: p.serialize(given[n]) for n, p in cls.get_params() if n in given}
    for entry in catalog.entries(cls.pipeline, name):
        if all(entry.builder[2].get(n, text) == text for n, text in wanted.items()):
            # `etl verify` reports a partition whose task is gone.
            with contextlib.suppress(EtlError):
                yield entry.task()
