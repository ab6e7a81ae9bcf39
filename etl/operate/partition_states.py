"""The state of each partition of a table: present, stale, failed or missing."""

import contextlib
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from etl.engine.definition import pipeline_of
from etl.operate.dependencies import TaskId, family
from etl.operate.pipelines import last_tasks
from etl.operate.runs import recorded_pipelines, summaries
from etl.operate.tables import StoredTable
from etl.warehouse import partition_list
from etl.warehouse.prepared_load import partition_key

State = Literal["present", "stale", "failed", "missing"]

# How many of each pipeline's runs are searched for failures.
RECENT_RUNS = 400
# A series with more gaps than this was never meant to be unbroken.
MOST_GAPS = 5_000
# The length of each kind of period, as Luigi writes it.
YEAR, MONTH, DAY, HOUR = map(len, ("2000", "2000-01", "2000-01-01", "2000-01-01T00"))


@dataclass(frozen=True)
class Failure:
    """A task whose last attempt failed."""

    task: str
    started: datetime
    error: str
    # The run in which it failed.
    pipeline: str
    run_id: str


@dataclass(frozen=True)
class Partition:
    # Its partition values other than the period, such as a colour.
    series: str
    # As its task's parameter is written. Empty if the table is not partitioned by time.
    period: str
    state: State
    # The parameters of its task.
    options: Mapping[str, str]
    # These three are set only if the warehouse holds the partition.
    key: str | None = None
    rows: int | None = None
    loaded_at: datetime | None = None
    reason: str = ""
    failure: Failure | None = None

    @property
    def name(self) -> str:
        return f"{self.series} {self.period}".strip()


@dataclass(frozen=True)
class Partitions:
    each: list[Partition]
    # The newest partition's task, as MODULE:Task, and the name of its period parameter.
    task: str = ""
    parameter: str = ""

    def with_stale(self, stale: Mapping[str, str]) -> list[Partition]:
        """Return the partitions, with the stale ones marked.

        `stale` has the key of each, with the time of the load that was found stale. A partition
        that has been loaded again since is not marked.
        """

        def is_stale(each: Partition) -> bool:
            if each.state != "present" or each.key is None or each.loaded_at is None:
                return False
            return stale.get(each.key) == each.loaded_at.isoformat()

        reason = "Other code or settings built it."
        return [replace(p, state="stale", reason=reason) if is_stale(p) else p for p in self.each]


def partitions_of(table: StoredTable, failures: Iterable[Failure]) -> Partitions:
    """Return the state of each partition. A table with no partitions counts as one.

    `failures` are those of the table's tasks, and of the tasks upstream of them.
    """
    receipts = sorted(table.receipts.items(), key=lambda item: item[1].built_at)
    known: list[tuple[dict[str, Any], list[Any], str | None]] = [
        *((entry.partition, entry.builder, None) for entry in _lost(table)),
        *((receipt.stored["partition"], receipt.builder, key) for key, receipt in receipts),
    ]
    if not known:
        return Partitions([])
    column, parameter = _find_period([(values, builder[2]) for values, builder, _ in known])
    # A label leaves out the parameters that only say how to get the data, such as `--source`.
    named = {name for _, receipt in receipts for name in _parameters(receipt.recipe.task)}
    grid = _Grid(parameter)
    for values, (_, _, given), key in known:
        series = ", ".join(str(value) for name, value in values.items() if name != column)
        options = {name: text for name, text in given.items() if name in named or not receipts}
        place = series, given.get(parameter, "")
        if key is None:
            grid.put(Partition(*place, "missing", options, reason="The warehouse has lost it."))
        else:
            rows, loaded_at = table.receipts[key].stored["rows"], table.receipts[key].built_at
            grid.put(Partition(*place, "present", options, key, rows, loaded_at))
    for failure in failures:
        grid.mark(failure)
    held = [each for at_once in grid.by_period.values() for each in at_once.values()]
    each = sorted([*held, *_gaps(held, parameter)], key=lambda each: (each.series, each.period))
    return Partitions(each, ":".join(known[-1][1][:2]), parameter)


class _Grid:
    """A table's partitions, by period and series."""

    def __init__(self, parameter: str) -> None:
        self._parameter = parameter
        self.by_period: dict[str, dict[str, Partition]] = {}
        # For each series, the parameters of one of its partitions.
        self._options: dict[str, Mapping[str, str]] = {}

    def put(self, partition: Partition) -> None:
        self.by_period.setdefault(partition.period, {})[partition.series] = partition
        self._options[partition.series] = partition.options

    def mark(self, failure: Failure) -> None:
        """Mark the partitions whose parameters match the failed task's. If none does, add one."""
        names = next(iter(self._options.values()))
        given = {name: text for name, text in _parameters(failure.task).items() if name in names}
        is_one_series = list(self._options) == [""]
        if is_one_series and not self._parameter:
            # Each day's task may replace the whole table.
            given = {name: text for name, text in given.items() if not _parse_period(text)}
        # If a task that all partitions need has failed, no single partition is marked.
        elif not (self._is_period(given.get(self._parameter, "")) if self._parameter else given):
            return
        period, reason = given.pop(self._parameter, ""), f"{failure.task}: {failure.error}"
        matching = {s: own for s, own in self._options.items() if given.items() <= own.items()}
        # With other parameters, the same class of task loads another table.
        if is_one_series and not matching:
            return
        for series, options in (matching or {", ".join(given.values()): given}).items():
            when = {self._parameter: period} if period else {}
            new = Partition(series, period, "failed", {**options, **when})
            old = self.by_period.get(period, {}).get(series, new)
            if not old.loaded_at or old.loaded_at < failure.started:
                self.put(replace(old, state="failed", reason=reason, failure=failure))

    def _is_period(self, text: str) -> bool:
        return bool(_parse_period(text)) and len(text) == len(next(iter(self.by_period)))


