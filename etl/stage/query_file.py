"""The .sql file that belongs to a class of task."""

import inspect
from pathlib import Path

from etl.core.errors import EtlError
from etl.engine.project_files import note_file
from etl.sources.tables import snake_case
from etl.storage import disk


def query_file(cls: type, base: type, example: str = ".") -> Path:
    """The class's own, as stage_orders.sql for StageOrders, or else its nearest parent's."""
    paths = [
        Path(module).with_name(f"{snake_case(ancestor.__name__)}.sql")
        for ancestor in cls.__mro__[: cls.__mro__.index(base)]
        if (module := getattr(inspect.getmodule(ancestor), "__file__", None))
    ]
    for path in paths:
        if path.is_file():
            return path
        # Should the class get a query of its own later, that takes the place of an inherited one.
        note_file(path)
    where = disk.shown(paths[0]) if paths else "a .sql file beside its module"
    raise EtlError(f"{cls.__name__} needs a query in {where}{example}")
