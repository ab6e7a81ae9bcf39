"""Runs a query over typed tables, checks its result, and quarantines the bad rows.

Clean data is written once and looked at once. Only bad rows bring on the passes that trace them.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from luigi.task import flatten

from etl.core import disk, duck
from etl.core.errors import EtlError, one_line
from etl.core.targets import File, OnDisk, Target
from etl.core.task import Task
from etl.sources.tables import Table, snake_case
from etl.sources.tables.table import as_json
from etl.sources.tables.text import row_group
from etl.stage import quarantine
from etl.stage.checks import QUARANTINED_SHARE, Check, Counts, quarantined_at_most
from etl.stage.query import PLACE, Query
from etl.warehouse.rows import Rows

Tables = Table | Sequence[Table]
_SAMPLES = 3


class StageTask(Task):
    """A task that checks rows, and keeps the bad ones in a quarantine of its own.

    A class that is an `etl.LoadTask` too can load the good ones with no staged file between.
    """

    checks: ClassVar[Sequence[Check]] = ()

    @property
    def quarantine(self) -> File:
        return File(self.folder("quarantine", f"{snake_case(self.task_family)}.parquet"))

    def byproducts(self) -> list[Target]:
        return [self.quarantine]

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
        named = source if isinstance(source, Mapping) else {"source": source}
        views = {name: [t] if isinstance(t, Table) else list(t) for name, t in named.items()}
        if not views or not all(views.values()):
            raise EtlError(f"{self.task_family} has no input to stage.")
        with duck.connect(self.scratch, shared=True) as db:
            checks = self.checks if checks is None else checks
            run = _Staging(db, self, views, query, checks, positions, parameters)
            before = None if accumulate else _last_count(self)
            good, counts = run.stage(Path(to) if to else None, before)
            quarantine.write(db, self.quarantine, run.quarantined, accumulate=accumulate)
        self.record(
            rows_read=counts.staged + counts.quarantined,
            rows_quarantined=counts.quarantined,
            checks=run.results,
        )
        return Rows(good)


def vet(task: Task, source: Tables, *, checks: Sequence[Check] = ()) -> None:
    """Raise as `stage()` would, and keep nothing: for a file that is not yet in the raw layer."""
    views = {"source": [source] if isinstance(source, Table) else list(source)}
    with duck.connect(task.scratch, shared=True) as db:
        _Staging(db, task, views, None, checks, positions=False).stage(None, None)


def _last_count(task: Task) -> int | None:
    for target in flatten(task.output()):
        receipt = target.stored_receipt() if isinstance(target, OnDisk) else target.receipt()
        if receipt and {"rows_read", "rows_quarantined"} <= receipt.facts.keys():
            return int(receipt.facts["rows_read"] - receipt.facts["rows_quarantined"])
    return None


class _Staging:
    def __init__(
        self,
        db: duck.Connection,
        task: Task,
        views: dict[str, list[Table]],
        query: str | None,
        checks: Sequence[Check],
        positions: bool,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        if not any(check.name.startswith(QUARANTINED_SHARE) for check in checks):
            checks = [*checks, quarantined_at_most()]
        self._db, self._task, self._checks, self._positions = db, task, checks, positions
        self._tables = list({id(t): t for tables in views.values() for t in tables}.values())
        # SELECTs of the `_file`, `_row`, `reason` and `original` of the rows set aside.
        self._rejects: list[str] = []
        self._query = Query(
            db, views, query, parameters or {}, has_faults=self._find_faults(), positions=positions
        )
        self._columns = self._query.columns
        self.quarantined = quarantine.NO_ROWS
        self.results: list[dict[str, Any]] = []

    def stage(self, to: Path | None, before: int | None) -> tuple[str, Counts]:
        """A SELECT of the good rows, which reads only files, and the counts."""
        self._require_columns()
        good = self._kept(self._query.sql, to)
        count, failed = self._audit(good)
        set_aside: dict[Check, int] = {}
        sifted = None
        if any(failed.get(check) for check in self._checks if check.action == "quarantine"):
            sifted, set_aside = self._sift()
            good = self._kept(sifted, to)
            count, failed = self._audit(good)
        counts = Counts(self._task, count, self._gather(), before)
        self._judge(counts, failed | set_aside, sifted)
        return good, counts

    def _find_faults(self) -> bool:
        """Set aside the rows that could not be read or typed, before the query sees them."""
        faulty = " UNION ALL ".join(
            f"SELECT _file, _row, _fault AS reason FROM ({table.sql}) WHERE _fault IS NOT NULL"
            for table in self._tables
        )
        [(count,)] = self._rows(f"CREATE TABLE faults AS {faulty}")
        if count:
            self._rejects.append("SELECT *, NULL AS original FROM faults")
        return bool(count)

    def _require_columns(self) -> None:
        present = {name.lower() for name in self._columns}
        for check in self._checks:
            for name in check.columns:
                if name.lower() not in present:
                    raise EtlError(
                        f"The check {check.name} needs a column {name}, "
                        f"and the columns are: {', '.join(self._columns)}."
                    )

    def _kept(self, result: str, to: Path | None) -> str:
        names = [*self._columns, *(PLACE if self._positions else ())]
        sql = f"SELECT {', '.join(map(duck.name, names))} FROM (\n{result}\n)"
        return self._write(sql, to) if to else sql

    def _write(self, sql: str, to: Path) -> str:
        longest = max(self._tables, key=lambda table: table.size / max(table.rows, 1))
        options = f"FORMAT parquet, USE_TMP_FILE false, {row_group(longest.size, longest.rows)}"
        # Threads would shuffle groups, reorder sums and move the bounds of row groups, and equal
        # inputs must give equal files.
        self._db.execute("SET threads = 1")
        self._db.execute(f"COPY (\n{sql}\n) TO {duck.literal(str(to))} ({options})")
        self._db.execute("RESET threads")
        return f"SELECT * FROM {duck.parquet(to)}"

    def _audit(self, rows: str) -> tuple[int, dict[Check, int]]:
        """The number of rows, and of those that break each check, in one pass."""
        import duckdb

        measures = {c: _breaches(c) for c in self._checks if not c.judge}
        try:
            [(count, *failed)] = self._rows(
                f"SELECT {', '.join(['count(*)', *measures.values()])} FROM (\n{rows}\n)"
            )
        except duckdb.Error:
            for check, measure in measures.items():
                try:
                    self._rows(f"SELECT {measure} FROM (\n{rows}\n)")
                except duckdb.Error as error:
                    cause = str(error).partition("\n\nLINE")[0]
                    raise EtlError(f"The check {check.name} cannot be run. {cause}") from None
            raise
        return count, dict(zip(measures, failed, strict=True))

    def _sift(self) -> tuple[str, dict[Check, int]]:
        """Set aside the rows that break a quarantining check, each for the first that it breaks."""
        checks = [check for check in self._checks if check.action == "quarantine"]
        rows = self._numbered()
        self._db.execute("CREATE TABLE sifted (_n BIGINT, reason VARCHAR)")
        counts = {}
        # A row that is bad in itself must not displace a good one with the same key.
        for check in sorted(dict.fromkeys(checks), key=lambda check: check.is_key):
            left = f"(FROM {rows} ANTI JOIN sifted USING (_n))"
            [(counts[check],)] = self._rows(
                f"INSERT INTO sifted SELECT _n, reason FROM ({_breaking(check, left)})"
            )
        self._rejects.append(
            f"SELECT _file, _row, sifted.reason, {as_json(tuple(self._columns), 'r')} AS original "
            f"FROM {rows} r JOIN sifted USING (_n)"
        )
        bad = self._write("FROM sifted", self._task.scratch / "sifted.parquet")
        return f"FROM {rows} WHERE _n NOT IN (SELECT _n FROM ({bad}))", counts

    def _numbered(self) -> str:
        """The result in a file of its own, with `_n` for each row's number."""
        path = self._task.scratch / "result.parquet"
        self._query.trace()
        self._write(self._query.sql, path)
        return f"(SELECT *, file_row_number AS _n FROM {duck.parquet(path)})"

    def _gather(self) -> int:
        """Give the rows set aside their original values, and count them."""
        if not self._rejects:
            return 0
        [(count,)] = self._rows(f"CREATE TABLE rejects AS {' UNION ALL '.join(self._rejects)}")
        originals = " UNION ALL ".join(table.originals("rejects") for table in self._tables)
        self.quarantined = f"""
            SELECT {duck.literal(self._task.label)} AS task, _file AS source_file,
                _row AS source_row, reason, coalesce(o.original, r.original::VARCHAR) AS original
            FROM rejects r
            LEFT JOIN (SELECT DISTINCT ON (_file, _row) * FROM ({originals})) o USING (_file, _row)
        """
        return int(count)

    def _judge(self, counts: Counts, failed: dict[Check, int], sifted: str | None) -> None:
        complaints = []
        for check in self._checks:
            complaint = check.judge(counts) if check.judge else None
            number = failed.get(check, 0)
            if check.name.startswith(QUARANTINED_SHARE):
                number = counts.quarantined
                complaint = complaint and complaint + self._samples("FROM rejects")
            elif number and check.action != "quarantine":
                complaint = f"broken by {number:,} of {counts.staged:,} rows"
                if check.action == "fail":
                    sifted = sifted or f"FROM {self._numbered()}"
                    complaint += self._samples(_breaking(check, f"({sifted})"))
            passed = not complaint and (bool(check.judge) or not number)
            self.results.append(
                {"check": check.name, "action": check.action, "failed": number, "passed": passed}
            )
            if complaint and check.action == "warn":
                disk.log.warning("%s: %s: %s", self._task.label, check.name, complaint)
            elif complaint:
                complaints.append(f"\n  {check.name}: {complaint}")
        if complaints:
            raise EtlError(f"A check failed, so nothing was published.{''.join(complaints)}")

    def _samples(self, rows: str) -> str:
        found = self._rows(
            f"SELECT _file, _row, reason FROM (\n{rows}\n) ORDER BY ALL LIMIT {_SAMPLES}"
        )
        return "".join(
            f"\n    {f'{file}, row {row}: ' if row else ''}{one_line(reason)}"
            for file, row, reason in found
        )

    def _rows(self, sql: str) -> list[Any]:
        return self._db.execute(sql).fetchall()


