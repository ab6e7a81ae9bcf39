"""Runs checks on rows, and gathers those that are set aside with their places and reasons."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etl.core import duck, parquet_types
from etl.core.errors import CheckFailed, EtlError, one_line
from etl.core.log import log
from etl.engine.definition import label
from etl.engine.task import Task
from etl.sources.rows import new_file
from etl.sources.tables import FileRows
from etl.sources.tables.file_rows import as_json
from etl.sources.tables.text import row_group
from etl.stage import quarantine
from etl.stage.checked import CheckedTask
from etl.stage.checks import QUARANTINED_SHARE, Check, Counts, quarantined_at_most

SAMPLES = 3
# A batch of at least this many rows is refused if most of them are bad.
_LARGE_BATCH = 100


class Checker:
    """Its methods take and give rows as SELECTs with the columns `_file` and `_row`."""

    def __init__(
        self, db: duck.Connection, task: Task, tables: Iterable[FileRows], checks: Sequence[Check]
    ) -> None:
        if isinstance(task, CheckedTask):
            checks = list(map(task._runnable, checks))
        self._declared, self.checks = checks, with_defaults(checks)
        self._db, self._task = db, task
        self._tables = list({id(table): table for table in tables}.values())
        # SELECTs of the `_file`, `_row`, `reason` and `original` of the rows set aside.
        self._rejects: list[str] = []
        # A SELECT of them in the quarantine's layout, once `gather()` has been called.
        self.quarantined = quarantine.NO_ROWS
        self._is_share_per_file = False

    def set_aside_faults(self) -> bool:
        """Set aside the rows that could not be read or typed. False if there is none."""
        faulty = " UNION ALL ".join(
            f"SELECT _file, _row, _fault AS reason FROM ({table.traced}) WHERE _fault IS NOT NULL"
            for table in self._tables
        )
        [(count,)] = self._rows(f"CREATE TABLE faults AS {faulty}")
        if count:
            self._rejects.append("SELECT *, NULL AS original FROM faults")
        return bool(count)

    def require_columns(self, columns: Sequence[str]) -> None:
        require_columns(self._declared, columns)

    def write(self, rows: str, to: Path) -> str:
        """Write the rows as Parquet, and return a SELECT of that file."""
        longest = max(self._tables, key=lambda table: table.size / max(table.count, 1))
        options = f"FORMAT parquet, USE_TMP_FILE false, {row_group(longest.size, longest.count)}"
        rows = parquet_types.exact(self._db, rows)
        # Threads would shuffle groups, reorder sums and move the bounds of row groups, and equal
        # inputs must give equal files.
        self._db.execute("SET threads = 1")
        self._db.execute(f"COPY (\n{rows}\n) TO {duck.literal(str(to))} ({options})")
        self._db.execute("RESET threads")
        return f"SELECT * FROM {duck.parquet(to)}"

    def numbered(self, rows: str) -> str:
        """The rows in a file of their own, with `_n` for each one's number."""
        self.write(rows, path := new_file(self._task.scratch))
        return f"SELECT *, file_row_number AS _n FROM {duck.parquet(path)}"

    def audit(self, rows: str, checks: Iterable[Check]) -> tuple[int, dict[Check, int]]:
        """The number of rows, and of those that break each check, in one pass."""
        import duckdb

        measures = {check: _breaches(check) for check in checks if not check.judge}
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

    def sift(
        self, numbered: str, columns: Sequence[str], checks: Iterable[Check]
    ) -> tuple[str, dict[Check, int]]:
        """Set aside the rows that break these checks, each for the first that it breaks."""
        sifted, counts = f"sifted_{len(self._rejects)}", {}
        self._db.execute(f"CREATE TABLE {sifted} (_n BIGINT, reason VARCHAR)")
        # A row that is bad in itself must not displace a good one with the same key.
        for check in sorted(checks, key=lambda check: check.is_key):
            left = f"FROM ({numbered}) ANTI JOIN {sifted} USING (_n)"
            [(counts[check],)] = self._rows(
                f"INSERT INTO {sifted} SELECT _n, reason FROM ({_breaking(check, left)})"
            )
        self._rejects.append(
            f"SELECT _file, _row, s.reason, {as_json(tuple(columns), 'r')} AS original "
            f"FROM ({numbered}) r JOIN {sifted} s USING (_n)"
        )
        bad = self.write(f"FROM {sifted}", new_file(self._task.scratch))
        return f"FROM ({numbered}) WHERE _n NOT IN (SELECT _n FROM ({bad}))", counts

    def gather(self) -> int:
        """Give the rows set aside their original values, and count them."""
        nothing = "SELECT '' AS _file, 0 AS _row, '' AS reason, '' AS original WHERE false"
        rejects = " UNION ALL ".join([nothing, *self._rejects])
        [(count,)] = self._rows(f"CREATE TABLE rejects AS {rejects}")
        if count:
            originals = " UNION ALL ".join(table.originals("rejects") for table in self._tables)
            self.quarantined = f"""
                SELECT {duck.literal(label(self._task))} AS task, _file AS source_file,
                    _row AS source_row, reason, coalesce(o.original, r.original) AS original
                FROM rejects r
                LEFT JOIN (SELECT DISTINCT ON (_file, _row) * FROM ({originals})) o
                    USING (_file, _row)
            """
        return int(count)

    def require_mostly_good_files(self, good: str) -> None:
        """One broken batch would hardly show in the share of a large table."""
        [check] = [check for check in self.checks if check.name.startswith(QUARANTINED_SHARE)][:1]
        found = self._rows(f"""
            SELECT _file, sum(bad), count(*)
            FROM (SELECT _file, 1 AS bad FROM rejects UNION ALL SELECT _file, 0 FROM ({good}))
            GROUP BY _file HAVING count(*) >= {_LARGE_BATCH} AND 2 * sum(bad) > count(*)
            ORDER BY _file""")
        for file, bad, read in found:
            counts = Counts(self._task, read - bad, bad, read, None)
            if check.judge and check.action == "fail" and (complaint := check.judge(counts)):
                samples = self._samples(f"FROM rejects WHERE _file = {duck.literal(file)}")
                raise _failure([f"{check.name}: in {file}, {complaint}{samples}"])

    def bad_files(self, good: str, more: Sequence[Check]) -> dict[str, str]:
        """Why each file would fail by itself, by the checks of single rows and `more` of those.

        The quarantined share then holds for each file, and no longer for their total.
        """
        found: dict[str, str] = {}
        checks = [c for c in (*self.checks, *more) if c.action == "fail" and c.broken]
        for check, failed in self.audit(good, checks)[1].items():
            firsts = f"""
                SELECT _file, count(*), min(_row), arg_min(reason, _row)
                FROM ({_breaking(check, good)}) GROUP BY _file"""
            for file, count, row, reason in self._rows(firsts) if failed else ():
                others = f" (and {count - 1:,} more)" if count > 1 else ""
                found.setdefault(file, f"row {row}: {one_line(reason)}{others}")
        # The rows of those files may have put others' in the quarantine, as repeats.
        return found or self._files_with_many_rejects(good)

    def _files_with_many_rejects(self, good: str) -> dict[str, str]:
        [check] = [check for check in self.checks if check.name.startswith(QUARANTINED_SHARE)][:1]
        self._is_share_per_file = check.action == "fail"
        found = {}
        for file, bad, kept, row, reason in self._rows(f"""
            SELECT _file, bad, coalesce(kept, 0), first_row, reason
            FROM (
                SELECT _file, count(*) AS bad, min(_row) AS first_row,
                    arg_min(reason, _row) AS reason
                FROM rejects GROUP BY _file
            ) LEFT JOIN (
                SELECT _file, count(*) AS kept FROM ({good}) ANTI JOIN rejects USING (_file, _row)
                GROUP BY _file
            ) USING (_file)"""):
            counts = Counts(self._task, kept, bad, kept + bad, None)
            if self._is_share_per_file and check.judge and (complaint := check.judge(counts)):
                found[file] = f"{complaint}. Row {row}: {one_line(reason)}"
        return found

    def repeating_files(self, rows: str, first: Collection[str]) -> dict[str, str]:
        """The files that break a `unique` check, if those named `first` came before all others."""
        checks = [check for check in self.checks if check.is_key and check.action == "fail"]
        for check in (check for check, failed in self.audit(rows, checks)[1].items() if failed):
            ordered = f"""
                SELECT * EXCLUDE (_n), row_number() OVER (ORDER BY
                    _file NOT IN (SELECT unnest({duck.literal(sorted(first))}::VARCHAR[])),
                    _arrival, _row, _n) AS _n
                FROM ({rows})"""
            holders = f"""
                SELECT _n, arg_min(_file, _n) OVER (
                    PARTITION BY {", ".join(map(duck.name, check.columns))}) AS holder
                FROM ({ordered})"""
            repeats = self._rows(f"""
                SELECT _file, holder, min(_row), arg_min(reason, _row)
                FROM ({_breaking(check, ordered)}) JOIN ({holders}) USING (_n)
                GROUP BY ALL ORDER BY ALL""")
            # What repeats only a file that is refused itself is no repeat.
            refused = {file for file, *_ in repeats}
            return {
                file: f"row {row}: {one_line(reason)}. The first is in {holder}"
                for file, holder, row, reason in repeats
                if holder == file or holder not in refused
            }
        return {}

    def judge(
        self, counts: Counts, failed: Mapping[Check, int], numbered: Callable[[], str]
    ) -> list[dict[str, Any]]:
        """Each check's result. Raises if one fails, with examples from the `numbered` rows."""

        def samples(check: Check | None) -> str:
            return self._samples(_breaking(check, numbered()) if check else "FROM rejects")

        return judged(self.checks, counts, failed, samples, with_share=not self._is_share_per_file)

    def _samples(self, rows: str) -> str:
        found = self._rows(
            f"SELECT _file, _row, reason FROM (\n{rows}\n) ORDER BY ALL LIMIT {SAMPLES}"
        )
        return "".join(
            f"\n    {f'{file}, row {row}: ' if row else ''}{one_line(reason)}"
            for file, row, reason in found
        )

    def _rows(self, sql: str) -> list[Any]:
        return self._db.execute(sql).fetchall()


