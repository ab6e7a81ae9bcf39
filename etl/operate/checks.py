"""Reads the results of checks, as receipts and journals record them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_OUTCOMES = {"warn": "warned", "quarantine": "quarantined"}


class CheckResult(NamedTuple):
    task: str
    check: str
    # What the check does with bad rows, such as "warn".
    action: str
    passed: bool
    # How many rows broke it.
    rows: int

    @property
    def outcome(self) -> str:
        """One of passed, warned, quarantined and failed."""
        return "passed" if self.passed else _OUTCOMES.get(self.action, "failed")


def results(task: str, fact: object) -> list[CheckResult]:
    """Parse a task's fact `checks`.

    A user's task may record anything under that name, so what is not a result is skipped.
    """
    entries = fact if isinstance(fact, list) else []
    return [
        CheckResult(task, str(each["check"]), each["action"], each["passed"], each.get("failed", 0))
        for each in entries
        if isinstance(each, dict) and "check" in each and "action" in each and "passed" in each
    ]


def summed(each: Iterable[CheckResult]) -> list[CheckResult]:
    """Add up the results that have the same task and check. Those that failed come first."""
    groups = defaultdict(list)
    for result in each:
        groups[result.task, result.check].append(result)
    totals = []
    for (task, check), group in groups.items():
        worst = min(group, key=lambda result: result.passed)
        rows = sum(result.rows for result in group)
        totals.append(CheckResult(task, check, worst.action, worst.passed, rows))
    return sorted(totals, key=lambda result: result.passed)
