"""What the author of a task overrides and calls. `etl.engine.task` connects it to Luigi."""

import codecs
import functools
import inspect
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any, ClassVar

import luigi
from luigi.task import flatten

from etl.core import events, observation, run
from etl.core.digests import input_digest, is_secret
from etl.core.errors import EtlError
from etl.core.masking import hide_passwords
from etl.core.receipt import Receipt, Recipe
from etl.core.settings import Section
from etl.core.task_code import code_of, users_classes
from etl.engine import project_files
from etl.engine.class_inputs import declared_inputs
from etl.storage import disk, retries, run_notes
from etl.storage.files import File
from etl.storage.target import OnDisk, Target


class SourceParameter(luigi.OptionalStrParameter):
    """A parameter that says where the data comes from. It is in no path and no receipt."""

    def __init__(self, description: str = "Import this local file instead of fetching.") -> None:
        super().__init__(default=None, positional=False, description=description)


@dataclass
class Build:
    """The state of one call of `build()`."""

    recipe: Recipe
    scratch: Path
    next_progress: float = field(default_factory=lambda: time.monotonic() + 0.5)
    # What earlier builds read, if this one adds to their output.
    inherited: list[dict[str, Any]] = field(default_factory=list)
    # Whether `build()` has run the checks itself, through `stage()`.
    has_staged: bool = False


class BuildInstead(Exception):
    """Raised by `_publish()` to have the engine release the task's locks and call `build`."""

    def __init__(self, build: Callable[[], None]) -> None:
        self.build = build


