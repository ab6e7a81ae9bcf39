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
