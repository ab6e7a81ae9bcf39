"""The list of each table's partitions, with the task that builds each. It is kept in raw/.

So the raw layer alone says what a warehouse should hold. A table with no partitions has one entry.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import luigi
from luigi.task import flatten

from etl.core import environment, observation
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.core.source_code import importable_name
from etl.engine import lineage
from etl.engine.definition import TaskDefinition
from etl.engine.lineage import Definition
from etl.storage import disk
from etl.storage.state import StateFile
from etl.warehouse.base import Warehouse
from etl.warehouse.origin import lacking_from_raw
from etl.warehouse.prepared_load import partition_key
from etl.warehouse.table import Table

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """One partition in the list. It is stored as a JSON file with these fields."""

    pipeline: str
    name: str
    partition: dict[str, Any]
    # The task's module, family and parameters.
    builder: list[Any]
    # The time of the last load from this data folder, and the counts in its receipt.
    built_at: str = ""
    stored: dict[str, Any] = field(default_factory=dict)
    # The code and settings with which the rows were last found up to date, and their digest.
    definition: Definition = field(default_factory=dict)
    logic: str = ""
    # If it is loaded from a folder: which `batches` the last load reached, and which it `refused`.
    files: dict[str, Any] = field(default_factory=dict)

    @property
    def table(self) -> Table:
        return Table(Warehouse.of(self.pipeline), self.name, self.partition)

    def task(self) -> TaskDefinition:
        """The task that builds it. Raises if that is gone, or now builds something else."""
        try:
            return self._built_by(self.builder)
        except EtlError:
            # A class that was renamed has loaded later partitions under its new name.
            for loader in loaders(self.pipeline, self.name):
                with contextlib.suppress(EtlError):
                    return self._built_by([*loader, self.builder[2]])
            raise

    def _built_by(self, builder: list[Any]) -> TaskDefinition:
        task = task_of(builder)
        # The task may since have been split into others, which it now only requires.
        for each in [task] if task._targets() else flatten(task.requires()):
            targets = each._targets() if isinstance(each, TaskDefinition) else []
            if self.table.place in (getattr(target, "place", None) for target in targets):
                return cast(TaskDefinition, each)
        raise EtlError(f"{task} no longer builds {self.table}.")

    def save(self) -> None:
        # It is not flushed: if a power cut damages it, it is written again from the receipt.
        with disk.lock(f"list of {self.table.key}"):
            _file(self.pipeline, self.name, self.partition).write(**asdict(self))

    def remove(self) -> None:
        _file(self.pipeline, self.name, self.partition).path.unlink(missing_ok=True)


def files_in(receipt: Receipt) -> dict[str, Any]:
    """The receipt's facts that an entry keeps as its `files`."""
    facts = receipt.facts
    return {name: facts[name] for name in ("batches", "refused")} if "refused" in facts else {}


def entry_of(table: Table) -> Entry | None:
    """The entry of a table or a partition. An environment's own hides production's."""
    pipeline = table.warehouse.pipeline or ""
    inherited = StateFile(_folder(pipeline, table.name) / file_name(table.values), FORMAT)
    own = _file(pipeline, table.name, table.values)
    return _read(own if own.path.exists() else inherited)


def entries(pipeline: str, name: str) -> list[Entry]:
    """A table's partitions. The list is made from its receipts if it has none yet."""
    return _entries_in(_folder(pipeline, name)) or _unlisted(pipeline, name, [])


def count(pipeline: str, name: str) -> int:
    """The number of the table's entries, found without reading them."""
    folder = _folder(pipeline, name)
    # Thousands of `Path` objects are slow to create, and only an environment needs them.
    return len(_paths(folder) if environment.name() else _names_in(folder))


def is_partitioned(pipeline: str, name: str) -> bool:
    if environment.name():
        return all(path.name != file_name({}) for path in _paths(_folder(pipeline, name)))
    return not _file(pipeline, name, {}).path.exists()


def tables() -> Iterator[tuple[str, str]]:
    """The pipeline and the name of each table that is listed."""
    roots = {data_dir(), environment.own_dir()}
    folders = (folder for root in roots for folder in root.glob("raw/*/_tables/*"))
    yield from sorted({(folder.parts[-3], folder.name) for folder in folders})


def complete(pipeline: str, name: str) -> None:
    """List the partitions that the warehouse has, if the raw layer can rebuild them."""
    for entry in _unlisted(pipeline, name, _entries_in(_folder(pipeline, name))):
        entry.save()


def start(pipeline: str, name: str) -> None:
    """Make the list of a table that has none, as after an upgrade."""
    if not _folder(pipeline, name).exists():
        complete(pipeline, name)


def unlist_own(table: Table) -> None:
    """Remove an environment's entries for a table or a partition whose rows it has dropped."""
    own = _file(table.warehouse.pipeline or "", table.name, table.values).path
    has_others = table.warehouse.is_own(table.name, {})
    for path in [own] if has_others else _paths_in(own.parent):
        path.unlink(missing_ok=True)


