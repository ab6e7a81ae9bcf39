"""Parses the `[PIPELINE|MODULE:Task]... [task options]` part of a command line."""

from typing import Annotated

import luigi
import typer

from etl.core.errors import EtlError
from etl.core.settings import flag
from etl.engine.task import Task
from etl.operate.pipelines import Job

# Typer leaves the options that it does not know among the arguments.
TAKES_TASK_OPTIONS = {"ignore_unknown_options": True}

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PIPELINE|MODULE:Task]... [task options]",
        help="The pipelines or tasks, and their parameters. Default: the configured pipelines.",
    ),
]
Force = Annotated[
    list[str] | None,
    typer.Option(metavar="TASK", help="Rebuild the tasks of this class, and what then changes."),
]


def parse(
    words: list[str] | None, *, unattended: bool = False, env: str | None = None
) -> tuple[list[Job], dict[str, str]]:
    """Return the named jobs and their task options. Raises if no job takes one of the options."""
    names: list[str] = []
    options: dict[str, str] = {}
    rest = list(words or [])
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            names.append(word)
            continue
        option, has_value, value = word[2:].partition("=")
        if not has_value:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else ""
        options[option.replace("-", "_")] = value
    jobs = Job.named(names, unattended=unattended)
    for job in jobs if env else ():
        if "env" in job.parameters():
            raise EtlError(
                f"{job.family} has a parameter env, and --env is also etl's own option. Set the "
                f"parameter under [pipelines.{job.name}.options], and an environment with ETL_ENV."
            )
    taken = {name: kind for job in jobs if options for name, kind in job.parameters().items()}
    for option, value in options.items():
        if option not in taken:
            known = ", ".join(map(flag, taken)) or "no options"
            raise EtlError(f"There is no option {flag(option)}. These tasks take {known}.")
        if not value and not isinstance(taken[option], luigi.BoolParameter):
            raise EtlError(f"{flag(option)} needs a value.")
    return jobs, {option: value or "true" for option, value in options.items()}


def known_tasks(families: list[str] | None, jobs: list[Job]) -> list[str]:
    """Return the class names that an option was given. Raises if there is no such class."""
    if not families:
        return []
    pipelines = {getattr(job.task_class(), "pipeline", job.name) for job in jobs}
    classes = _descendants(Task)
    if unknown := set(families) - {cls.get_task_family() for cls in classes}:
        near = {cls.get_task_family() for cls in classes if cls.pipeline in pipelines}
        known = ", ".join(sorted(name for name in near if not name.startswith("_")))
        raise EtlError(f"There is no etl task {min(unknown)}. There are: {known}.")
    return families


def _descendants(cls: type[Task]) -> set[type[Task]]:
    return set(children := cls.__subclasses__()).union(*map(_descendants, children))
