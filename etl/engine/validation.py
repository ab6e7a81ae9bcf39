"""Finds mistakes in the way that a task is written, and says how to mend each."""

import functools
import inspect

import luigi
from luigi.parameter import ParameterVisibility

from etl.core.errors import EtlError, explained
from etl.core.masking import hide_passwords
from etl.core.task_code import users_classes
from etl.engine.definition import TaskDefinition
from etl.storage.target import Target


def require_valid(task: TaskDefinition, targets: list[Target]) -> None:
    """Raise if the task's class or its outputs cannot work."""
    family = task.task_family
    if not all(isinstance(target, Target) for target in targets):
        raise EtlError(
            f"{family}.output() must return etl's targets: self.staged(name), "
            "self.report(name) or self.table(name). For other targets, use luigi.Task."
        )
    if mistake := _mistake_in_class(type(task)):
        raise EtlError(f"{family} {mistake}")
    if not targets and type(task).build is not TaskDefinition.build:
        raise EtlError(f"{family} has a build() and no output() to keep its receipt.")
    if len({target.place for target in targets}) < len(targets):
        raise EtlError(f"{family} has two outputs with the same name. Rename one.")


@functools.cache
def _mistake_in_class(cls: type[TaskDefinition]) -> str | None:
    defined = {name for own in users_classes(cls) for name in vars(own)}
    if "run" in defined and cls.build is TaskDefinition.build:
        return "overrides run(). An etl task works in build()."
    for name in defined & {"build", "fetch", "compose"}:
        if inspect.isgeneratorfunction(method := getattr(cls, name)):
            return (
                f"has a `yield` in {name}(), which would then never run. To require tasks that "
                "are known only once others have run, return them from expand()."
            )
        if inspect.iscoroutinefunction(method):
            return f"has an async {name}(), which would never run. Call asyncio.run() inside it."
    checks = getattr(cls, "checks", None)
    has_checks = isinstance(checks, list | tuple) and any(hasattr(c, "quarantine") for c in checks)
    if has_checks and not _is_reserved(cls, "checks"):
        return (
            "has `checks`, and no rows to run them on. Put them on an etl.LoadTask, an "
            "etl.SqlTask or an etl.StageTask."
        )
    return None


def require_free_names(cls: type[TaskDefinition]) -> None:
    """Raise if a parameter hides an attribute that etl reads.

    A parameter may hide a method, which the task may never call. `explain()` handles such a call.
    """
    for name in _hiding_parameters(cls):
        if not any(inspect.isfunction(vars(base).get(name)) for base in _etl_classes(cls)):
            raise _name_clash(cls, name)


def require_no_secret_parameter(task: TaskDefinition) -> None:
    """Raise if a parameter holds a secret, since parameters go into paths, ids and receipts."""
    for name, value in task.identity.items():
        is_private = getattr(type(task), name).visibility is ParameterVisibility.PRIVATE
        if value and (is_private or ("@" in value and hide_passwords(value) != value)):
            raise EtlError(
                f"The parameter {name} of {task.task_family} holds a secret, which would show in "
                "folder names and receipts. Make it a setting of the type SecretStr, and read "
                "that in the task."
            )


def explain(task: luigi.Task, error: BaseException) -> BaseException:
    """Return a clearer error if a known mistake caused this one, and else the error itself."""
    is_bad_call = isinstance(error, TypeError) and str(error).endswith("object is not callable")
    if is_bad_call and isinstance(task, TaskDefinition):
        for name in _hiding_parameters(type(task)):
            if str(error).startswith(f"'{type(getattr(task, name)).__name__}'"):
                return _name_clash(type(task), name)
    return explained(error)


def _name_clash(cls: type[TaskDefinition], name: str) -> EtlError:
    return EtlError(
        f"{cls.__name__} has a parameter named {name}, which hides the task's own `{name}`. "
        f"Rename the parameter, for example to {name}_name."
    )


@functools.cache
def _hiding_parameters(cls: type[TaskDefinition]) -> list[str]:
    return [name for name, _ in cls.get_params() if _is_reserved(cls, name)]


def _is_reserved(cls: type, name: str) -> bool:
    """Whether one of etl's base classes uses this name, other than for a parameter."""
    return not _is_etl_parameter(cls, name) and any(
        name in {**vars(base), **inspect.get_annotations(base)} for base in _etl_classes(cls)
    )


def _is_etl_parameter(cls: type, name: str) -> bool:
    return any(isinstance(vars(base).get(name), luigi.Parameter) for base in _etl_classes(cls))


def _etl_classes(cls: type) -> list[type]:
    users = users_classes(cls)
    return [base for base in cls.__mro__ if issubclass(base, TaskDefinition) and base not in users]
