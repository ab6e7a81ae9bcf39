"""Runs a query over typed tables, checks its result, and quarantines the bad rows.

Clean rows are written once and read once. More passes are made only to trace bad rows.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from luigi.task import flatten

from etl.core import duck
from etl.core.errors import EtlError
from etl.engine.project_files import note_files_in_query
from etl.engine.task import Task
from etl.sources import tables
from etl.sources.rows import Rows, as_rows
from etl.stage import quarantine
from etl.stage.checked import CheckedTask
from etl.stage.checker import Checker
from etl.stage.checks import Check, Counts
from etl.stage.query import PLACE, Query
from etl.storage.files import File
from etl.storage.target import OnDisk

Tables = Rows | Sequence[Rows]


class StageTask(CheckedTask):
    """A task that checks rows, and keeps the bad ones in a quarantine of its own.

    Its `build()` calls `stage()`, or else writes a Parquet output, which is then checked.
    """

    def stage(
        self,
        source: Tables | Mapping[str, Tables],
        query: str | None = None,
        *,
        checks: Sequence[Check] | None = None,
        parameters: Mapping[str, object] | None = None,
        to: str | os.PathLike[str] | None = None,
        accumulate: bool = False,
        positions: bool = False,
    ) -> Rows:
        """The good rows of `source`, or of a `query` over it. Call it once in `build()`.

        They are written `to` a Parquet file, if one is given. The quarantine keeps its earlier
        rows if they `accumulate`. With `positions`, the result has each row's `_file` and `_row`.
        Raises EtlError if a check fails. The `checks` are by default those of the class.
        """
        self._build.has_staged = True
        return stage(
            self,
            source,
            self.checks if checks is None else checks,
            query=query,
            parameters=parameters,
            to=Path(to) if to else None,
            before=None if accumulate else _last_count(self),
            accumulate=accumulate,
            positions=positions,
        )

    def _checks_rows(self) -> bool:
        # Even in a class that is a LoadTask too, which may answer otherwise.
        return True

    def _compute(self) -> None:
        super()._compute()
        if self.quarantine.draft.exists():
            return
        output, *others = flatten(self.output())
        if others or not isinstance(output, File) or output.location.suffix != ".parquet":
            raise EtlError(
                f"{self.task_family} has no rows to check. Call self.stage() in its build(), or "
                "give it one Parquet file as its output."
            )
        output.require_written()
        written = output.draft.rename(self.scratch / ".tmp.unchecked.parquet")
        self.stage(tables.read(written, self.scratch), to=output.draft)


def stage(
    task: CheckedTask,
    source: Tables | Mapping[str, Tables],
    checks: Sequence[Check],
    *,
    accumulate: bool = False,
    **options: Any,
) -> Rows:
    """Check the rows, write the task's quarantine and record the results. Returns the good rows."""
    with duck.connect(task.scratch, shared=True) as db:
        good, quarantined, facts = _check(db, task, source, checks, **options)
        quarantine.write(db, task.quarantine, quarantined, accumulate=accumulate)
    task.record(**facts)
    return good


def vet(task: Task, source: Tables, *, checks: Sequence[Check] = ()) -> None:
    """Raise as `stage()` would, and keep nothing: for a file that is not yet in the raw layer."""
    with duck.connect(task.scratch, shared=True) as db:
        _check(db, task, source, checks)


def _check(
    db: duck.Connection,
    task: Task,
    source: Tables | Mapping[str, Tables],
    checks: Sequence[Check],
    *,
    query: str | None = None,
    parameters: Mapping[str, object] | None = None,
    to: Path | None = None,
    before: int | None = None,
    positions: bool = False,
) -> tuple[Rows, str, dict[str, Any]]:
    """The good rows, a SELECT of the bad ones, and the facts for the receipt."""
    named = source if isinstance(source, Mapping) else {"source": source}
    views = {
        name: [
            tables.numbered(as_rows(rows, task.scratch), task.scratch) for rows in _listed(given)
        ]
        for name, given in named.items()
    }
    if not views or not all(views.values()):
        raise EtlError(f"{task.task_family} has no input to stage.")
    checker = Checker(db, task, flatten(list(views.values())), checks)
    has_faults = checker.quarantine_faults() > 0
    result = Query(db, views, query, parameters or {}, has_faults=has_faults, positions=positions)
    note_files_in_query(result.sql)
    checker.require_columns(result.columns)

    def kept(rows: str) -> str:
        names = ", ".join(map(duck.name, [*result.columns, *(PLACE if positions else ())]))
        sql = f"SELECT {names} FROM (\n{rows}\n)"
        return checker.write(sql, to) if to else sql

    @functools.cache
    def numbered() -> str:
        result.trace()
        return checker.numbered(result.sql)

    good, remaining = kept(result.sql), None
    count, failed = checker.count_failures(good, checker.checks)
    quarantining = [check for check in checker.checks if check.action == "quarantine"]
    if any(failed[check] for check in quarantining):
        remaining, set_aside = checker.quarantine_failures(numbered(), result.columns, quarantining)
        count, failed = checker.count_failures(good := kept(remaining), checker.checks)
        failed |= set_aside
    bad = checker.collect_quarantined()
    counts = Counts(task, count, bad, count + bad, before)
    results = checker.results(counts, failed, lambda: remaining or numbered())
    facts = {"rows_read": count + bad, "rows_quarantined": bad, "checks": results}
    return Rows(good, count=count), checker.quarantined, facts


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _last_count(task: Task) -> int | None:
    for target in flatten(task.output()):
        receipt = target.stored_receipt() if isinstance(target, OnDisk) else target.receipt()
        if receipt and {"rows_read", "rows_quarantined"} <= receipt.facts.keys():
            return int(receipt.facts["rows_read"] - receipt.facts["rows_quarantined"])
    return None
