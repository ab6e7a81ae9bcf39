"""Lists environments, frees what they no longer need, and drops them."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import luigi

from etl.core import environment, run
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.engine import build
from etl.engine.definition import TaskDefinition
from etl.engine.walk import Walk
from etl.operate import runs
from etl.operate.status import known_pipelines
from etl.storage.state import StateFile
from etl.warehouse import partition_list
from etl.warehouse.base import Warehouse
from etl.warehouse.environments.overlay import FORMAT, Overlay, notes_folder


@dataclass(frozen=True)
class Summary:
    name: str
    last_run: datetime | None
    # The tables that it has built, in whole or in part.
    tables: list[str]
    files: int


def names() -> list[str]:
    """Return the names of the environments in this data folder."""
    # A folder of the user's own in the same place has no history.
    found = (path.parent.name for path in (data_dir() / environment.FOLDER).glob("*/history"))
    return sorted(filter(run.ENVIRONMENT_NAME.fullmatch, found))


def require_known() -> None:
    """Raise if the run's environment does not exist. A typo would show production's data."""
    if (name := environment.name()) and name not in names():
        raise EtlError(
            f"There is no environment {name}. `etl run --env {name}` makes it, and "
            "`etl env list` lists the existing ones."
        )


def summary(name: str) -> Summary:
    with run.pinned(run.RunOptions(env=name)):
        last = next(runs.past_runs(), None)
        tables = {table for warehouse in warehouses() for table, _ in _own_receipts(warehouse)}
        files = sum(1 for _ in environment.own_dir().rglob(".*.receipt"))
        return Summary(name, last.started if last else None, sorted(tables), files)


def warehouses() -> list[Overlay]:
    """Return the configured warehouses in which this run's environment has tables."""
    return list(filter(None, map(_noted_warehouse, _notes())))


def _notes() -> list[dict[str, Any]]:
    """Return the environment's record of each warehouse that it has used."""
    paths = sorted(notes_folder(environment.name()).glob("*.json"))
    return [note for path in paths if (note := StateFile(path, FORMAT).read())]


def _noted_warehouse(note: dict[str, Any]) -> Overlay | None:
    """Return the configured warehouse that a record names, if there still is one."""
    for pipeline in (note["pipeline"] or "", "", *known_pipelines()):
        # Another pipeline's warehouse may be one that has no environments.
        with contextlib.suppress(EtlError):
            found = Warehouse.of(pipeline)
            if isinstance(found, Overlay) and str(found.production) == note["warehouse"]:
                return found
    return None


def _own_receipts(warehouse: Overlay) -> list[tuple[str, Receipt]]:
    receipts = warehouse.own.receipts() if warehouse.own_tables() else {}
    return [(table, receipt) for (table, _), receipt in receipts.items()]


def drop_needless_copies() -> None:
    """Drop the environment's outputs for which production's are up to date again.

    Call this before a run. The run itself does so only for the stale tasks of its own graph.
    """
    with run.from_raw_layer():
        walk, tasks = Walk(), dict.fromkeys(_builders())
        ordered = dict.fromkeys(needed for task in tasks for needed in walk.graph(task))
        for task in ordered:
            if task in tasks and isinstance(task, TaskDefinition):
                build.return_to_production(task, walk)


def _builders() -> Iterator[luigi.Task]:
    """Yield the task of each of the environment's outputs, if its module is imported."""
    paths = sorted(environment.own_dir().rglob("*.receipt"))
    receipts = [Receipt.from_json(path.read_bytes(), path) for path in paths]
    for warehouse in warehouses():
        # The tasks that need a warehouse which is down will say so.
        with contextlib.suppress(EtlError):
            receipts += [receipt for _, receipt in _own_receipts(warehouse)]
    for receipt in receipts:
        if receipt and receipt.builder[0] in sys.modules:
            with contextlib.suppress(EtlError):
                yield partition_list.task_of(receipt.builder)


def drop(name: str) -> list[str]:
    """Remove an environment. Returns the objects in its schemas that etl did not make or drop."""
    with run.pinned(run.RunOptions(env=name)):
        if not environment.name():
            raise EtlError("That is production, not an environment. Nothing was dropped.")
        require_known()
        if runs.is_running([]):
            raise EtlError(f"A run in {name} is under way. Wait for it, and drop {name} then.")
        kept, folder = [], environment.own_dir()
        for note in filter(lambda note: note["is_server"], _notes()):
            if not (warehouse := _noted_warehouse(note)):
                raise EtlError(
                    f"{name} has tables in {note['warehouse']}, which no setting names. Run this "
                    f"again with that URL in ETL_WAREHOUSE. If it is gone, delete {folder}."
                )
            kept += warehouse.drop()
        # The history goes last. While it is there, an interrupted drop can be run again.
        for part in sorted(folder.iterdir(), key=lambda part: part.name == "history"):
            if part.is_dir() and not part.is_symlink():
                shutil.rmtree(part)
            else:
                part.unlink()
        folder.rmdir()
        return kept