def task_of(builder: list[Any]) -> TaskDefinition:
    """The task that a receipt names."""
    module, family, parameters = builder
    try:
        # By its module first, since Luigi refuses a name that two modules have.
        found = getattr(module_of_tasks(module), family, None)
        task = (found or luigi.task_register.Register.get_task_cls(family)).from_str_params(
            parameters
        )
    # The user's module may have any fault, even in its syntax.
    except Exception as error:
        raise EtlError(f"Its task, {module}:{family}, cannot be found: {error}") from None
    if not isinstance(task, TaskDefinition):
        raise EtlError(f"{module}:{family} is no longer an etl task.")
    return task


def module_of_tasks(name: str) -> ModuleType:
    """The module that a receipt names, imported if need be."""
    if name == importable_name("__main__"):
        name = "__main__"
    if name not in sys.modules:
        _allow_imports_from(Path.cwd())
        # What it reads at import is an input of its own tasks, as after any other import.
        with observation.apart():
            importlib.import_module(name)
    return sys.modules[name]


def has_same_logic(receipt: Receipt, definition: Definition) -> bool:
    """Whether the receipt's rows came from this code and these settings, with other parameters."""
    try:
        present = lineage.definition_of_sibling(task_of(receipt.builder), definition)
    # Its task may be gone, or need files that are in another data folder.
    except Exception:
        return False
    return receipt.stored.get("logic") == lineage.logic_digest(receipt.recipe.task, present)


def loaders(pipeline: str, name: str) -> list[list[str]]:
    """The module and the family of each class that has loaded the table, the latest first."""
    folder = _folder(pipeline, name)
    layers = filter(Path.exists, (folder, environment.own_path(folder)))
    versions = tuple((layer, layer.stat().st_mtime_ns) for layer in layers)
    return _loaders(folder, versions) if versions else []


@functools.lru_cache(maxsize=16)
def _loaders(folder: Path, versions: object) -> list[list[str]]:
    listed = sorted(_entries_in(folder), key=lambda entry: entry.built_at, reverse=True)
    return [list(names) for names in dict.fromkeys(tuple(entry.builder[:2]) for entry in listed)]


@functools.cache
def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _unlisted(pipeline: str, name: str, listed: list[Entry]) -> list[Entry]:
    """Entries for the warehouse's other partitions, if the raw layer can rebuild them."""
    known = {partition_key(entry.partition) for entry in listed}
    return [
        _adopted(pipeline, name, receipt)
        for (_, key), receipt in Warehouse.of(pipeline).receipts(name).items()
        if key not in known and not lacking_from_raw(receipt)
    ]


def _adopted(pipeline: str, name: str, receipt: Receipt) -> Entry:
    built_at, stored = receipt.built_at.isoformat(), receipt.stored
    partition, files = stored["partition"], files_in(receipt)
    return Entry(pipeline, name, partition, receipt.builder, built_at, stored, files=files)


def _folder(pipeline: str, name: str) -> Path:
    # No folder of a task's starts with an underscore.
    return data_dir() / "raw" / pipeline / "_tables" / name


def file_name(partition: dict[str, Any]) -> str:
    key = partition_key(partition)
    values = disk.safe_name("-".join(map(str, json.loads(key or "{}").values())) or "all")
    return f"{values}.{digest(key)[:8]}.json"


def _file(pipeline: str, name: str, partition: dict[str, Any]) -> StateFile:
    """The entry's file in this run's environment, or in production if there is none."""
    return StateFile(environment.own_path(_folder(pipeline, name)) / file_name(partition), FORMAT)


def _paths(folder: Path) -> list[Path]:
    """An environment lists the partitions that it has built, and they hide production's."""
    listed = _paths_in(folder)
    if not (environment.name() and (own := _paths_in(environment.own_path(folder)))):
        return listed
    samples = (_read(StateFile(path, FORMAT)) for path in (*listed[:1], own[0]))
    is_divided_alike = len({frozenset(entry.partition) for entry in samples if entry}) < 2
    by_name = {path.name: path for path in (*(listed if is_divided_alike else ()), *own)}
    return [by_name[name] for name in sorted(by_name)]


def _paths_in(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_names_in(folder))]


def _names_in(folder: Path) -> list[str]:
    with observation.untracked():
        names = os.listdir(folder) if folder.exists() else []  # noqa: PTH208
    return [name for name in names if name.endswith(".json")]


def _entries_in(folder: Path) -> list[Entry]:
    return [entry for path in _paths(folder) if (entry := _read(StateFile(path, FORMAT)))]


def _read(file: StateFile) -> Entry | None:
    with observation.untracked():
        values = file.read()
    return Entry(**values) if values else None
