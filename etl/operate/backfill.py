"""Runs one task for each day, month or hour of a range, or for each stale partition."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from typing import Any

import luigi
from luigi.parameter import ParameterVisibility

from etl.core.errors import EtlError
from etl.core.settings import flag
from etl.engine.definition import label
from etl.engine.task import Task
from etl.engine.walk import Walk
from etl.operate.pipelines import Job
from etl.operate.runs import PastRun
from etl.warehouse import partition_list, partitions
from etl.warehouse.base import Warehouse

MOST_PERIODS = 100_000
_PERIODS = (
    luigi.DateParameter,
    luigi.MonthParameter,
    luigi.YearParameter,
    luigi.DateHourParameter,
    luigi.DateMinuteParameter,
)


class Backfill(Task):
    """Groups the tasks of a backfill, so that they are one run."""

    of = luigi.Parameter()
    span = luigi.Parameter()
    # The command's arguments as JSON, so that the dashboard can retry it.
    arguments = luigi.Parameter(
        default="", significant=False, visibility=ParameterVisibility.HIDDEN
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tasks: Sequence[luigi.Task] = ()

    def requires(self) -> Sequence[luigi.Task]:
        return self.tasks


def periods(parameters: Mapping[str, luigi.Parameter[Any]]) -> list[str]:
    """Return the names of the parameters that are a period, such as a day or a month."""
    return [name for name, parameter in parameters.items() if isinstance(parameter, _PERIODS)]


def example(period: Any) -> str:
    """Return a sample value of a period parameter, to show how one is written."""
    return str(period.serialize(period.normalize(datetime(2026, 1, 31, 9))))


def over_range(job: Job, first: str, last: str, options: Mapping[str, str]) -> list[luigi.Task]:
    """Return the job's task for each period from `first` to `last`, both included."""
    parameters, family = job.parameters(), job.task_class().get_task_family()
    names = [name for name in periods(parameters) if name not in options]
    if len(names) != 1:
        has = f"has {' and '.join(map(flag, names))}. Give all but one" if names else "has none"
        raise EtlError(f"A backfill needs one day, month or hour parameter, and {family} {has}.")
    parameter = parameters[names[0]]
    start, end = _parsed(parameter, "--from", first), _parsed(parameter, "--to", last)
    if start > end:
        raise EtlError(f"--from {first} is after --to {last}.")
    texts = [parameter.serialize(moment) for moment in _between(parameter, start, end)]
    return [job.task({**options, names[0]: text}) for text in texts]


def stale(job: Job) -> list[luigi.Task]:
    """Return the tasks of the job's class whose partitions are out of date."""
    family = job.task_class().get_task_family()
    pipeline = getattr(job.task_class(), "pipeline", job.name)
    warehouse_tables = {name for name, _ in Warehouse.of(pipeline).receipts()}
    found: dict[luigi.Task, None] = {}
    for name in sorted(warehouse_tables):
        if any(entry.builder[1] == family for entry in partition_list.entries(pipeline, name)):
            outdated = partitions.out_of_date(pipeline, name)
            tasks = (each.task for each in outdated if each.is_buildable)
            found |= dict.fromkeys(task for task in tasks if task.task_family == family)
    return list(found)


def failures(tasks: Sequence[luigi.Task], past: PastRun | None) -> Iterator[tuple[str, str]]:
    """Yield each task that the run did not complete, with the first error upstream of it."""
    errors = {each.task: each.error for each in past.tasks if each.error} if past else {}
    walk = Walk()
    for task in tasks:
        if not walk.evaluate(task).is_done:
            causes = (errors.get(label(needed)) for needed in walk.graph(task))
            yield label(task), next(filter(None, causes), "It did not run.")


def _parsed(parameter: Any, option: str, text: str) -> date:
    try:
        moment: date = parameter.normalize(parameter.parse(text))
    except ValueError:
        raise EtlError(f"{option} {text} should be written as {example(parameter)} is.") from None
    return moment


def _between(parameter: Any, start: date, end: date) -> Iterator[date]:
    for _ in range(MOST_PERIODS):
        yield start
        if (start := parameter.next_in_enumeration(start)) > end:
            return
    raise EtlError(f"A backfill has at most {MOST_PERIODS:,} periods. Check --from and --to.")
