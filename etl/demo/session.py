"""Starts the invented services and points this process's settings at them."""

import contextlib
import importlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import tomli_w

from etl.core.errors import EtlError

FOLDER = Path("data/demo")


def config_file(folder: Path = FOLDER) -> Path:
    return folder.absolute() / "etl.toml"


def use_settings(folder: Path = FOLDER) -> None:
    """Drop the user's own settings, so that nothing can reach real data."""
    for name in [name for name in os.environ if name.startswith("ETL_")]:
        del os.environ[name]
    os.environ["ETL_CONFIG"] = str(config_file(folder))
    # A proxy could not reach this machine's loopback.
    os.environ["no_proxy"] = "127.0.0.1"


@contextlib.contextmanager
def services(pipelines: Iterable[str], folder: Path = FOLDER) -> Iterator[None]:
    """Each pipeline's module here has `serve(folder)`, yielding its settings, and `results()`."""
    sources = folder.absolute() / "invented-sources"
    if folder.exists() and any(folder.iterdir()) and not sources.exists():
        raise EtlError(f"{folder} holds files that the demo did not make. Move them away.")
    use_settings(folder)
    settings: dict[str, object] = {"data_dir": str(folder.absolute()), "invented": True}
    with contextlib.ExitStack() as stack:
        for name in pipelines:
            (sources / name).mkdir(parents=True, exist_ok=True)
            module = importlib.import_module(f"etl.{name}.demo")
            settings[name] = stack.enter_context(module.serve(sources / name))
        heading = (
            "# Written by `etl demo`. Every source here is invented, and served on loopback.\n"
        )
        config_file(folder).write_text(heading + tomli_w.dumps(settings), encoding="utf-8")
        yield


def results(pipeline: str) -> str:
    return str(importlib.import_module(f"etl.{pipeline}.demo").results())