def _parameters(label: str) -> dict[str, str]:
    """Parse the parameters out of a label, which is `Family(name=value, name=value)`."""
    _, *parts = re.split(r"(?:^|, )(\w+)=", label.partition("(")[2][:-1])
    return dict(zip(parts[::2], parts[1::2], strict=True))


def unresolved_failures(tasks: Collection[TaskId]) -> list[Failure]:
    """Return the failures of these tasks' classes, oldest first.

    A failure is left out once a later run of the same task has succeeded.
    """
    packages, families = {package for package, _ in tasks}, {family(label) for _, label in tasks}
    # Another pipeline may have a class of the same name.
    package_of = {name: pipeline_of(task.partition(":")[0]) for name, task in last_tasks().items()}
    names = [name for name in recorded_pipelines() if package_of.get(name, name) in packages]
    recent = (itertools.islice(summaries(name), RECENT_RUNS) for name in names)
    runs = itertools.chain.from_iterable(recent)
    succeeded: set[str] = set()
    found: dict[str, Failure] = {}
    for run in sorted(runs, key=lambda run: run.started, reverse=True):
        if run.status == "succeeded":
            # An offline run says nothing of a source.
            if not run.offline:
                succeeded.add(run.task)
        elif run.task not in succeeded:
            for task, error in run.failures.items():
                if family(task) in families and task not in succeeded:
                    found.setdefault(task, Failure(task, run.started, error, run.pipeline, run.id))
    return list(found.values())[::-1]


def _lost(table: StoredTable) -> list[partition_list.Entry]:
    """Return the partitions that the raw layer lists and the warehouse lacks."""
    if not table.pipeline or partition_list.count(table.pipeline, table.name) <= len(
        table.receipts
    ):
        return []
    listed = partition_list.entries(table.pipeline, table.name)
    return [entry for entry in listed if partition_key(entry.partition) not in table.receipts]


def _find_period(known: Sequence[tuple[dict[str, Any], dict[str, str]]]) -> tuple[str, str]:
    """Return the column and the parameter that hold each partition's period, or two blanks."""

    def is_period(column: str, parameter: str, length: int) -> bool:
        # Four digits could also be an id, such as a shop's.
        if length == YEAR and "year" not in parameter:
            return False
        texts = ((str(values.get(column)), options.get(parameter, "")) for values, options in known)
        return all(
            len(text) == length
            and _parse_period(text)
            and _parse_period(text) == _parse_value(value)
            for value, text in texts
        )

    values, options = known[-1]
    pairs = itertools.product(values, options)
    return next(((c, p) for c, p in pairs if is_period(c, p, len(options[p]))), ("", ""))


def _parse_value(value: str) -> datetime | None:
    """Return the start of the period that a column's date, time or text names."""
    return _parse_period(value.removesuffix(":00:00"))


@functools.lru_cache(maxsize=1 << 16)
def _parse_period(period: str) -> datetime | None:
    """Return the start of a period such as `2026-01`, or None if the text is not one."""
    if len(period) in (YEAR, MONTH, DAY, HOUR) and period[:4].isdigit():
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(period + "0000-01-01T00"[len(period) :])
    return None


def _gaps(known: Iterable[Partition], parameter: str) -> Iterator[Partition]:
    """Yield the missing periods between the first and the last of each series."""
    by_series: dict[str, dict[str, Partition]] = defaultdict(dict)
    for each in known if parameter else []:
        by_series[each.series][each.period] = each
    for series, held in by_series.items():
        absent = (period for period in _periods_over(sorted(held)) if period not in held)
        gaps = list(itertools.islice(absent, MOST_GAPS + 1))
        options = held[max(held)].options
        for period in gaps if len(gaps) <= MOST_GAPS else []:
            yield Partition(
                series, period, "missing", {**options, parameter: period}, reason="Never loaded."
            )


def _periods_over(periods: Sequence[str]) -> Iterator[str]:
    """Yield every period from the first up to the last.

    If there are three or more days and all fall on one weekday, the periods are weeks.
    """
    moments = [moment for period in periods if (moment := _parse_period(period))]
    length, moment = len(periods[0]), moments[0]
    is_weekly = len(moments) > 2 and len({each.weekday() for each in moments}) == 1
    while moment < moments[-1]:
        yield moment.isoformat()[:length]
        if length == YEAR:
            moment = moment.replace(year=moment.year + 1)
        elif length == MONTH:
            moment = (moment + timedelta(days=31)).replace(day=1)
        elif length == DAY:
            moment += timedelta(days=7 if is_weekly else 1)
        else:
            moment += timedelta(hours=1)