class TaskDefinition(luigi.Task):
    """The methods and attributes of `etl.Task` that a pipeline overrides or calls."""

    # A parameter with no default takes the setting of the same name from this section.
    settings: ClassVar[type[Section] | None] = None
    # Names the task's folders and its warehouse setting. By default, its package.
    pipeline: ClassVar[str]
    # If this task fails, only the isolated tasks after it are held back. This needs a later task
    # with `collects_failures`.
    isolated: ClassVar[bool] = False
    # After publishing, fail with the messages of the isolated tasks that failed upstream.
    collects_failures: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._build: Build
        self._facts: dict[str, Any] = {}

    # What a pipeline overrides

    def build(self) -> None:
        """Compute the outputs. They are published once this has returned and the checks pass."""
        raise NotImplementedError(f"{self.task_family} has an output and no build()")

    def expand(self) -> Any:
        """More tasks to require, derived from the outputs of `requires()`."""
        return []

    def depends_on(self) -> Mapping[str, object]:
        """Values that shape the output and cannot be observed, by name. A change rebuilds it."""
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
        """Depend on these targets instead of on the required tasks.

        Use it to load the last good download when today's fetch fails.
        """
        return None

    def output_folder(self) -> str:
        """The folder for this task's files. It is named after the values of its parameters."""
        values = "_".join(disk.safe_name(value) for value in self.identity.values())
        return disk.safe_name(values) if len(values) > 160 else values

    # What a pipeline calls

    def staged(self, name: str) -> File:
        """A file for other tasks to read, for `output()`."""
        return self._file("staged", name)

    def report(self, name: str) -> File:
        """A file for people, for `output()`."""
        return self._file("reports", name)

    @property
    def scratch(self) -> Path:
        """A temporary folder, for the length of `build()`."""
        self._build.scratch.mkdir(parents=True, exist_ok=True)
        return self._build.scratch

    def sql(self, name: str) -> str:
        """The text of a .sql file beside this task's module, or in a folder below that."""
        files = filter(None, (_file_of(cls) for cls in users_classes(type(self))))
        with observation.untracked():
            places = [f"{'*/' * depth}{name}" for depth in range(3)]
            found = (path for file in files for at in places for path in file.parent.glob(at))
            path = next(found, None)
        if path is None:
            raise EtlError(f"{self.task_family} has no {name} beside it.")
        return read_query(path)

    def record(self, **facts: Any) -> None:
        """Keep JSON values in the receipt. Counts named `rows...` are also printed."""
        self.facts.update(facts)

    @property
    def facts(self) -> dict[str, Any]:
        """The values that `record()` was given in the task's last build in this process."""
        return self._facts

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Show progress in luigid and on a terminal. Cheap enough for any loop."""
        if time.monotonic() < self._build.next_progress:
            return
        self._build.next_progress = time.monotonic() + 0.5
        fraction = min(done / total, 1.0) if total else None
        events.emit(events.TaskProgressed(self, fraction, message))
        if fraction is not None and self.set_progress_percentage:
            self.set_progress_percentage(round(100 * fraction))
        if message and self.set_status_message:
            self.set_status_message(message)

    @property
    def is_forced(self) -> bool:
        """Whether this run forces the task, or an earlier run forced it and it failed."""
        options = run.current().options
        is_named = self.task_family in options.force or self.task_family in options.start_over
        return is_named or retries.is_pending(self.task_id)

    def failures(self) -> list[str]:
        """The error messages of this isolated task in this run. Empty if it has not failed."""
        return run_notes.recall(self.task_id) if run.current().collecting and self.isolated else []

    @property
    def identity(self) -> dict[str, str]:
        """The significant parameters as text, by name. A `SourceParameter` is left out."""
        return self._identity

    # Hooks for the engine. Only etl's own task classes override these.

    # Whether what `build()` reads counts as its input.
    _is_observed: ClassVar[bool] = True
    # Whether a task that requires this one fails for its `_rejected_inputs()`, in its place.
    _defers_rejections: ClassVar[bool] = False

    @functools.cached_property
    def _identity(self) -> dict[str, str]:
        return {
            name: parameter.serialize(getattr(self, name))
            for name, parameter in self.get_params()
            if parameter.significant and not isinstance(parameter, SourceParameter)
        }

    @functools.cached_property
    def _label(self) -> str:
        values = ", ".join(f"{name}={value}" for name, value in self._identity.items() if value)
        return hide_passwords(f"{self.task_family}({values})")

    def _key(self, layer: str, name: str) -> str:
        """Return the path of one of its outputs, relative to the data folder."""
        return "/".join(filter(None, [layer, self.pipeline, self.output_folder(), name]))

    def _file(self, layer: str, name: str) -> File:
        # Luigi and the walk ask for an output many times, and paths are slow to make.
        return run.current().once((self, layer, name), lambda: File(self._key(layer, name)))

    def _targets(self) -> list[Target]:
        """Return its outputs, and then its by-products."""
        return [*flatten(self.output()), *self.byproducts()]

    def _implied(self) -> list[luigi.Task]:
        """Return the tasks that it needs besides `requires()`, such as those that a check reads."""
        return []

    def _period(self) -> date | None:
        """Return the month, day or hour that it is for, if it has exactly one date parameter."""
        dates = [value for name in self.identity if isinstance(value := getattr(self, name), date)]
        return dates[0] if len(dates) == 1 else None

    def _recipe(self, inputs: dict[str, str]) -> Recipe:
        """Return its recipe. `inputs` has the digests of the tasks that it requires."""
        # Every value of `depends_on()` counts, even if its name looks like a secret's.
        named = {f"setting {name}": input_digest(v) for name, v in self.depends_on().items()}
        settings = declared_inputs(type(self)) | named
        if (read := self.reads()) is not None:
            digests = {target.key: target.digest for target in flatten(read)}
            inputs = {key: content for key, content in digests.items() if content}
        return Recipe(self._label, code_of(type(self)).digest, settings, inputs)

    def _prepare_in_environment(self) -> None:
        """Called before each build in an environment."""
        for target in self._targets():
            target.prepare_own()

    def _drop_from_environment(self) -> None:
        for target in self._targets():
            target.drop_own()

    def _compute(self) -> None:
        """Run `build()` and the checks."""
        self.build()

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        # The output goes last, so that its by-products exist whenever it does.
        for target in reversed(targets):
            if not isinstance(target, OnDisk):
                raise EtlError(f"{self.task_family} outputs {target}. Make it an etl.LoadTask.")
            target.publish(receipt)

    def _confirm(self, receipt: Receipt) -> None:
        """Called when the task is skipped because its inputs were rebuilt and came out the same."""

    def _unfinished(self, receipt: Receipt) -> str | None:
        """Return a reason to build again although no input has changed, or None."""
        return None

    def _rejected_inputs(self, receipt: Receipt) -> list[str]:
        """Return a message for each input that its output was built without. They fail the run."""
        return []

    @property
    def _has_freshness_checks(self) -> bool:
        return False

    def _failed_freshness_checks(self) -> list[dict[str, Any]]:
        """Return the results of its freshness checks that fail now, each with a `complaint`."""
        return []

    def __repr__(self) -> str:
        return self._label


def label(task: luigi.Task) -> str:
    """Return the name of a task in messages, receipts and the history."""
    return task._label if isinstance(task, TaskDefinition) else str(task)


def reader(task: TaskDefinition) -> observation.Reader:
    return observation.Reader(label(task), code_of(type(task)).project)


def named_digests(kind: str, values: Mapping[str, object]) -> dict[str, str]:
    """Return the digest of each value that is not a secret, under the key "KIND NAME"."""
    return {
        f"{kind} {name}": input_digest(v) for name, v in values.items() if not is_secret(name, v)
    }


def read_query(path: Path) -> str:
    """Return a .sql file's text, and record the files that it names as inputs of the build."""
    text = query_text(path)
    project_files.note_files_in_query(text)
    return text


def query_text(path: Path) -> str:
    """Return a .sql file's text. Windows tools save UTF-16, or UTF-8 with a byte order mark."""
    is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return path.read_text(encoding="utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        raise EtlError(f"{path.name} is not in UTF-8. Save it with that encoding.") from None


def pipeline_of(module: str) -> str:
    """Return a module's pipeline: mlb for `etl.mlb.tasks`, and orders for `orders.tasks`."""
    if module in ("__main__", "__mp_main__"):
        return Path(getattr(sys.modules[module], "__file__", "main")).stem
    return module.removeprefix("etl.").partition(".")[0]


def _file_of(cls: type) -> Path | None:
    file = getattr(inspect.getmodule(cls), "__file__", None)
    return Path(file) if file else None
