"""Dependable Luigi batch pipelines. These names are all that a pipeline needs."""

import sys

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
from etl.warehouse.base import Warehouse
from etl.warehouse.load import LoadTask
from etl.warehouse.rows import Rows
from etl.warehouse.table import Table

__all__ = [
    "Batch",
    "Batches",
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
    "Table",
    "Task",
    "Url",
    "Warehouse",
    "__version__",
    "log",
    "started",
]

history.keep()
if command.is_luigi_command(sys.argv):
    command.configure(sys.argv)
