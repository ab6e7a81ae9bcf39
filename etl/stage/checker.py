"""Runs checks on rows, and gathers those that are set aside with their places and reasons."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from etl.core import duck, parquet_types
from etl.core.errors import EtlError, one_line
from etl.engine.definition import label
from etl.engine.task import Task
from etl.sources.rows import new_file
from etl.sources.tables import FileRows
from etl.sources.tables.file_rows import as_json
from etl.sources.tables.text import row_group
from etl.stage import check_results, quarantine
from etl.stage.check_results import SAMPLES, has_key, reason, with_defaults
from etl.stage.checked import CheckedTask
from etl.stage.checks import Check, Counts

# A batch of at least this many rows is refused if most of them are bad.
_LARGE_BATCH = 100


class Checker:
    """Checks the rows of one build. Its methods take and give SELECTs with `_file` and `_row`."""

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
        # A SELECT of them in the quarantine's layout, once `collect_quarantined()` has been called.
        self.quarantined = quarantine.NO_ROWS
        self._is_share_per_file = False

    def quarantine_faults(self) -> int:
        """Set aside the rows that could not be read or typed, and return their number."""
        faulty = " UNION ALL ".join(
            f"SELECT _file, _row, _fault AS reason FROM ({table.traced}) WHERE _fault IS NOT NULL"
            for table in self._tables
        )
        [(count,)] = self._rows(f"CREATE TABLE faults AS {faulty}")
        if count:
            self._rejects.append("SELECT *, NULL AS original FROM faults")
        return int(count)

    def require_columns(self, columns: Sequence[str]) -> None:
        check_results.require_columns(self._declared, columns)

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

    def count_failures(self, rows: str, checks: Iterable[Check]) -> tuple[int, dict[Check, int]]:
        """The number of rows, and of those that break each check, in one pass."""
        import duckdb

        measures = {check: _count_breaking(check) for check in checks if not check.test_counts}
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

    def quarantine_failures(
        self, numbered: str, columns: Sequence[str], checks: Iterable[Check]
    ) -> tuple[str, dict[Check, int]]:
        """Set aside the rows that break these checks, each for the first that it breaks."""
        set_aside, counts = f"set_aside_{len(self._rejects)}", {}
        self._db.execute(f"CREATE TABLE {set_aside} (_n BIGINT, reason VARCHAR)")
        # A row that is bad in itself must not displace a good one with the same key.
        for check in sorted(checks, key=lambda check: check.is_key):
            left = f"FROM ({numbered}) ANTI JOIN {set_aside} USING (_n)"
            [(counts[check],)] = self._rows(
                f"INSERT INTO {set_aside} SELECT _n, reason FROM ({_breaking(check, left)})"
            )
        self._rejects.append(
            f"SELECT _file, _row, s.reason, {as_json(tuple(columns), 'r')} AS original "
            f"FROM ({numbered}) r JOIN {set_aside} s USING (_n)"
        )
        bad = self.write(f"FROM {set_aside}", new_file(self._task.scratch))
        return f"FROM ({numbered}) WHERE _n NOT IN (SELECT _n FROM ({bad}))", counts

    def collect_quarantined(self) -> int:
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

    def require_mostly_good_batches(self, good: str) -> None:
        """Raise if a large batch is mostly bad. It would hardly show in a large table's share."""
        check = next(check for check in self.checks if check.limits_quarantine)
        found = self._rows(f"""
            SELECT _file, sum(bad), count(*)
            FROM (SELECT _file, 1 AS bad FROM rejects UNION ALL SELECT _file, 0 FROM ({good}))
            GROUP BY _file HAVING count(*) >= {_LARGE_BATCH} AND 2 * sum(bad) > count(*)
            ORDER BY _file""")
        for file, bad, read in found:
            counts = Counts(self._task, read - bad, bad, read, None)
            if (
                check.test_counts
                and check.action == "fail"
                and (complaint := check.test_counts(counts))
            ):
                samples = self._samples(f"FROM rejects WHERE _file = {duck.literal(file)}")
                raise check_results.failure([f"{check.name}: in {file}, {complaint}{samples}"])

    def bad_files(self, good: str, more: Sequence[Check]) -> dict[str, str]:
        """Each file that fails a check of single rows, or one of `more`, with the reason.

        If there is none, each file that has too many quarantined rows. That limit then applies to
        each file, and no longer to their total.
        """
        found: dict[str, str] = {}
        checks = [c for c in (*self.checks, *more) if c.action == "fail" and c.broken]
        for check, failed in self.count_failures(good, checks)[1].items():
            firsts = f"""
                SELECT _file, count(*), min(_row), arg_min(reason, _row)
                FROM ({_breaking(check, good)}) GROUP BY _file"""
            for file, count, row, why in self._rows(firsts) if failed else ():
                others = f" (and {count - 1:,} more)" if count > 1 else ""
                found.setdefault(file, f"row {row}: {one_line(why)}{others}")
        # A failing file's rows may have put other files' rows in the quarantine, as repeats.
        return found or self._files_with_many_rejects(good)

    def _files_with_many_rejects(self, good: str) -> dict[str, str]:
        check = next(check for check in self.checks if check.limits_quarantine)
        self._is_share_per_file = check.action == "fail"
        found = {}
        for file, bad, kept, row, why in self._rows(f"""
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
            if (
                self._is_share_per_file
                and check.test_counts
                and (complaint := check.test_counts(counts))
            ):
                found[file] = f"{complaint}. Row {row}: {one_line(why)}"
        return found

    def repeating_files(self, rows: str, first: Collection[str]) -> dict[str, str]:
        """The files that break a `unique` check, if those named `first` came before all others."""
        checks = [check for check in self.checks if check.is_key and check.action == "fail"]
        for check in (
            check for check, failed in self.count_failures(rows, checks)[1].items() if failed
        ):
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
            # A row that only repeats one in a refused file is no repeat.
            refused = {file for file, *_ in repeats}
            return {
                file: f"row {row}: {one_line(why)}. The first is in {holder}"
                for file, holder, row, why in repeats
                if holder == file or holder not in refused
            }
        return {}

    def results(
        self, counts: Counts, failed: Mapping[Check, int], numbered: Callable[[], str]
    ) -> list[dict[str, Any]]:
        """Each check's result. Raises if one fails, with examples from the `numbered` rows."""

        def samples(check: Check | None) -> str:
            return self._samples(_breaking(check, numbered()) if check else "FROM rejects")

        return check_results.results(
            self.checks, counts, failed, samples, limit_quarantine=not self._is_share_per_file
        )

    def _samples(self, rows: str) -> str:
        found = self._rows(
            f"SELECT _file, _row, reason FROM (\n{rows}\n) ORDER BY ALL LIMIT {SAMPLES}"
        )
        return "".join(
            f"\n    {f'{file}, row {row}: ' if row else ''}{one_line(why)}"
            for file, row, why in found
        )

    def _rows(self, sql: str) -> list[Any]:
        return self._db.execute(sql).fetchall()


def _count_breaking(check: Check) -> str:
    """An aggregate for the number of rows that break a check."""
    if not check.is_key:
        return f"count(CASE WHEN {check.broken} THEN 1 END)"
    names = list(map(duck.name, check.columns))
    key = f"CASE WHEN {has_key(check)} THEN ({', '.join(names)}) END" if names[1:] else names[0]
    return f"count({key}) - count(DISTINCT {key})"


def _breaking(check: Check, rows: str) -> str:
    """A SELECT of the `_n`, `_file`, `_row` and `reason` of each row that breaks a check."""
    where = check.broken
    if check.is_key:
        key = ", ".join(map(duck.name, check.columns))
        where = f"{has_key(check)} QUALIFY _n > min(_n) OVER (PARTITION BY {key})"
    return f"SELECT _n, _file, _row, {reason(check)} AS reason FROM ({rows}) WHERE {where}"
