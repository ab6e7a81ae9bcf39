"""The pipelines that installed packages register, the built-in ones among them."""

import functools
from collections.abc import Mapping

from etl.core import observation

ENTRY_POINTS = "etl.pipelines"


@functools.cache
def installed_pipelines() -> Mapping[str, str]:
    """Return each pipeline's last task as `MODULE:Task`, by name. This imports none of them."""
    from importlib.metadata import entry_points

    with observation.untracked():
        return dict(sorted((entry.name, entry.value) for entry in entry_points(group=ENTRY_POINTS)))