def with_defaults(checks: Sequence[Check]) -> list[Check]:
    """The checks of a build. Those that follow the clock are judged at the end of the run."""
    if not any(check.name.startswith(QUARANTINED_SHARE) for check in checks):
        checks = [*checks, quarantined_at_most()]
    return [check for check in dict.fromkeys(checks) if not check.max_age]


def require_columns(checks: Iterable[Check], columns: Sequence[str]) -> None:
    present = {name.lower() for name in columns}
    for check in checks:
        for name in check.columns:
            if name.lower() not in present:
                raise EtlError(
                    f"The check {check.name} needs a column {name}, "
                    f"and the columns are: {', '.join(columns)}."
                )


def judged(
    checks: Iterable[Check],
    counts: Counts,
    failed: Mapping[Check, int],
    samples: Callable[[Check | None], str],
    *,
    with_share: bool = True,
) -> list[dict[str, Any]]:
    """Each check's result. `samples` shows rows that break one, or for None the quarantined."""
    results, complaints = [], []
    for check in checks:
        complaint = check.judge(counts) if check.judge else None
        number = failed.get(check, 0)
        if check.name.startswith(QUARANTINED_SHARE):
            number = counts.quarantined
            complaint = complaint + samples(None) if complaint and with_share else None
        elif number and check.action != "quarantine":
            complaint = f"broken by {number:,} of {counts.staged:,} rows"
            if check.action == "fail":
                complaint += samples(check)
        passed = not complaint and (bool(check.judge) or not number)
        results.append(
            {"check": check.name, "action": check.action, "failed": number, "passed": passed}
        )
        if complaint and check.action == "warn":
            log.warning("%s: %s: %s", label(counts.task), check.name, complaint)
        elif complaint:
            complaints.append(f"{check.name}: {complaint}")
    if complaints:
        raise _failure(complaints)
    return results


