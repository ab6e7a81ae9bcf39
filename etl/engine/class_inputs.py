"""The inputs that a task's class shows before it runs: attributes, variables and `luigi.Config`."""

import inspect
import os

import luigi

from etl.core import run
from etl.core.digests import input_digest, is_secret, is_secret_variable
from etl.core.luigi_internals import CLASS_BOOKKEEPING
from etl.core.task_code import code_of, users_classes

# Python's, Luigi's and etl's own bookkeeping on every class.
_BOOKKEEPING = ("__", "_abc_", *CLASS_BOOKKEEPING, "_has_chosen_pipeline", "pipeline")
_NO_DATA = input_digest(object(), plain_data_only=True)


def declared_inputs(task_class: type) -> dict[str, str]:
    """Their digests, by the names that `etl plan` shows."""
    return run.current().once(
        ("declared inputs", task_class),
        lambda: _attributes(task_class) | _variables(task_class) | _luigi_settings(task_class),
    )


def _attributes(task_class: type) -> dict[str, str]:
    names = {name for cls in users_classes(task_class) for name in vars(cls)}
    digests = {}
    for name in sorted(names):
        value = inspect.getattr_static(task_class, name)
        # Luigi's own, such as `priority`, say how a task is scheduled.
        if not (
            name.startswith(_BOOKKEEPING) or hasattr(luigi.Task, name) or is_secret(name, value)
        ):
            digests[f"attribute {name}"] = input_digest(value, plain_data_only=True)
    return {name: value for name, value in digests.items() if value != _NO_DATA}


def _variables(task_class: type) -> dict[str, str]:
    """Those that are set. `RATE_`, as in `f"RATE_{currency}"`, stands for all that start so."""
    named = code_of(task_class).variables
    prefixes = tuple(name for name in named if name.endswith("_"))
    return {
        f"environment variable {name}": input_digest(os.environ[name])
        for name in (sorted(os.environ) if named else ())
        if (name in named or name.startswith(prefixes)) and not is_secret_variable(name)
    }


def _luigi_settings(task_class: type) -> dict[str, str]:
    """The values of each `luigi.Config` that its code names."""
    configs = (cls for cls in code_of(task_class).settings if issubclass(cls, luigi.Config))
    values = {
        f"{config.get_task_family()}.{name}": parameter.task_value(config.get_task_family(), name)
        for config in configs
        for name, parameter in config.get_params()
        if parameter.has_task_value(config.get_task_family(), name)
    }
    return {
        f"setting {name}": input_digest(value)
        for name, value in sorted(values.items())
        if not is_secret(name.rpartition(".")[2], value)
    }
