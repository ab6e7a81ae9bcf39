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
    name: str
    # A pipeline, or `MODULE:Task`.
    target: str
    task_options: tuple[str, ...] = ()
    own_options: tuple[str, ...] = ()

    @property
    def words(self) -> list[str]:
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
    """The last task of each configured pipeline."""
    tasks = last_tasks()
    return {name: tasks[name] for name in configured() if name in tasks}


def run(
    target: str, options: Options | None = None, *, force: Sequence[str] = (), offline: bool = False
) -> Command:
    own = [*(f"--force={family}" for family in force), *_switches(offline=offline)]
    return Command("run", target, _spelled(options), tuple(own))


def plan(target: str, options: Options | None = None, *, force: Sequence[str] = ()) -> Command:
    return replace(run(target, options, force=force), name="plan")


def backfill(
    task: str, first: str = "", last: str = "", options: Options | None = None, **switches: bool
) -> Command:
    """The switches are `stale`, `force` and `offline`."""
    span = [f"--from={first}", f"--to={last}"] if first or last else []
    return Command("backfill", task, _spelled(options), (*span, *_switches(**switches)))


def retry(past: PastRun) -> Command | None:
    """What asks for the same again. None if the history does not tell.

    Answers that were for one run, such as `--allow-shrink`, are not given a second time.
    """
    command = _same_work(past)
    if command and past.request and (workers := _workers(past.request.command)):
        return replace(command, own_options=(*command.own_options, f"--workers={workers}"))
    return command


def _workers(words: Sequence[str]) -> str | None:
    """Those after `--` are the task's options."""
    own = itertools.takewhile("--".__ne__, words)
    parts = (part for word in own for part in word.split("=", 1))
    given = (value for name, value in itertools.pairwise(parts) if name == "--workers")
    return next(filter(str.isdecimal, given), None)


def _same_work(past: PastRun) -> Command | None:
    last_task, request = startable().get(past.pipeline, ""), past.request
    if request is None:
        is_whole = past.family in (past.pipeline, last_task.partition(":")[2])
        return (
            run(past.pipeline, offline=past.offline)
            if is_whole and not past.other_options
            else None
        )
    force = request.options.get("force", [])
    if "--unattended" in request.command and request.is_as_set:
        command = run(past.pipeline, force=force, offline=past.offline)
        return replace(command, own_options=(*command.own_options, "--unattended"))
    is_last = _package(request.task) == _package(last_task) and last_task.endswith(
        f":{request.task.partition(':')[2]}"
    )
    options = {} if is_last and request.is_as_set else request.parameters
    if any(MASKED in value for value in options.values()):
        return None
    if request.task == BACKFILL_TASK:
        return backfill(**json.loads(options["arguments"]), offline=past.offline)
    target = past.pipeline if is_last else request.task
    return run(target, options, force=force, offline=past.offline)


def tasks_of(pipeline: str) -> dict[str, type[luigi.Task]]:
    """The classes that its graph may have, by family. They are known without judging any."""
    job = Job(pipeline)
    job.task_class()
    own, others = pipeline_of(job.module), set(map(_package, startable().values()))

    def belongs(cls: type[luigi.Task]) -> bool:
        package = pipeline_of(cls.__module__)
        # The user's other modules may be what this pipeline imports.
        return package == own or not (package in others or cls.__module__.startswith("etl."))

    classes = map(_registered, Register.task_names())
    return {
        cls.get_task_family(): cls
        for cls in classes
        if cls and issubclass(cls, Task) and belongs(cls) and not cls.__name__.startswith("_")
    }


def _registered(family: str) -> type[luigi.Task] | None:
    """None if two classes have the name."""
    try:
        return Register.get_task_cls(family)  # type: ignore[no-any-return]
    except luigi.task_register.TaskClassException:
        return None


def _package(task: str) -> str:
    module = task.partition(":")[0]
    # To `pipeline_of`, that is the program which is running now.
    return module if module == "__main__" else pipeline_of(module)


def _spelled(options: Options | None) -> tuple[str, ...]:
    """Each is one word, so no value can pass for another option. An empty one is left out."""
    given = {name: value for name, value in (options or {}).items() if value}
    for name, value in given.items():
        if not re.fullmatch(r"\w+", name) or "\0" in value:
            raise EtlError(f"The option {name!r} cannot be given on a command line.")
    return tuple(f"{flag(name)}={value}" for name, value in given.items())


def _switches(**switches: bool) -> list[str]:
    return [flag(name) for name, is_on in switches.items() if is_on]
