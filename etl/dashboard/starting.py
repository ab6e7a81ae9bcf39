"""Lets a pipeline's page start that pipeline."""

from collections.abc import Mapping

from etl.core.settings import flag
from etl.dashboard import layout


def button(
    label: str, pipeline: str, options: Mapping[str, str] | None = None, *, offline: bool = False
) -> None:
    """The command that runs a pipeline with these options."""
    given = [f"{flag(name)}={value}" for name, value in (options or {}).items()]
    layout.command(["etl", "run", pipeline, *given, *["--offline"] * offline])


def backfill(
    task: str,
    *,
    first: str = "",
    last: str = "",
    options: Mapping[str, str] | None = None,
    stale: bool = False,
) -> None:
    """The command that builds a range of a task's periods, or its stale partitions."""
    given = [f"{flag(name)}={value}" for name, value in (options or {}).items()]
    which = ["--stale"] if stale else ["--from", first, "--to", last]
    layout.command(["etl", "backfill", task, *which, *given])