def _failure(complaints: list[str]) -> CheckFailed:
    return CheckFailed("\n  ".join(["A check failed, so nothing was published.", *complaints]))


def _breaches(check: Check) -> str:
    """An aggregate for the number of rows that break a check."""
    if not check.is_key:
        return f"count(CASE WHEN {check.broken} THEN 1 END)"
    names = list(map(duck.name, check.columns))
    key = f"CASE WHEN {has_key(check)} THEN ({', '.join(names)}) END" if names[1:] else names[0]
    return f"count({key}) - count(DISTINCT {key})"


def has_key(check: Check) -> str:
    return " AND ".join(f"{duck.name(name)} IS NOT NULL" for name in check.columns)


def reason(check: Check) -> str:
    """SQL for the text that says why a row breaks a check."""
    if not check.columns:
        return duck.literal(f"the row breaks {check.name}")
    values = (
        f"{duck.literal(f'{name} is ')} || "
        f"coalesce('''' || left({duck.name(name)}::VARCHAR, 80) || '''', 'NULL')"
        for name in check.columns
    )
    tail = duck.literal(f", which breaks {check.name}")
    return f"concat_ws(' and ', {', '.join(values)}) || {tail}"


def _breaking(check: Check, rows: str) -> str:
    """A SELECT of the `_n`, `_file`, `_row` and `reason` of each row that breaks a check."""
    where = check.broken
    if check.is_key:
        key = ", ".join(map(duck.name, check.columns))
        where = f"{has_key(check)} QUALIFY _n > min(_n) OVER (PARTITION BY {key})"
    return f"SELECT _n, _file, _row, {reason(check)} AS reason FROM ({rows}) WHERE {where}"
