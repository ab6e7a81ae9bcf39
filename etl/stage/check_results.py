"""What checks have in common, whether they run in DuckDB or in the warehouse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from etl.core import duck
from etl.core.errors import CheckFailed, EtlError
from etl.core.log import log
from etl.core.words import plural
from etl.engine.definition import label
from etl.stage.checks import Check, Counts, quarantined_at_most

# How many of the rows that break a check a message shows.
SAMPLES = 3


def with_defaults(checks: Sequence[Check]) -> list[Check]:
    """The checks that a build runs. `fresh` is not among them: it runs at the end of each run."""
    if not any(check.limits_quarantine for check in checks):
        checks = [*checks, quarantined_at_most()]
    return [check for check in dict.fromkeys(checks) if not check.max_age]


def require_columns(checks: Iterable[Check], columns: Sequence[str]) -> None:
    """Raise if a check names a column that the rows lack."""
    present = {name.lower() for name in columns}
    for check in checks:
        for name in check.columns:
            if name.lower() not in present:
                raise EtlError(
                    f"The check {check.name} needs a column {name}, "
                    f"and the columns are: {', '.join(columns)}."
                )


def results(
    checks: Iterable[Check],
    counts: Counts,
    failures: Mapping[Check, int],
    samples: Callable[[Check | None], str],
    *,
    limit_quarantine: bool = True,
) -> list[dict[str, Any]]:
    """Each check's result, for the receipt. Raises if one fails.

    `samples` gives the lines that show rows which break a check, or for None quarantined rows.
    """
    found, complaints = [], []
    for check in checks:
        complaint = check.test_counts(counts) if check.test_counts else None
        number = failures.get(check, 0)
        if check.limits_quarantine:
            number = counts.quarantined
            complaint = complaint + samples(None) if complaint and limit_quarantine else None
        elif number and check.action != "quarantine":
            complaint = f"broken by {number:,} of {plural(counts.staged, 'row')}"
            if check.action == "fail":
                complaint += samples(check)
        passed = not complaint and (bool(check.test_counts) or not number)
        found.append(
            {"check": check.name, "action": check.action, "failed": number, "passed": passed}
        )
        if complaint and check.action == "warn":
            log.warning("%s: %s: %s", label(counts.task), check.name, complaint)
        elif complaint:
            complaints.append(f"{check.name}: {complaint}")
    if complaints:
        raise failure(complaints)
    return found


def failure(complaints: list[str]) -> CheckFailed:
    return CheckFailed("\n  ".join(["A check failed, so nothing was published.", *complaints]))


def has_key(check: Check) -> str:
    """SQL that is true for a row with a value in each of the check's columns."""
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
