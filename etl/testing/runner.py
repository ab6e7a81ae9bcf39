"""Builds one task with the real engine, after putting given rows in the place of its inputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any
from unittest import mock

from etl.core.errors import EtlError
from etl.engine import build
from etl.engine.fetch import Fetch
from etl.engine.task import Task
from etl.stage.checked import CheckedTask
from etl.stage.checks import QUARANTINED_SHARE, quarantined_at_most
from etl.testing.inputs import Inputs
from etl.testing.result import Result, result_of
from etl.testing.sandbox import require_inside, sandbox


def run(
    task: Task | type[Task],
    given: Any = None,
    *,
    settings: Mapping[str, object] | None = None,
    warehouse: str | None = None,
    now: datetime | None = None,
    skip_checks: Sequence[str] = (),
) -> Result:
    """Build the task on the `given` rows, in a temporary folder. A failed check raises EtlError.

    Give the rows of its one input, or a dict of rows: by table name, by a key of its `requires()`,
    or by the required task or its class. The user's own settings do not apply, only `settings`.
    Tables are in DuckDB, or in a temporary schema of the `warehouse` at this URL. `now` is what
    `etl.started()` gives, and `skip_checks` names checks to leave out, such as "row_count".
    """
    with sandbox(settings or {}, warehouse, now) as folder:
        task = task() if isinstance(task, type) else task
        if isinstance(task, Fetch) or not (isinstance(task, Task) and task._targets()):
            raise EtlError(
                f"{task} cannot be tested on given rows. That takes an etl task that has an "
                "output, and is no fetch."
            )
        for target in task._targets():
            require_inside(target, task.task_family)
        with _checks_for_few_rows(task, skip_checks, now), Inputs(task, given, folder).stored():
            build.execute(task)
            return result_of(task)


@contextlib.contextmanager
def _checks_for_few_rows(
    task: Task, skipped: Sequence[str], now: datetime | None
) -> Iterator[None]:
    """Adapt the task's checks to a test, for the block.

    The `skipped` ones are left out. So is the default limit on quarantined rows, since many of a
    test's rows are bad on purpose.
    """
    skipped = [skipped] if isinstance(skipped, str) else skipped
    checks = list(task.checks) if isinstance(task, CheckedTask) else []
    for name in skipped:
        if not (named := [c for c in checks if name in (c.name, c.name.partition("(")[0])]):
            known = ", ".join(check.name for check in checks) or "none"
            raise EtlError(f"{task.task_family} has no check {name}. Its checks are: {known}.")
        checks = [check for check in checks if check not in named]
    if not (isinstance(task, CheckedTask) and (task.checks or task._checks_rows())):
        yield
        return
    # Without a fixed `now`, a test's dates would fail a `fresh` check one day.
    checks = [check for check in checks if now or not check.max_age]
    if not any(check.name.startswith(QUARANTINED_SHARE) for check in checks):
        checks.append(quarantined_at_most(1))
    with mock.patch.object(type(task), "checks", checks):
        yield
