"""Dependable Luigi batch pipelines. A pipeline needs these, `etl.sources` and `etl.stage`."""

import importlib
from typing import TYPE_CHECKING, Any

from etl.core.imports import collector_paused

with collector_paused():
    from etl.core import alerts, duck
    from etl.core.digests import digest, file_digest
    from etl.core.errors import EtlError, one_line, printable
    from etl.core.log import log
    from etl.core.observation import untracked
    from etl.core.run import is_offline, started
    from etl.core.settings import Many, Options, PipelineSettings, Settings, Url, data_dir
    from etl.core.version import VERSION as __version__
    from etl.engine import hooks as _hooks
    from etl.engine.definition import SourceParameter
    from etl.engine.fetch import Fetch
    from etl.engine.report import Report
    from etl.engine.task import Task
    from etl.sources.download import Download
    from etl.sources.http import Http
    from etl.storage import disk
    from etl.storage import run_notes as faults
    from etl.storage.batches import Batch, Batches
    from etl.storage.files import File
    from etl.storage.outbox import Message, Outbox
    from etl.storage.raw import Raw
    from etl.storage.state import StateFile

if TYPE_CHECKING:
    from etl.export import Export
    from etl.sources.api.fetch import ApiFetch
    from etl.sources.databases.fetch import DatabaseFetch
    from etl.sources.folders.fetch import FolderFetch
    from etl.sources.rows import Rows
    from etl.sources.tables import Column, Spelling
    from etl.stage import (
        SqlTask,
        StageTask,
        accepted,
        between,
        fresh,
        not_null,
        quarantined_at_most,
        references,
        row_count,
        satisfies,
        shrinks_at_most,
        unique,
    )
    from etl.warehouse.base import Warehouse
    from etl.warehouse.loads.rules import Child
    from etl.warehouse.loads.task import LoadTask
    from etl.warehouse.models.task import Model
    from etl.warehouse.table import Table

# fmt: off
__all__ = [  # noqa: RUF022
    # Tasks
    "Download", "Fetch", "LoadTask", "Model", "Report", "SourceParameter", "SqlTask", "StageTask",
    "Task",
    # Sources, and the way out
    "ApiFetch", "DatabaseFetch", "Export", "FolderFetch",
    # Targets, and the rows for them
    "Batch", "Batches", "Child", "File", "Raw", "Rows", "Table", "Warehouse",
    # Reading and checking
    "Column", "Http", "Spelling", "accepted", "between", "fresh", "not_null",
    "quarantined_at_most", "references", "row_count", "satisfies", "shrinks_at_most", "unique",
    # Settings, and the run under way
    "Many", "Options", "PipelineSettings", "Settings", "Url", "data_dir", "is_offline", "started",
    "untracked",
    # Telling people
    "EtlError", "Message", "Outbox", "alerts", "log", "one_line", "printable",
    # For a source that needs more than a download
    "StateFile", "digest", "disk", "duck", "faults", "file_digest",
    "__version__",
]
# fmt: on

# A pipeline with no tables should not pay for these at start-up.
_IMPORTED_ON_USE = {
    "ApiFetch": "etl.sources.api.fetch",
    "Child": "etl.warehouse.loads.rules",
    "Column": "etl.sources.tables",
    "DatabaseFetch": "etl.sources.databases.fetch",
    "Export": "etl.export",
    "FolderFetch": "etl.sources.folders.fetch",
    "LoadTask": "etl.warehouse.loads.task",
    "Model": "etl.warehouse.models.task",
    "Rows": "etl.sources.rows",
    "Spelling": "etl.sources.tables",
    "Table": "etl.warehouse.table",
    "Warehouse": "etl.warehouse.base",
}


def _import_on_use(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("etl.testing")
    if name not in __all__:
        raise AttributeError(f"module 'etl' has no attribute {name!r}")
    with collector_paused():
        # The others are the checks and the tasks that run them.
        module = importlib.import_module(_IMPORTED_ON_USE.get(name, "etl.stage"))
    globals()[name] = getattr(module, name)
    return globals()[name]


# Hidden from mypy, which would let any name pass.
if not TYPE_CHECKING:
    __getattr__ = _import_on_use


def __dir__() -> list[str]:
    return __all__


_hooks.install()
