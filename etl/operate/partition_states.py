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
from etl.warehouse import catalog
from etl.warehouse.prepared_load import partition_key

State = Literal["present", "stale", "failed", "missing"]

# Of each pipeline: how far back to look for failures.
RECENT_RUNS = 400
# A series with more gaps than this was never meant to be unbroken.
MOST_GAPS = 5_000
# The length of each kind of period, as Luigi spells it.
YEAR, MONTH, DAY, HOUR = map(len, ("2000", "2000-01", "2000-01-01", "2000-01-01T00"))


@dataclass(frozen=True)
class Failure:
    """The last try of a task."""

    task: str
    started: datetime
    error: str
    # Where the history has it.
    pipeline: str
    run_id: str


@dataclass(frozen=True)
class Partition:
    # Its values, other than the period.
    series: str
    # As its task's parameter spells it. Empty in a table that is not partitioned by time.
    period: str
    state: State
    # The parameters of its task.
    options: Mapping[str, str]
    # Of one that the warehouse holds.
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
    # The newest one's task, as MODULE:Task, and its parameter that is the period.
    task: str = ""
    parameter: str = ""

    def with_stale(self, stale: Mapping[str, str]) -> list[Partition]:
        """Given the keys of the stale ones, each with the time of the load that was judged."""
        return [
            replace(each, state="stale", reason="Other code or settings built it.")
            if each.state == "present"
            and each.loaded_at
            and stale.get(each.key or "") == each.loaded_at.isoformat()
            else each
            for each in self.each
        ]


def partitions_of(table: StoredTable, failures: Iterable[Failure]) -> Partitions:
    """Given the failures of its tasks and of those before them. A whole table is one partition."""
    receipts = sorted(table.receipts.items(), key=lambda item: item[1].built_at)
    known: list[tuple[dict[str, Any], list[Any], str | None]] = [
        *((entry.partition, entry.builder, None) for entry in _lost(table)),
        *((receipt.stored["partition"], receipt.builder, key) for key, receipt in receipts),
    ]
    if not known:
        return Partitions([])
    column, parameter = _period([(values, builder[2]) for values, builder, _ in known])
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
    def __init__(self, parameter: str) -> None:
        self._parameter = parameter
        self.by_period: dict[str, dict[str, Partition]] = {}
        # Of one partition of each series.
        self._options: dict[str, Mapping[str, str]] = {}

    def put(self, partition: Partition) -> None:
        self.by_period.setdefault(partition.period, {})[partition.series] = partition
        self._options[partition.series] = partition.options

    def mark(self, failure: Failure) -> None:
        """Mark the partitions whose tasks have the failed one's parameters, or else a new one."""
        names = next(iter(self._options.values()))
        given = {name: text for name, text in _parameters(failure.task).items() if name in names}
        is_one_series = list(self._options) == [""]
        if is_one_series and not self._parameter:
            # Each day's task may replace the whole table.
            given = {name: text for name, text in given.items() if not _moment(text)}
        # A task that all the partitions need is the failure of none.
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
        return bool(_moment(text)) and len(text) == len(next(iter(self.by_period)))


def _parameters(label: str) -> dict[str, str]:
    """A label is `Family(name=value, name=value)`."""
    _, *parts = re.split(r"(?:^|, )(\w+)=", label.partition("(")[2][:-1])
    return dict(zip(parts[::2], parts[1::2], strict=True))


def standing_failures(tasks: Collection[TaskId]) -> list[Failure]:
    """Of these tasks' classes, oldest first, unless the same run has succeeded since."""
    packages, families = {package for package, _ in tasks}, {family(label) for _, label in tasks}
    # Another pipeline may have a class of the same name.
    package_of = {name: pipeline_of(task.partition(":")[0]) for name, task in last_tasks().items()}
    names = [name for name in recorded_pipelines() if package_of.get(name, name) in packages]
    recent = (itertools.islice(summaries(name), RECENT_RUNS) for name in names)
    runs = itertools.chain.from_iterable(recent)
    mended: set[str] = set()
    found: dict[str, Failure] = {}
    for run in sorted(runs, key=lambda run: run.started, reverse=True):
        if run.status == "succeeded":
            # An offline run says nothing of a source.
            mended.update([] if run.offline else [run.task])
        elif run.task not in mended:
            for task, error in run.failures.items():
                if family(task) in families and task not in mended:
                    found.setdefault(task, Failure(task, run.started, error, run.pipeline, run.id))
    return list(found.values())[::-1]


def _lost(table: StoredTable) -> list[catalog.Entry]:
    """Those that the raw layer lists, and the warehouse lacks."""
    if not table.pipeline or catalog.count(table.pipeline, table.name) <= len(table.receipts):
        return []
    listed = catalog.entries(table.pipeline, table.name)
    return [entry for entry in listed if partition_key(entry.partition) not in table.receipts]


def _period(known: Sequence[tuple[dict[str, Any], dict[str, str]]]) -> tuple[str, str]:
    """The column and the parameter that name the same period in every partition, if any do."""

    def is_period(column: str, parameter: str, length: int) -> bool:
        # Four digits may as well be the number of a shop.
        if length == YEAR and "year" not in parameter:
            return False
        texts = ((str(values.get(column)), options.get(parameter, "")) for values, options in known)
        return all(
            len(text) == length and _moment(text) and _moment(text) == _start(value)
            for value, text in texts
        )

    values, options = known[-1]
    pairs = itertools.product(values, options)
    return next(((c, p) for c, p in pairs if is_period(c, p, len(options[p]))), ("", ""))


def _start(value: str) -> datetime | None:
    """Of the period that a column's date, time or text names."""
    return _moment(value.removesuffix(":00:00"))


@functools.lru_cache(maxsize=1 << 16)
def _moment(period: str) -> datetime | None:
    if len(period) in (YEAR, MONTH, DAY, HOUR) and period[:4].isdigit():
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(period + "0000-01-01T00"[len(period) :])
    return None


def _gaps(known: Iterable[Partition], parameter: str) -> Iterator[Partition]:
    """The periods between the first and the last of each series that have no partition."""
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
    """All from the first to the last. Three or more days of one weekday are taken for weeks."""
    moments = [moment for period in periods if (moment := _moment(period))]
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
