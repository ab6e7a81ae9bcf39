"""The base class of every task."""

import functools
import os
import re
import sys
import time
from collections.abc import Generator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import luigi
from luigi.task import flatten

from etl.core import build, disk, faults, run
from etl.core.code import code_of
from etl.core.errors import EtlError, hide_passwords
from etl.core.receipt import Receipt, Recipe, digest, file_digest
from etl.core.settings import Section, data_dir, warehouse_url
from etl.core.targets import File, Target
from etl.core.walk import Walk

# Luigi events of our own, and what their handlers get after the task.
SCHEDULED = "etl.scheduled"  # nothing
REFUSED = "etl.refused"  # the error that keeps it from being scheduled
PROGRESS = "etl.progress"  # the fraction done or None, and a message

# Hosts that share a data folder disagree a little on the time. Beyond this, a clock was wrong.
_CLOCK_SLACK = timedelta(minutes=10)


class SourceParameter(luigi.OptionalStrParameter):
    """Says where data comes from, not which data it is: it is in no path and no receipt."""

    def __init__(self, description: str = "Import this local file instead of fetching.") -> None:
        super().__init__(default=None, positional=False, description=description)


class Task(luigi.Task):
    """A Luigi task that is complete while its inputs, parameters, settings and code are unchanged.

    Declare `requires()` and `output()` as in Luigi, and do the work in `build()`. A task with no
    output just groups the tasks that it requires.
    """

    # A parameter with no default takes the setting of the same name from this section.
    settings: ClassVar[type[Section] | None] = None
    # Names the task's folders and its warehouse setting. By default, its package.
    pipeline: ClassVar[str]
    # This task's failure holds back only other isolated tasks, if a later task collects it.
    isolated: ClassVar[bool] = False
    # After publishing, fail with the messages of the isolated tasks that failed upstream.
    collects_failures: ClassVar[bool] = False

    _has_chosen_pipeline = False
    _next_progress = 0.0

    # What a pipeline overrides

    def build(self) -> None:
        """Write each output's draft. Nothing is published if this raises."""
        raise NotImplementedError(f"{self.task_family} has an output and no build()")

    def expand(self) -> Any:
        """More tasks to require, derived from the outputs of `requires()`."""
        return []

    def depends_on(self) -> Mapping[str, object]:
        """The settings that shape the output, by name. A change rebuilds it."""
        return {}

    def max_age(self) -> timedelta | None:
        """Build again once the output is this old, unless it was recorded as `final`.

        Zero means once per run, and None never.
        """
        return None

    def byproducts(self) -> list[Target]:
        """Outputs that no other task reads, such as a quarantine."""
        return []

    def reads(self) -> Any:
        """The targets that decide the output, if that is not how the required tasks fared.

        For a load that makes do with the raw layer as it is when a fetch fails.
        """
        return None

    # What a pipeline calls

    def staged(self, name: str) -> File:
        return self._file("staged", name)

    def report(self, name: str) -> File:
        return self._file("reports", name)

    def _file(self, layer: str, name: str) -> File:
        # Luigi and the walks ask for an output many times, and paths are slow to make.
        return run.current().once((self, layer, name), lambda: File(self.folder(layer, name)))

    def folder(self, layer: str, name: str) -> str:
        """`layer/pipeline/parameters/name`, so tasks with other parameters never share a file."""
        values = "_".join(disk.safe_name(value) for value in self.identity.values())
        if len(values) > 160:
            values = disk.safe_name(values)
        return "/".join(filter(None, [layer, self.pipeline, values, name]))

    @property
    def scratch(self) -> Path:
        """A temporary folder, for the length of `build()`."""
        self._scratch.mkdir(parents=True, exist_ok=True)
        return self._scratch

    def sql(self, name: str) -> str:
        """The text of a .sql file beside this task's module. Name it literally, so edits count."""
        for path in self.sql_files():
            if path.as_posix().endswith(f"/{name}") and path.is_file():
                return path.read_text(encoding="utf-8-sig")
        raise EtlError(
            f"{self.task_family} has no {name} beside it, or does not name it literally."
        )

    def record(self, **facts: Any) -> None:
        """Keep JSON values in the receipt. Counts named `rows...` are also printed."""
        self.facts.update(facts)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Show progress in luigid and on a terminal. Cheap enough for any loop."""
        if time.monotonic() < self._next_progress:
            return
        self._next_progress = time.monotonic() + 0.5
        fraction = min(done / total, 1.0) if total else None
        self.trigger_event(PROGRESS, self, fraction, message)
        if fraction is not None and self.set_progress_percentage:
            self.set_progress_percentage(round(100 * fraction))
        if message and self.set_status_message:
            self.set_status_message(message)

    @property
    def is_forced(self) -> bool:
        """Whether this run was told to build the task again, whatever it has."""
        return self.task_family in os.environ.get("ETL_FORCE", "").split(",")

    def failures(self) -> list[str]:
        """Why this isolated task has no new output in this run. Empty if all went well."""
        return faults.recall(self.task_id) if self.isolated and run.current().collecting else []

    def stamp(self) -> Receipt:
        """The receipt of the build under way, for a target that commits it with the data."""
        builder = [self.task_module, self.task_family, self.to_str_params(True, True)]
        return Receipt(self._recipe, run.current().now(), dict(self.facts), builder=builder)

    # Receipts

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """The parameters that say which data this is."""
        return {
            name: parameter.serialize(getattr(self, name))
            for name, parameter in self.get_params()
            if parameter.significant and not isinstance(parameter, SourceParameter)
        }

    @functools.cached_property
    def label(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self.identity.items() if value)
        return hide_passwords(f"{self.task_family}({values})")

    def targets(self) -> list[Target]:
        targets = [*flatten(self.output()), *self.byproducts()]
        if not all(isinstance(target, Target) for target in targets):
            raise EtlError(
                f"{self.task_family}.output() must return etl's targets: self.staged(name), "
                "self.report(name) or self.table(name). For other targets, use luigi.Task."
            )
        if type(self).run is not Task.run and type(self).build is Task.build:
            raise EtlError(f"{self.task_family} overrides run(). An etl task works in build().")
        if not targets and type(self).build is not Task.build:
            raise EtlError(f"{self.task_family} has a build() and no output() to keep its receipt.")
        return targets

    def sql_files(self) -> tuple[Path, ...]:
        return code_of(type(self)).sql_files

    def fingerprint(self) -> str:
        def compute() -> str:
            queries = [file_digest(path) for path in self.sql_files() if path.is_file()]
            return digest([code_of(type(self)).python, queries])

        return run.current().once(("fingerprint", type(self)), compute)

    def recipe(self, inputs: dict[str, str]) -> Recipe:
        settings = {f"setting {name}": digest(value) for name, value in self.depends_on().items()}
        if (read := self.reads()) is not None:
            inputs = {target.key: content for target in flatten(read) if (content := target.digest)}
        return Recipe(self.label, self.fingerprint(), settings, inputs)

    def outdated(self, receipt: Receipt) -> str | None:
        """A reason to rebuild that holds whatever the inputs come out as."""
        this_run = run.current()
        age = this_run.started - receipt.built_at
        from_the_future = receipt.built_at > this_run.now() + _CLOCK_SLACK
        if self.is_forced and (age > timedelta(0) or from_the_future):
            return "forced"
        max_age = None if receipt.facts.get("final") or run.is_offline() else self.max_age()
        if max_age is not None and (age > max_age or from_the_future):
            return "expired"
        if receipt.recipe.code != self.fingerprint():
            return "code changed"
        return None

    def is_pruned(self) -> bool:
        files = (target for target in flatten(self.output()) if type(target) is File)
        return any(not file.path.exists() and file.exists() for file in files)

    def begin(self, recipe: Recipe, scratch: Path) -> None:
        self._recipe, self._scratch = recipe, scratch
        self._next_progress = time.monotonic() + 0.5

    # Luigi's side

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._has_chosen_pipeline = "pipeline" in vars(cls) or cls._has_chosen_pipeline
        if not cls._has_chosen_pipeline:
            cls.pipeline = pipeline_of(cls.__module__)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.facts: dict[str, Any] = {}
        # One luigid may serve several data folders and warehouses, whose tasks are not the same.
        place = [data_dir(), re.sub(r"//.*@|\?.*", "", warehouse_url(self.pipeline))]
        self.task_id = f"{self.task_id}_{digest(place)[:8]}"

    @classmethod
    @functools.cache
    def get_params(cls) -> list[tuple[str, luigi.Parameter[Any]]]:
        # Luigi scans the whole class for these, several times for each instance.
        return list(super().get_params())

    @classmethod
    def get_param_values(cls, params: Any, args: Any, kwargs: Any) -> Any:
        if cls.settings is not None and (names := cls.settings.model_fields.keys() & dict(params)):
            positional = [name for name, parameter in params if parameter.positional]
            if len(args) <= len(positional) and not kwargs.keys() & positional[: len(args)]:
                args, kwargs = (), {**dict(zip(positional, args, strict=False)), **kwargs}
            options = {name: kwargs[name] for name in names & kwargs.keys()}
            for name, parameter in params:
                if name in names - options.keys() and parameter.has_task_value(
                    cls.task_family, name
                ):
                    options[name] = parameter.task_value(cls.task_family, name)
            chosen = cls.settings.load().overridden(options)
            kwargs = {**kwargs, **{name: getattr(chosen, name) for name in names}}
        return super().get_param_values(params, args, kwargs)

    def complete(self) -> bool:
        try:
            return Walk().judge(self).settled
        except EtlError as error:
            self.trigger_event(REFUSED, self, error)
            raise

    def deps(self) -> Any:
        this_run = run.current()
        if self.collects_failures and this_run.pid and not this_run.collecting:
            this_run.collecting = True
            this_run.hand_over()
        self.trigger_event(SCHEDULED, self)
        try:
            return super().deps()
        except EtlError as error:
            self.trigger_event(REFUSED, self, error)
            raise

    def run(self) -> Generator[Any, Any, None]:
        if type(self).expand is not Task.expand:
            # `expand()` may read these whenever the graph is looked at.
            for target in flatten(self.input()):
                if type(target) is File:
                    target.keep()
        if children := flatten(self.expand()):
            walk = Walk()
            yield luigi.DynamicRequirements(
                children, lambda _: all(walk.judge(child).settled for child in children)
            )
        build.execute(self)

    def on_failure(self, exception: BaseException) -> str:
        if isinstance(exception, EtlError):
            return str(exception)
        return hide_passwords(super().on_failure(exception))

    def __repr__(self) -> str:
        return self.label


def pipeline_of(module: str) -> str:
    """`etl.mlb.tasks` belongs to mlb, and a user's `orders.tasks` or `orders.py` to orders."""
    if module in ("__main__", "__mp_main__"):
        return Path(getattr(sys.modules[module], "__file__", "main")).stem
    return module.removeprefix("etl.").partition(".")[0]


def _clear_abandoned(task: Task) -> None:
    run.current().once("cleared", disk.clear_abandoned)


Task.event_handler(luigi.Event.START)(_clear_abandoned)
Task.event_handler(luigi.Event.DEPENDENCY_PRESENT)(_clear_abandoned)
