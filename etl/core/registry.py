"""The pipelines that installed packages register, the built-in ones among them."""

import functools
from collections.abc import Mapping

from etl.core import observation

ENTRY_POINTS = "etl.pipelines"


@functools.cache
def installed_pipelines() -> Mapping[str, str]:
    """The last task of each, as `MODULE:Task`, by the pipeline's name. Imports none of them."""
    from importlib.metadata import entry_points

    with observation.untracked():
        return dict(sorted((entry.name, entry.value) for entry in entry_points(group=ENTRY_POINTS)))
