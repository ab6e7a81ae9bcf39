"""Dependable Luigi batch pipelines. These names are all that a pipeline needs."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from etl.core import command, history
from etl.core.disk import log
from etl.core.errors import EtlError
from etl.core.fetch import Fetch
from etl.core.raw import Batch, Batches, Raw
from etl.core.run import started
from etl.core.settings import Options, PipelineSettings, Settings, Url
from etl.core.targets import File
from etl.core.task import SourceParameter, Task
from etl.core.version import VERSION as __version__
from etl.sources.download import Download
from etl.sources.http import Http

if TYPE_CHECKING:
    from etl.sources.tables import Column, Spelling
    from etl.stage import (
        SqlTask,
        accepted,
        between,
        not_null,
        quarantined_at_most,
        row_count,
        satisfies,
        shrinks_at_most,
        unique,
    )
    from etl.warehouse.base import Warehouse
    from etl.warehouse.load import LoadTask
    from etl.warehouse.rows import Rows
    from etl.warehouse.table import Table

__all__ = [
    "Batch",
    "Batches",
    "Column",
    "Download",
    "EtlError",
    "Fetch",
    "File",
    "Http",
    "LoadTask",
    "Options",
    "PipelineSettings",
    "Raw",
    "Rows",
    "Settings",
    "SourceParameter",
    "Spelling",
    "SqlTask",
    "Table",
    "Task",
    "Url",
    "Warehouse",
    "__version__",
    "accepted",
    "between",
    "log",
    "not_null",
    "quarantined_at_most",
    "row_count",
    "satisfies",
    "shrinks_at_most",
    "started",
    "unique",
]

# A pipeline with no tables should not pay for these at start-up.
_IMPORTED_ON_USE = ("etl.warehouse.load", "etl.sources.tables", "etl.stage")


def _import_on_use(name: str) -> Any:
    for module in map(importlib.import_module, _IMPORTED_ON_USE if name in __all__ else ()):
        if hasattr(module, name):
            globals()[name] = getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module 'etl' has no attribute {name!r}")


# Hidden from mypy, which would let any name pass.
if not TYPE_CHECKING:
    __getattr__ = _import_on_use

history.keep()
if command.is_luigi_command(sys.argv):
    command.configure(sys.argv)
