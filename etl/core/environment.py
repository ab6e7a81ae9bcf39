"""Where a run keeps what it makes: in the data folder, or in an environment's folder within it.

An environment is a layer over production. It holds only the outputs that differ from production's,
and reads all others where they are.
"""

from pathlib import Path

from etl.core import run
from etl.core.settings import data_dir

FOLDER = "environments"


def name() -> str:
    """Return the name of this run's environment. Empty in production."""
    return run.current().options.env


def own_dir() -> Path:
    """Return the part of the data folder that this run may write to. In production, all of it."""
    return run.current().once("own_dir", lambda: folder_of(name()) if name() else data_dir())


def folder_of(environment: str) -> Path:
    return data_dir() / FOLDER / environment


def own_path(path: Path) -> Path:
    """Return where this run writes a file that production keeps at `path`."""
    if not name():
        return path
    whole = path.resolve() if ".." in path.parts else path
    if whole.is_relative_to(data_dir()):
        return own_dir() / whole.relative_to(data_dir())
    return own_dir().joinpath("elsewhere", *whole.parts[1:])
