"""`etl.Task`, which answers Luigi's calls (`complete()`, `deps()`, `run()`) through the engine."""

import functools
import re
from collections.abc import Generator
from typing import Any

import luigi
from luigi.task import flatten

from etl.core import events, luigi_internals, observation, run, source_code
from etl.core.digests import digest
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.core.masking import hide_secrets
from etl.core.settings import warehouse_url
from etl.engine import build, deferred_failures, ranges, validation
from etl.engine.definition import TaskDefinition, pipeline_of
from etl.engine.luigi_events import report_failure
from etl.engine.walk import Walk
from etl.storage import run_notes
from etl.storage.files import File


class Task(TaskDefinition):
    """A Luigi task that is complete while its code and all that it read are unchanged.

    Declare `requires()` and `output()` as in Luigi, and do the work in `build()`. A task with no
    output just groups the tasks that it requires.
    """

    _has_chosen_pipeline = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._has_chosen_pipeline = "pipeline" in vars(cls) or cls._has_chosen_pipeline
        if not cls._has_chosen_pipeline:
            cls.pipeline = pipeline_of(cls.__module__)
        source_code.note_pipeline_module(cls.__module__)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        validation.require_no_secret_parameter(self)
        self.task_id = f"{self.task_id}_{_id_suffix(self.pipeline)}"

    @classmethod
    @functools.cache
    def get_params(cls) -> list[tuple[str, luigi.Parameter[Any]]]:
        # Cached, because Luigi scans the whole class several times for each instance.
        return list(super().get_params())

    @classmethod
    def get_param_values(cls, params: Any, args: Any, kwargs: Any) -> Any:
        validation.require_free_names(cls)
        names = cls.settings.model_fields.keys() & dict(params) if cls.settings else set()
        if names:
            positional = [name for name, parameter in params if parameter.positional]
            # Luigi reports arguments that are surplus or given twice.
            if len(args) <= len(positional) and not kwargs.keys() & positional[: len(args)]:
                args, kwargs = (), {**dict(zip(positional, args, strict=False)), **kwargs}
            kwargs = {**kwargs, **cls._values_from_settings(names, kwargs)}
        return super().get_param_values(params, args, kwargs)

    @classmethod
    def _values_from_settings(cls, names: set[str], given: dict[str, Any]) -> dict[str, Any]:
        """Return the values of parameters that are also settings. An option overrides a setting."""
        section = cls.settings
        assert section
        options = {}
        for name, parameter in cls.get_params():
            if name in names and name in given:
                options[name] = given[name]
            elif name in names and parameter.has_task_value(cls.task_family, name):
                options[name] = parameter.task_value(cls.task_family, name)
        # They count as parameters, and not as settings that a build read.
        with observation.untracked():
            chosen = run.current().once(
                (section, repr(sorted(options.items()))), lambda: section.load().overridden(options)
            )
            return {name: getattr(chosen, name) for name in names}

    def input(self) -> Any:
        # What `requires()` reads is not an input. The outputs of the required tasks are.
        with observation.untracked():
            return super().input()

    def complete(self) -> bool:
        walk = Walk.of_run()
        if not (luigi_internals.is_checking_around_a_task() and build.catch_up(self)):
            walk.evaluate(self)
            if error := walk.error_of(self):
                report_failure(self, error)
                raise error
        verdict = walk.evaluate(self)
        return verdict.is_done and not deferred_failures.due_freshness_failures(self, verdict)

    @classmethod
    def bulk_complete(cls, parameter_tuples: Any) -> list[Any]:
        # Without this, `RangeDaily` and `RangeHourly` would take any file that exists for complete.
        return ranges.completed(cls, parameter_tuples)

    def deps(self) -> Any:
        this_run = run.current()
        if self.collects_failures and this_run.pid and not this_run.collecting:
            this_run.collecting = True
            this_run.hand_over()
        events.emit(events.TaskScheduled(self))
        needed = [*super().deps(), *self._implied()]
        deferred_failures.note_consumer_of(needed)
        return needed

    def process_resources(self) -> Any:
        if luigi_internals.is_collecting_a_result():
            # Workers that are forked from here on inherit the verdict, and need not work it out.
            Walk.of_run().evaluate(self)
        return super().process_resources()

    def run(self) -> Generator[Any, Any, None]:
        if type(self).expand is not Task.expand:
            # `expand()` may read these files whenever the task is evaluated, so never prune them.
            for target in flatten(self.input()):
                if type(target) is File:
                    target.keep()
        if children := flatten(self.expand()):
            deferred_failures.note_consumer_of(children)
            yield luigi.DynamicRequirements(children, lambda _: self._are_complete(children))
        build.execute(self)

    def _are_complete(self, children: list[luigi.Task]) -> bool:
        """Whether the tasks from `expand()` are done. If not, Luigi runs them and calls again."""
        this_run, walk = run.current(), Walk.of_run()
        key = f"expansion of {self.task_id}"
        asked = [digest([this_run.started, [child.task_id for child in children]])]
        if (
            all(walk.evaluate(child).is_done for child in children)
            or run_notes.recall(key) == asked
        ):
            # Asking Luigi twice for the same tasks would go on for ever.
            for child in children:
                build.catch_up(child)
            return True
        run_notes.record(key, asked)
        return False

    def on_failure(self, exception: BaseException) -> str:
        if isinstance(exception, EtlError):
            return str(exception)
        return hide_secrets(super().on_failure(exception))


def _id_suffix(pipeline: str) -> str:
    """Return a digest of the data folder and the warehouse, so one luigid can serve several."""

    def compute() -> str:
        return digest([own_dir(), re.sub(r"//.*@|\?.*", "", warehouse_url(pipeline))])[:8]

    return run.current().once(("place", pipeline), compute)
