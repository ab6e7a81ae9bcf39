"""Runs a model's checks in the warehouse. Only the rows that break one are read out."""

from collections.abc import Mapping, Sequence
from typing import Any

from etl.core import duck
from etl.core.errors import one_line
from etl.engine.definition import label
from etl.sources.tables.file_rows import as_json
from etl.stage import check_results, quarantine
from etl.stage.checked import CheckedTask
from etl.stage.checks import Check, Counts
from etl.warehouse.models.draft_table import DraftTable
from etl.warehouse.schema import match_columns

# For each row, the number of the first check that it breaks, or NULL.
_BROKEN = "_etl_broken"
_ORDERED_TYPES = ("BOOLEAN", "SMALLINT", "INTEGER", "BIGINT", "DOUBLE", "DECIMAL", "DATE", "TIME")


class DraftChecker:
    """Checks a draft table, and takes the quarantined rows out of it."""

    def __init__(
        self,
        task: CheckedTask,
        table: str,
        draft: DraftTable,
        checks: Sequence[Check],
        parents: Mapping[str, str],
    ) -> None:
        """`parents` has the SQL name of each table that a `references` check names."""
        self._parents = parents
        self._task, self._name, self._draft = task, table, draft
        self._checks = check_results.with_defaults(checks)
        check_results.require_columns(checks, list(draft.schema))
        self._of_rows = [check for check in self._checks if not check.test_counts]

    def run(self, before: int | None) -> dict[str, Any]:
        """Set aside the bad rows, and return the facts for the receipt. Raises if a check fails."""
        read, failed = self._count_failures()
        quarantining = [check for check in self._of_rows if check.action == "quarantine"]
        bad, rejects = 0, quarantine.NO_ROWS
        if any(failed[check] for check in quarantining):
            rejects, set_aside = self._quarantine(quarantining)
            bad, failed = sum(set_aside.values()), self._count_failures()[1] | set_aside

        def samples(check: Check | None) -> str:
            return self._samples(
                self._breaking([check], check_results.SAMPLES) if check else rejects
            )

        counts = Counts(self._task, read - bad, bad, read, before)
        results = check_results.results(self._checks, counts, failed, samples)
        if quarantining:
            with duck.connect(self._task.scratch, shared=True) as db:
                quarantine.write(db, self._task.quarantine, rejects, accumulate=False)
        return {"rows_read": read, "rows_quarantined": bad, "checks": results}

    def _count_failures(self) -> tuple[int, dict[Check, int]]:
        """The number of rows, and of those that break each check."""
        single = [check for check in self._of_rows if not check.is_key]
        measures = ["count(*)", *(f"count(CASE WHEN {self._test(c)} THEN 1 END)" for c in single)]
        count, *numbers = self._draft.row(f"SELECT {', '.join(measures)} FROM {self._rows(single)}")
        failed = dict(zip(single, map(int, numbers), strict=True))
        for check in (check for check in self._of_rows if check.is_key):
            repeats = f"""
                SELECT count(*) - 1 AS n FROM {self._draft.table}
                WHERE {check_results.has_key(check)}
                GROUP BY {duck.names(check.columns)} HAVING count(*) > 1"""
            failed[check] = int(self._draft.row(f"SELECT sum(n) FROM ({repeats}) r")[0] or 0)
        return int(count), failed

    def _quarantine(self, checks: Sequence[Check]) -> tuple[str, dict[Check, int]]:
        """Take out the rows that break these. Returns them, and how many broke each first."""
        rejects, names = self._breaking(checks), duck.names(self._draft.schema)
        with duck.connect(self._task.scratch, shared=True) as db:
            counts = dict(db.execute(f"SELECT n, count(*) FROM ({rejects}) GROUP BY n").fetchall())
        good = f"SELECT {names} FROM ({self._with_first_broken(checks)}) j WHERE {_BROKEN} IS NULL"
        self._draft.keep_only(good)
        set_aside = {check: counts.get(number, 0) for number, check in enumerate(checks)}
        return f"SELECT * EXCLUDE (n) FROM ({rejects})", set_aside

    def _breaking(self, checks: Sequence[Check], limit: int | None = None) -> str:
        """A local copy of the rows that break these, in the quarantine's layout and with `n`."""
        select = f"SELECT * FROM ({self._with_first_broken(checks)}) j WHERE {_BROKEN} IS NOT NULL"
        rows = self._draft.copy_out(select + f" LIMIT {limit}" * bool(limit), {_BROKEN: "BIGINT"})
        reasons = " ".join(f"WHEN {n} THEN {check_results.reason(c)}" for n, c in enumerate(checks))
        return f"""
            SELECT {duck.literal(label(self._task))} AS task, NULL::VARCHAR AS source_file,
                NULL::BIGINT AS source_row, CASE {_BROKEN} {reasons} END AS reason,
                {as_json(tuple(self._draft.schema))} AS original, {_BROKEN} AS n
            FROM {rows.subquery} t"""

    def _samples(self, rows: str) -> str:
        select = f"SELECT reason, original FROM ({rows}) ORDER BY ALL LIMIT {check_results.SAMPLES}"
        with duck.connect(self._task.scratch, shared=True) as db:
            found = db.execute(select).fetchall()
        return "".join(f"\n    {one_line(reason)}: {one_line(row)[:200]}" for reason, row in found)

    def _with_first_broken(self, checks: Sequence[Check]) -> str:
        """Every row, with the number of the first check that it breaks."""
        names, single = duck.names(self._draft.schema), [c for c in checks if not c.is_key]
        cases = "".join(f" WHEN {self._test(c)} THEN {checks.index(c)}" for c in single)
        first = f"CASE{cases} END" if cases else "CAST(NULL AS INTEGER)"
        rows = f"SELECT {names}, {first} AS {_BROKEN} FROM {self._rows(single)}"
        # A query's rows come in no order, so the one that keeps a key is the first by its values.
        order = ", ".join(
            duck.name(name) if kind.startswith(_ORDERED_TYPES) else _as_text(name)
            for name, kind in self._draft.schema.items()
        )
        # A row that is bad in itself must not displace a good one with the same key.
        for check in (check for check in checks if check.is_key):
            same = f"PARTITION BY {duck.names(check.columns)}, {_BROKEN} ORDER BY {order}"
            repeats = f"{check_results.has_key(check)} AND row_number() OVER ({same}) > 1"
            first = f"coalesce({_BROKEN}, CASE WHEN {repeats} THEN {checks.index(check)} END)"
            rows = f"SELECT {names}, {first} AS {_BROKEN} FROM ({rows}) k"
        return rows

    def _test(self, check: Check) -> str:
        if not check.parent:
            return f"({check.broken})"
        return f"({check_results.has_key(check)} AND {self._parent_key(check)} IS NULL)"

    def _parent_key(self, check: Check) -> str:
        return f"_etl_key_{self._checks.index(check)}"

    def _rows(self, checks: Sequence[Check]) -> str:
        """The table, joined to the keys that these checks refer to. NOT IN would be quadratic."""
        draft, rows = self._draft, self._draft.table
        for check in checks:
            if check.parent:
                table, column = check.parent
                parent = draft.table if table == self._name else f"{self._parents[table]} p"
                [column] = match_columns([column], draft.column_types(parent), table)
                [own] = match_columns(check.columns, draft.schema, self._name)
                sides = [duck.name(column), duck.name(own)]
                if draft.schema[own] == "VARCHAR":
                    sides = list(map(draft.dialect.join_key, sides))
                key = self._parent_key(check)
                keys = f"SELECT DISTINCT {sides[0]} AS {key} FROM {parent}"
                rows += f" LEFT JOIN ({keys}) {key}s ON {key} = {sides[1]}"
        return rows


def _as_text(column: str) -> str:
    return f"CAST({duck.name(column)} AS VARCHAR)"
