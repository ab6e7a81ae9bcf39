"""The `etl` commands that the dashboard may start. Each is a list of words, never shell text."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import luigi
from luigi.task_register import Register

from etl.core.errors import EtlError
from etl.core.settings import flag
from etl.engine.definition import pipeline_of
from etl.engine.request import MASKED
from etl.engine.task import Task
from etl.operate.backfill import Backfill
from etl.operate.pipelines import Job, configured, last_tasks
from etl.operate.runs import PastRun

# The commands' own options. A task's parameter of the same name has to come after `--`.
OWN_OPTIONS = frozenset(
    [
        "--allow-shrink",
        "--env",
        "--force",
        "--from",
        "--help",
        "--json",
        "--offline",
        "--same-source",
        "--stale",
        "--start-over",
        "--to",
        "--unattended",
        "--workers",
    ]
)

BACKFILL_TASK = f"{Backfill.__module__}:{Backfill.__name__}"

Options = Mapping[str, str]


@dataclass(frozen=True)
class Command:
    """An `etl` command that the dashboard shows, and may start."""

    name: str
    # A pipeline, or `MODULE:Task`.
    target: str
    task_options: tuple[str, ...] = ()
    own_options: tuple[str, ...] = ()

    @property
    def words(self) -> list[str]:
        """The command line, as a list of arguments."""
        names = {option.partition("=")[0] for option in self.task_options}
        if names & OWN_OPTIONS or self.target.startswith("-"):
            return ["etl", self.name, *self.own_options, "--", self.target, *self.task_options]
        return ["etl", self.name, self.target, *self.task_options, *self.own_options]

    @property
    def is_allowed(self) -> bool:
        """Only a configured pipeline may be started, or a task in the package of one."""
        if ":" in self.target:
            return _package(self.target) in map(_package, startable().values())
        return self.target in startable()


def startable() -> dict[str, str]:
    """Return the last task of each configured pipeline, as `MODULE:Task`."""
    tasks = last_tasks()
    return {name: tasks[name] for name in configured() if name in tasks}


def run(
    target: str, options: Options | None = None, *, force: Sequence[str] = (), offline: bool = False
) -> Command:
    own = [*(f"--force={family}" for family in force), *_switches(offline=offline)]
    return Command("run", target, _task_options(options), tuple(own))


def plan(target: str, options: Options | None = None, *, force: Sequence[str] = ()) -> Command:
    return replace(run(target, options, force=force), name="plan")


def backfill(
    task: str, first: str = "", last: str = "", options: Options | None = None, **switches: bool
) -> Command:
    """Return an `etl backfill` command. The switches are `stale`, `force` and `offline`."""
    span = [f"--from={first}", f"--to={last}"] if first or last else []
    return Command("backfill", task, _task_options(options), (*span, *_switches(**switches)))


def retry(past: PastRun) -> Command | None:
    """Return the command that repeats a run, or None if the history lacks some of its options.

    Options that apply to one run only, such as `--allow-shrink`, are left out.
    """
    command = _same_command(past)
    if command and past.request and (workers := _workers(past.request.command)):
        return replace(command, own_options=(*command.own_options, f"--workers={workers}"))
    return command


def _workers(words: Sequence[str]) -> str | None:
    """Return the value of `--workers`. Arguments after `--` belong to the task, and are skipped."""
    own = itertools.takewhile(lambda word: word != "--", words)
    parts = (part for word in own for part in word.split("=", 1))
    given = (value for name, value in itertools.pairwise(parts) if name == "--workers")
    return next(filter(str.isdecimal, given), None)


def _same_command(past: PastRun) -> Command | None:
    last_task, request = startable().get(past.pipeline, ""), past.request
    if request is None:
        is_whole = past.family in (past.pipeline, last_task.partition(":")[2])
        if is_whole and not past.other_options:
            return run(past.pipeline, offline=past.offline)
        return None
    force = request.options.get("force", [])
    if "--unattended" in request.command and request.is_as_set:
        command = run(past.pipeline, force=force, offline=past.offline)
        return replace(command, own_options=(*command.own_options, "--unattended"))
    is_same_class = request.task.partition(":")[2] == last_task.partition(":")[2]
    is_last = is_same_class and _package(request.task) == _package(last_task)
    options = {} if is_last and request.is_as_set else request.parameters
    if any(MASKED in value for value in options.values()):
        return None
    if request.task == BACKFILL_TASK:
        return backfill(**json.loads(options["arguments"]), offline=past.offline)
    target = past.pipeline if is_last else request.task
    return run(target, options, force=force, offline=past.offline)


def tasks_of(pipeline: str) -> dict[str, type[luigi.Task]]:
    """Return the task classes that a pipeline may use, by family. No task is created."""
    job = Job(pipeline)
    job.task_class()
    own, others = pipeline_of(job.module), set(map(_package, startable().values()))

    def belongs(cls: type[luigi.Task]) -> bool:
        package = pipeline_of(cls.__module__)
        # It may import any of the user's modules, except those of another pipeline.
        return package == own or not (package in others or cls.__module__.startswith("etl."))

    classes = map(_task_class, Register.task_names())
    return {
        cls.get_task_family(): cls
        for cls in classes
        if cls and issubclass(cls, Task) and belongs(cls) and not cls.__name__.startswith("_")
    }


def _task_class(family: str) -> type[luigi.Task] | None:
    """Return the class with this name, or None if two classes have it."""
    try:
        return Register.get_task_cls(family)  # type: ignore[no-any-return]
    except luigi.task_register.TaskClassException:
        return None


def _package(task: str) -> str:
    module = task.partition(":")[0]
    # `pipeline_of` would take `__main__` for the program that is running now.
    return module if module == "__main__" else pipeline_of(module)


def _task_options(options: Options | None) -> tuple[str, ...]:
    """Return `--name=value` for each option that has a value.

    Each is a single argument, so no value can be mistaken for another option.
    """
    given = {name: value for name, value in (options or {}).items() if value}
    for name, value in given.items():
        if not re.fullmatch(r"\w+", name) or "\0" in value:
            raise EtlError(f"The option {name!r} cannot be given on a command line.")
    return tuple(f"{flag(name)}={value}" for name, value in given.items())


def _switches(**switches: bool) -> list[str]:
    return [flag(name) for name, is_on in switches.items() if is_on]
