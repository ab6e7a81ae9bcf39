"""Starts the invented services and points this process's settings at them.

A demo is a module `demo` in a pipeline's package. Its `serve(folder)` is a context manager that
yields the pipeline's settings, and its `results()` is the text to show after a run. It may have an
`ORDER` among the demos.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import tomli_w

from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.registry import installed_pipelines
from etl.operate import pipelines
from etl.storage import disk

FOLDER = Path("data/demo")


def config_file(folder: Path = FOLDER) -> Path:
    return folder.absolute() / "etl.toml"


def use_settings(folder: Path = FOLDER) -> None:
    """Switch to the demo's settings, and drop the user's, so that nothing reaches real data."""
    for name in [name for name in os.environ if name.startswith("ETL_")]:
        del os.environ[name]
    os.environ["ETL_CONFIG"] = str(config_file(folder))
    # A proxy could not reach this machine's loopback.
    os.environ["no_proxy"] = "127.0.0.1"


@contextlib.contextmanager
def services(names: Sequence[str], folder: Path = FOLDER) -> Iterator[dict[str, ModuleType]]:
    """Serve the sources of the named pipelines, or of all. Yields their `demo` modules."""
    sources = folder.absolute() / "invented-sources"
    if folder.exists() and any(folder.iterdir()) and not sources.exists():
        raise EtlError(f"{folder} holds files that the demo did not make. Move them away.")
    own_tasks = _configured_tasks()
    demos = _demos(names, {**installed_pipelines(), **own_tasks})
    disk.make_private_folder(folder)
    use_settings(folder)
    settings: dict[str, object] = {"data_dir": str(folder.absolute()), "invented": True}
    if own_tasks.keys() & demos.keys():
        settings["pipelines"] = {
            name: {"task": own_tasks[name]} if name in own_tasks else {} for name in demos
        }
    with contextlib.ExitStack() as stack:
        for name, demo in demos.items():
            (sources / name).mkdir(parents=True, exist_ok=True)
            settings[name] = stack.enter_context(demo.serve(sources / name))
        heading = (
            "# Written by `etl demo`. Every source here is invented, and served on loopback.\n"
        )
        config_file(folder).write_text(heading + tomli_w.dumps(settings), encoding="utf-8")
        yield demos


def _configured_tasks() -> dict[str, str]:
    """Return the last tasks of the user's own pipelines. No other setting reaches the demo."""
    try:
        tasks = pipelines.last_tasks()
    except EtlError as error:
        log.warning("The demo leaves out the configured pipelines. %s", error)
        return {}
    return {name: task for name, task in tasks.items() if name not in installed_pipelines()}


def _demos(names: Sequence[str], tasks: Mapping[str, str]) -> dict[str, ModuleType]:
    """Import the named pipelines' `demo` modules in that order, or else all of them."""
    chosen = {name: tasks[name] for name in names or tasks if name in tasks}
    modules = pipelines.submodules("demo", chosen)
    imported = {name: pipelines.import_module(module) for name, module in modules.items()}
    demos = {name: module for name, module in imported.items() if hasattr(module, "serve")}
    if unknown := [name for name in names if name not in demos]:
        raise EtlError(f"The demo has no {unknown[0]}. It has {', '.join(_demos([], tasks))}.")
    order = names or sorted(demos, key=lambda name: getattr(demos[name], "ORDER", math.inf))
    return {name: demos[name] for name in order}
