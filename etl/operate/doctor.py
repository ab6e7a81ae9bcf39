"""Tries each source and warehouse with one small request that changes nothing."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from luigi.task import flatten

from etl.core import alerts
from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.core.words import plural
from etl.engine.task import Task
from etl.export import Export
from etl.operate.pipelines import Job
from etl.sources.download import Download
from etl.sources.source import Source
from etl.warehouse.base import Warehouse
from etl.warehouse.duckdb.warehouse import DuckDB

Probes = dict[str, Callable[[], str]]


@dataclass(frozen=True)
class Diagnosis:
    pipeline: str
    subject: str
    ok: bool
    message: str


def examine(jobs: list[Job]) -> Iterator[Diagnosis]:
    """Check the data folder, the alerts, and each job's sources and warehouse."""
    yield _diagnose("", "data folder", partial(_probe_folder, data_dir()))
    yield _diagnose("", "alerts", lambda: f"{len(alerts.destinations())} set; none was sent")
    seen: set[str] = set()
    for job in jobs:
        try:
            task = job.task()
            probes = _source_probes(job)
            warehouse = Warehouse.of(task.pipeline if isinstance(task, Task) else job.name)
        except EtlError as error:
            yield Diagnosis(job.name, "settings", False, str(error))
            continue
        if str(warehouse) not in seen:
            seen.add(str(warehouse))
            probes["warehouse"] = partial(_probe_warehouse, warehouse)
        for subject, probe in probes.items():
            yield _diagnose(job.name, subject, probe)


def _source_probes(job: Job) -> Probes:
    """Return the pipeline's own `probes()`, or else one for each class of source or export."""
    if own := job.provided("probes"):
        return dict(own())
    # A `Walk` would need the warehouse to be up.
    tasks = [job.task()]
    for task in tasks:
        tasks += [needed for needed in flatten(task.requires()) if needed not in tasks]
    return {
        task.task_family: task.probe
        for task in tasks
        if isinstance(task, Download | Source | Export)
    }


def _diagnose(pipeline: str, subject: str, probe: Callable[[], str]) -> Diagnosis:
    try:
        return Diagnosis(pipeline, subject, True, probe())
    except (EtlError, OSError) as error:
        return Diagnosis(pipeline, subject, False, str(error))


def _probe_folder(path: Path) -> str:
    existing = next(place for place in (path, *path.parents) if place.exists())
    if not os.access(existing, os.W_OK):
        raise EtlError(f"{existing} is not writable. Change its permissions, or the setting.")
    return f"{path} {'is writable' if existing == path else 'will be created'}"


def _probe_warehouse(warehouse: Warehouse) -> str:
    if isinstance(warehouse, DuckDB) and not warehouse.path.exists():
        return _probe_folder(warehouse.path)
    warehouse.query("SELECT 1 AS one")
    return f"{warehouse} answers, and holds {plural(len(warehouse.receipts()), 'load')}"
