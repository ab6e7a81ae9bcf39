"""Finds the Luigi task that a pipeline's name, or `MODULE:Task`, stands for.

A pipeline is registered by an entry point or by a `[pipelines.NAME]` table. Its optional parts are
found by name in its package: `probes()`, `UNATTENDED_TASK`, and the modules `demo` and `page`.
"""

import contextlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Self
from zoneinfo import ZoneInfo

import luigi
from pydantic import ConfigDict, Field, field_validator

from etl.core.errors import EtlError
from etl.core.registry import installed_pipelines
from etl.core.settings import Options, Section, config_path, flag, section_values
from etl.engine import journal
from etl.engine.definition import pipeline_of

_TASK = r"\w[\w.]*:\w+"


class Pipeline(Options):
    """One `[pipelines.NAME]` table."""

    task: str | None = Field(default=None, pattern=f"^{_TASK}$")
    options: dict[str, Any] = {}
    workers: int = Field(default=1, ge=1)
    cron: str | None = None
    timezone: ZoneInfo = ZoneInfo("UTC")
    paused: bool = False
    retries: int = Field(default=2, ge=0, le=100)
    retry_minutes: float = Field(default=10, ge=0, le=1e6)
    time_limit_minutes: float = Field(default=360, gt=0, le=1e6)
    max_data_age_hours: float | None = Field(default=None, gt=0, le=1e6)

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, expression: str) -> str:
        from cronsim import CronSim, CronSimError

        # cronsim would take a sixth field for seconds, and run sixty times as often as meant.
        if len(expression.split()) != 5:
            raise ValueError("should have five fields: minute, hour, day, month and weekday")
        try:
            next(CronSim(expression, datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise ValueError(str(error) or "names no time that exists") from None
        return expression

    def next_time(self, after: datetime) -> datetime | None:
        """The first scheduled time later than `after`, in UTC."""
        from cronsim import CronSim

        if self.cron is None:
            return None
        times = (t.astimezone(UTC) for t in CronSim(self.cron, after.astimezone(self.timezone)))
        # In the hour that repeats in autumn, cronsim may offer a time that has just passed.
        return next(time for time in times if time > after)


class Pipelines(Section):
    section: ClassVar[str] = "pipelines"

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Pipeline] = Field(init=False)


def configured() -> dict[str, Pipeline]:
    """Return the `[pipelines.NAME]` tables, or else the installed pipelines that have a setting."""
    listed = Pipelines.load().model_extra
    return listed or {name: Pipeline() for name in installed_pipelines() if section_values(name)}


def last_tasks() -> dict[str, str]:
    """Return `MODULE:Task` for each pipeline that is installed, or configured with a task."""
    given = {name: pipeline.task for name, pipeline in configured().items() if pipeline.task}
    return {**installed_pipelines(), **given}


def submodules(kind: str, tasks: Mapping[str, str] | None = None) -> dict[str, str]:
    """The full name of each pipeline's module `kind`, such as `page`, for those that have one.

    A module that several pipelines share goes to the first of them.
    """
    owners: dict[str, str] = {}
    for name, task in (last_tasks() if tasks is None else tasks).items():
        candidates = (f"{package}.{kind}" for package in _with_parents(task.partition(":")[0]))
        if found := next(filter(_exists, candidates), None):
            owners.setdefault(found, name)
    return {name: module for module, name in owners.items()}


def _with_parents(module: str) -> list[str]:
    """Return a module's name, and those of the packages around it, nearest first."""
    parts = module.split(".")
    names = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
    return [name for name in names if name != "etl"]


def _exists(module: str) -> bool:
    _make_importable(module)
    # This imports the packages around it. If that fails, running the pipeline says why.
    with contextlib.suppress(Exception):
        return importlib.util.find_spec(module) is not None
    return False


def is_last_task(name: str, pipeline: Pipeline, family: str) -> bool:
    """Whether `family` is the pipeline's last task. True if the last task is not known."""
    target = pipeline.task or installed_pipelines().get(name)
    # A run that could not even begin is recorded under the pipeline's name.
    if target is None or family in (name, target.partition(":")[2]):
        return True
    # Health must be readable while the pipeline's code cannot be imported.
    with contextlib.suppress(Exception):
        return Job(name, unattended=True).family == family
    return False


class Job:
    """A pipeline's last task, with the options that the settings give it."""

    def __init__(self, given: str, *, unattended: bool = False) -> None:
        self.settings = configured().get(given, Pipeline())
        target = given if ":" in given else last_tasks().get(given)
        if target is None:
            known = ", ".join({**installed_pipelines(), **configured()})
            raise EtlError(
                f"There is no pipeline {given} with a task. Give one of {known} or MODULE:Task, or "
                f'put task = "MODULE:Task" under [pipelines.{given}] in {config_path()}.'
            )
        if not re.fullmatch(_TASK, target):
            raise EtlError(f"{target} is not MODULE:Task, such as orders:LoadOrders for orders.py.")
        self.module, _, self._family = target.partition(":")
        package = pipeline_of(self.module)
        self.name = journal.name_of(package, self._family) if ":" in given else given
        self.is_named = ":" not in given
        # `UNATTENDED_TASK` does not apply if the settings name a task of another package, or
        # replace an installed pipeline's own task.
        is_own = not self.settings.task or (given == package and given not in installed_pipelines())
        self._is_unattended = unattended and self.is_named and is_own

    @property
    def family(self) -> str:
        return self.task_class().get_task_family() if self._is_unattended else self._family

    def provided(self, name: str) -> Any:
        """Look up a name in the task's module, then in the packages around it. None if absent."""
        modules = map(import_module, _with_parents(self.module))
        return next((getattr(module, name) for module in modules if hasattr(module, name)), None)

    @classmethod
    def named(cls, names: Sequence[str], *, unattended: bool = False) -> list[Self]:
        """Return a job for each name, or with no names for each configured pipeline."""
        if not (names or configured()):
            raise EtlError(
                f"Name a pipeline ({', '.join(installed_pipelines())}) or MODULE:Task, "
                f"or add a [pipelines.NAME] section to {config_path()}."
            )
        return [cls(name, unattended=unattended) for name in names or configured()]

    def task_class(self) -> type[luigi.Task]:
        found = self.provided("UNATTENDED_TASK") if self._is_unattended else None
        found = found or getattr(import_module(self.module), self._family, None)
        if not (isinstance(found, type) and issubclass(found, luigi.Task)):
            raise EtlError(f"{self.module} has no task {self._family}.")
        return found

    def parameters(self) -> dict[str, luigi.Parameter[Any]]:
        return dict(self.task_class().get_params())

    def task(self, options: Mapping[str, str] | None = None) -> luigi.Task:
        """Create the task. Of the command line's `options`, those that it lacks are ignored."""
        parameters = self.parameters()
        if unknown := self.settings.options.keys() - parameters.keys():
            raise EtlError(f"pipelines.{self.name}.options: {self.family} has no {min(unknown)}.")
        texts = journal.option_texts({**self.settings.options, **(options or {})})
        values = {
            name: _parsed(name, parameters[name], text)
            for name, text in texts.items()
            if name in parameters
        }
        try:
            return self.task_class()(**values)
        except (ValueError, luigi.parameter.ParameterException) as error:
            lacking = re.search(r"requires the '(\w+)' parameter", str(error))
            cause = f"needs {flag(lacking[1])}." if lacking else f"has a bad option: {error}"
            raise EtlError(f"{self.family} {cause}") from None


def _parsed(name: str, parameter: luigi.Parameter[Any], text: str) -> object:
    try:
        value = parameter.parse(text)
        # Luigi parses `5` as a list, and finds out only when it serializes the value.
        parameter.serialize(value)
        return value
    except (ValueError, TypeError, SyntaxError, luigi.parameter.ParameterException) as error:
        raise EtlError(f"{flag(name)} has a bad value: {error}.") from None


def import_module(name: str) -> Any:
    """Import a pipeline's module, which may be the user's own, in the working directory."""
    _make_importable(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise EtlError(f"Cannot import {name} from {Path.cwd()}: {error}.") from None


def _make_importable(module: str) -> None:
    if not module.startswith("etl.") and str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