def _breaches(check: Check) -> str:
    """An aggregate for the number of rows that break a check."""
    if not check.is_key:
        return f"count(CASE WHEN {check.broken} THEN 1 END)"
    names = list(map(duck.name, check.columns))
    key = f"CASE WHEN {_has_key(check)} THEN ({', '.join(names)}) END" if names[1:] else names[0]
    return f"count({key}) - count(DISTINCT {key})"


def _has_key(check: Check) -> str:
    return " AND ".join(f"{duck.name(name)} IS NOT NULL" for name in check.columns)


def _breaking(check: Check, rows: str) -> str:
    """A SELECT of the `_n`, `_file`, `_row` and `reason` of each row that breaks a check."""
    values = (
        f"{duck.literal(f'{name} is ')} || "
        f"coalesce('''' || left({duck.name(name)}::VARCHAR, 80) || '''', 'NULL')"
        for name in check.columns
    )
    reason = duck.literal(f"the row breaks {check.name}")
    if check.columns:
        tail = duck.literal(f", which breaks {check.name}")
        reason = f"concat_ws(' and ', {', '.join(values)}) || {tail}"
    where = check.broken
    if check.is_key:
        key = ", ".join(map(duck.name, check.columns))
        where = f"{_has_key(check)} QUALIFY _n > min(_n) OVER (PARTITION BY {key})"
    return f"SELECT _n, _file, _row, {reason} AS reason FROM {rows} WHERE {where}"
