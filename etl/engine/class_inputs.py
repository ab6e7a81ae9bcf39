"""The inputs that are known from a task's class: attributes, variables and Luigi's settings."""

import inspect
import os

import luigi
from luigi.configuration import get_config

from etl.core import run
from etl.core.digests import input_digest, is_secret, is_secret_variable
from etl.core.luigi_internals import CLASS_BOOKKEEPING
from etl.core.task_code import Code, code_of, users_classes

# Python's, Luigi's and etl's own bookkeeping on every class.
_BOOKKEEPING = ("__", "_abc_", *CLASS_BOOKKEEPING, "_has_chosen_pipeline", "pipeline")
_NO_DATA = input_digest(object(), plain_data_only=True)


def declared_inputs(task_class: type) -> dict[str, str]:
    """Return the digest of each such input, by the name that `etl plan` shows."""
    return run.current().once(
        ("declared inputs", task_class),
        lambda: _attributes(task_class) | _variables(task_class) | _luigi_settings(task_class),
    )


def _attributes(task_class: type) -> dict[str, str]:
    names = {name for cls in users_classes(task_class) for name in vars(cls)}
    digests = {}
    for name in sorted(names):
        # Luigi's own attributes, such as `priority`, only say how a task is scheduled.
        if name.startswith(_BOOKKEEPING) or hasattr(luigi.Task, name):
            continue
        value = inspect.getattr_static(task_class, name)
        if not is_secret(name, value):
            digests[f"attribute {name}"] = input_digest(value, plain_data_only=True)
    return {name: value for name, value in digests.items() if value != _NO_DATA}


def _variables(task_class: type) -> dict[str, str]:
    """Return the digests of the environment variables that the code names and that are set.

    A name that ends in `_`, as in `f"RATE_{currency}"`, stands for all that start with it.
    """
    named = code_of(task_class).variables
    prefixes = tuple(name for name in named if name.endswith("_"))
    return {
        f"environment variable {name}": input_digest(os.environ[name])
        for name in (sorted(os.environ) if named else ())
        if (name in named or name.startswith(prefixes)) and not is_secret_variable(name)
    }


def _luigi_settings(task_class: type) -> dict[str, str]:
    """Return the digests of the values in Luigi's configuration that the code may read."""
    code = code_of(task_class)
    values = _values_of_config_classes(code) | _values_from_get_config(code)
    return {
        f"setting {name}": input_digest(value)
        for name, value in sorted(values.items())
        if not is_secret(name.rpartition(".")[2], value)
    }


def _values_of_config_classes(code: Code) -> dict[str, object]:
    """Return all values of each `luigi.Config` class that the code names."""
    configs = (cls for cls in code.settings if issubclass(cls, luigi.Config))
    return {
        f"{config.get_task_family()}.{name}": parameter.task_value(config.get_task_family(), name)
        for config in configs
        for name, parameter in config.get_params()
        if parameter.has_task_value(config.get_task_family(), name)
    }


def _values_from_get_config(code: Code) -> dict[str, object]:
    """If the code calls `get_config()`, return each option that it names along with its section."""
    if "get_config" not in code.names:
        return {}
    config, texts = get_config(), {text for _, text in code.texts}
    # Luigi's parser of TOML keeps its sections in `data`.
    sections = texts.intersection(getattr(config, "data", None) or config.sections())
    return {
        f"{section}.{option}": config.get(section, option)
        for section in sections
        for option in texts
        if config.has_option(section, option)
    }
