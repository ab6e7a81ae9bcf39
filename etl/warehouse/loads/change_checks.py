"""Runs a load's checks on a table as it will be after a change, and writes the quarantine.

Only the rows that come and go are read. The last receipt has the counts for all the others.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from etl.core import duck
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.stage import quarantine
from etl.stage.checked import CheckedTask
from etl.stage.checker import Checker
from etl.stage.checks import Check, Counts, not_null, satisfies
from etl.warehouse import table_checks
from etl.warehouse.loads import history
from etl.warehouse.loads.rules import MustRebuild, NewRows, Rules
from etl.warehouse.portable import MAX_KEY_BYTES, storable
from etl.warehouse.schema import Schema
from etl.warehouse.table import Table


class ChangeChecks:
    """The checks of one change. Rows are passed as SELECTs."""

    def __init__(
        self,
        db: duck.Connection,
        task: CheckedTask,
        table: Table,
        new: NewRows,
        rules: Rules,
        follows: Receipt | None,
        parts: Iterable[tables.FileRows],
        columns: Schema,
        key: list[str],
    ) -> None:
        """`parts` are the new rows without deletions. The table will have these `columns`."""
        self._db, self._task, self._table = db, task, table
        self._new, self._rules, self._follows = new, rules, follows
        self._columns, self._key = columns, key
        self.checker = Checker(db, task, parts, self._checks())
        self.checker.require_columns(list(columns))
        # For each check, the number of the table's rows that break it.
        self._failures = self._failures_held()

    def _checks(self) -> list[Check]:
        """The load's own, and those that keep a row that no warehouse takes from blocking it.

        A batch is never replaced, so such a row has to be quarantined, and must not fail the load.
        """
        checks = [not_null(*self._key).quarantine()] if self._key else []
        if any(self._columns[name] == "VARCHAR" for name in self._key):
            room = MAX_KEY_BYTES - (history.KEY_BYTES if self._new.history else 0)
            fits = f"strlen(concat({duck.names(self._key)})) <= {room}"
            checks.append(satisfies(fits, "key_fits_an_index").quarantine())
        checks += self._rules.checks
        if self._new.history:
            history.require_free_names(self._table.name, self._columns)
            # Here, no later version takes the place of one with a value that cannot be stored.
            checks += [check.quarantine() for check in storable(self._columns)]
        return checks

    def _failures_held(self) -> Counter[Check]:
        results = self._follows.facts.get("checks", []) if self._follows else []
        recorded = {result["check"]: result["failed"] for result in results}
        failures = Counter({check: recorded.get(check.name, 0) for check in self.checker.checks})
        stored = self._follows.stored["columns"] if self._follows else {}
        held = {name.lower() for name in self._columns if name in stored}
        current = "valid_to IS NULL" if self._new.history else "TRUE"
        for check in self.checker.checks:
            # The table that a `references` check names may have changed since the last load.
            if check.parent and check.action != "quarantine" and check.columns[0].lower() in held:
                failures[check] = table_checks.orphans(
                    check, self._table, self._db, self._task.scratch, current
                )
        return failures

    def without_bad_rows(self, rows: str) -> tuple[str, int]:
        """Quarantine rows that break a check of single rows. Also returns how many were checked."""
        checks = [c for c in self.checker.checks if c.action == "quarantine" and not c.is_key]
        count, failures = self.checker.count_failures(rows, checks)
        if any(failures.values()):
            rows, failures = self.checker.quarantine_failures(rows, list(self._columns), checks)
            self._failures.update(failures)
        return rows, count

    def without_repeats(
        self, rows: str, removed: str | None, table_has: Callable[[str, str | None], bool]
    ) -> str:
        """Quarantine the rows that break a `unique` check, which spans the whole table.

        `table_has(values, removed)` tells whether a row that stays has one of these values.
        """
        checks = [c for c in self.checker.checks if c.is_key and not self._follows_from_key(c)]
        for check in checks if self._follows else ():
            values = f"SELECT {duck.names(check.columns)} FROM ({rows})"
            # Which of two rows came first is known only from their batches.
            if self._failures[check] or table_has(values, removed):
                raise MustRebuild
        checks = [check for check in checks if check.action == "quarantine"]
        if checks and any(self.checker.count_failures(rows, checks)[1].values()):
            ordered = f"SELECT * EXCLUDE (_n) FROM ({rows}) ORDER BY _arrival, _row, _n"
            numbered = self.checker.numbered(ordered)
            rows, failures = self.checker.quarantine_failures(numbered, list(self._columns), checks)
            self._failures.update(failures)
        return rows

    def _follows_from_key(self, unique: Check) -> bool:
        columns = set(map(str.lower, unique.columns))
        return bool(self._key) and columns >= set(map(str.lower, self._key))

    def run(
        self, good: str, rows: str, removed: str | None, *, read: int, deleted: int
    ) -> dict[str, Any]:
        """Check the table as it will be, write the quarantine, and return the receipt's facts."""
        checker, follows = self.checker, self._follows
        quarantined = checker.collect_quarantined()
        if self._new.check_files:
            self._new.check_files(checker, good, rows, self._columns)
        elif quarantined and self._new.batches is not None:
            checker.require_mostly_good_batches(good)

        checks = [check for check in checker.checks if check.action != "quarantine"]
        added, new_failures = checker.count_failures(rows, checks)
        taken_out, old_failures = checker.count_failures(removed, checks) if removed else (0, {})
        self._failures.update(new_failures)
        self._failures.subtract(old_failures)
        for check in checks:
            # Only the batches can tell the file and the row of an orphan that the table holds.
            if (
                check.parent
                and check.action == "fail"
                and self._failures[check] > new_failures[check]
            ):
                raise MustRebuild

        totals: Counter[str] = Counter(follows.facts.get("totals") if follows else None)
        totals.update(rows_read=read, rows_quarantined=quarantined, rows_deleted=deleted)
        published = follows or self._table.last_receipt()
        counts = Counts(
            self._task,
            staged=(_current_count(follows) if follows else 0) + added - taken_out,
            quarantined=totals["rows_quarantined"],
            read=totals["rows_read"],
            before=_current_count(published) if published else None,
        )
        results = checker.results(counts, +self._failures, lambda: rows)
        quarantine.write(
            self._db, self._task.quarantine, checker.quarantined, accumulate=follows is not None
        )
        facts = {"rows_read": read, "rows_quarantined": quarantined}
        if deleted:
            facts["rows_deleted"] = deleted
        return {**facts, "checks": results, "totals": dict(totals)}


def _current_count(receipt: Receipt) -> int:
    return int(receipt.stored.get("current", receipt.stored)["rows"])
