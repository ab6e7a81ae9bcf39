"""Checks, declared a line each. One fails the load unless it is told to warn or quarantine."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from etl.core import duck, run
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.words import plural
from etl.engine.definition import label
from etl.engine.task import Task

Action = Literal["fail", "warn", "quarantine"]
QUARANTINED_SHARE = "quarantined_at_most"


@dataclass(frozen=True)
class Counts:
    """The numbers of rows that a build ends with, for the checks that are about all rows."""

    task: Task
    # The good rows.
    staged: int
    quarantined: int
    # All rows that were read, including the versions of a key that newer ones have replaced.
    read: int
    # The good rows of the last published build, if the new ones take their place.
    before: int | None


@dataclass(frozen=True)
class Check:
    """A rule for each row, for a key, or for the counts."""

    name: str
    action: Action = "fail"
    # The columns that it is about, whose values are shown in a reason.
    columns: tuple[str, ...] = ()
    # SQL that is true for a row that breaks the rule.
    broken: str | None = None
    # True if no two rows may have the same values in its columns.
    is_key: bool = False
    # The table and the column in which each of its column's values has to be.
    parent: tuple[str, str] | None = None
    # How old its column's newest value may be.
    max_age: timedelta | None = None
    # Says what is wrong with the counts, if anything.
    test_counts: Callable[[Counts], str | None] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def limits_quarantine(self) -> bool:
        """Whether it is a `quarantined_at_most` check."""
        return self.name.startswith(QUARANTINED_SHARE)

    def warn(self) -> Self:
        """Log and record a failure, and load the rows all the same."""
        return replace(self, action="warn")

    def quarantine(self) -> Self:
        """Set aside the rows that fail, and load the rest."""
        if self.test_counts or self.max_age:
            raise EtlError(f"{self.name} is about all the rows, so it can only warn or fail.")
        return replace(self, action="quarantine")


def not_null(column: str, *more: str) -> Check:
    """Each of these columns has a value."""
    columns = (column, *more)
    broken = " OR ".join(f"{duck.name(name)} IS NULL" for name in columns)
    return Check(f"not_null({', '.join(columns)})", columns=columns, broken=broken)


def unique(column: str, *more: str) -> Check:
    """No two rows share these values. The first of them passes, and so does a key with a NULL."""
    columns = (column, *more)
    return Check(f"unique({', '.join(columns)})", columns=columns, is_key=True)


def between(column: str, low: object = None, high: object = None) -> Check:
    """The value is in this range. Both ends are allowed, and None leaves one open."""
    ends = {sign: end for sign, end in (("<", low), (">", high)) if end is not None}
    if not ends:
        raise EtlError(f"between({column}) needs a low end, a high end or both.")
    broken = " OR ".join(f"{duck.name(column)} {s} {_literal(end)}" for s, end in ends.items())
    return Check(f"between({column}, {low}, {high})", columns=(column,), broken=broken)


def accepted(column: str, values: Iterable[object]) -> Check:
    """The value is one of these."""
    values = [values] if isinstance(values, str) else values
    listed = sorted(_literal(value) for value in values if value is not None)
    if not listed:
        raise EtlError(f"accepted({column}) needs at least one value.")
    broken = f"{duck.name(column)} NOT IN ({', '.join(listed)})"
    return Check(f"accepted({column})", columns=(column,), broken=broken)


def satisfies(predicate: str, name: str | None = None) -> Check:
    """Any SQL about one row. As in a CHECK constraint, a row passes if it comes out NULL."""
    return Check(name or f"satisfies({predicate})", broken=f"NOT (\n{predicate}\n)")


def references(column: str, parent: str) -> Check:
    """Each value is in another table's column, named as `shops.id`. NULL passes."""
    table, _, key = parent.partition(".")
    if not (table and key) or "." in key:
        raise EtlError(f"references({column}) needs a table and its column, as in shops.id.")
    return Check(f"references({column}, {parent})", columns=(column,), parent=(table.lower(), key))


def fresh(column: str, hours: float) -> Check:
    """The table's newest time or day is at most this old. It is checked in every run."""
    if hours <= 0:
        raise EtlError(f"fresh({column}) needs a number of hours above 0.")
    return Check(f"fresh({column}, {hours:g} h)", columns=(column,), max_age=timedelta(hours=hours))


def row_count(at_least: int = 1, at_most: int | None = None) -> Check:
    """The number of good rows is in this range."""

    def test_counts(counts: Counts) -> str | None:
        found = "there is 1 row" if counts.staged == 1 else f"there are {counts.staged:,} rows"
        if counts.staged < at_least:
            return f"{found}, and should be at least {at_least:,}"
        if at_most is not None and counts.staged > at_most:
            return f"{found}, and should be at most {at_most:,}"
        return None

    return Check(f"row_count({at_least}, {at_most})", test_counts=test_counts)


def shrinks_at_most(share: float = 0.2) -> Check:
    """The rows are at most this share fewer than those that were last published."""
    return Check(
        f"shrinks_at_most({_share(share)})",
        test_counts=lambda counts: _shrinkage(
            counts.task, counts.before or 0, counts.staged, share
        ),
    )


def allowed_shrinkage(results: Iterable[Mapping[str, Any]]) -> float:
    """The share of rows that the `shrinks_at_most` checks among a receipt's results let go."""
    shares = [
        float(found[1]) if result["action"] == "fail" else 1
        for result in results
        if (found := re.fullmatch(r"shrinks_at_most\((.*)\)", result["check"]))
    ]
    return max(shares, default=0)


def quarantined_at_most(share: float = 0.05) -> Check:
    """At most this share of the rows is quarantined. It applies even if it is not listed.

    Unless the share is 0, one bad row among good ones passes.
    """

    def test_counts(counts: Counts) -> str | None:
        read = counts.read
        is_lone = counts.quarantined == 1 and counts.staged > 0 and share > 0
        if counts.quarantined <= share * read or is_lone:
            return None
        return (
            f"{counts.quarantined:,} of {read:,} rows are bad, which is more than {share * 100:g}%"
        )

    return Check(f"{QUARANTINED_SHARE}({_share(share)})", test_counts=test_counts)


def guard_shrinkage(task: Task, before: int, after: int, at_most: float = 0.2) -> None:
    """The shrinkage check for counts of your own, such as a table's before and after deletions."""
    if complaint := _shrinkage(task, before, after, _share(at_most)):
        raise EtlError(f"Nothing was changed, because {complaint}.")


def _shrinkage(task: Task, before: int, after: int, share: float) -> str | None:
    if before - after <= share * before:
        return None
    change = f"{plural(before, 'row')} would shrink to {after:,}"
    if task.task_family in run.current().options.allow_shrink:
        log.info("allowed   %s: %s", label(task), change)
        return None
    return (
        f"{change}, by more than {share * 100:g}%. If that is right, "
        f"run once with ETL_ALLOW_SHRINK={task.task_family}"
    )


def _literal(value: object) -> str:
    """The value as SQL that every warehouse reads."""
    if isinstance(value, float):
        return f"CAST('{value!r}' AS DOUBLE)"
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC).replace(tzinfo=None)
    return duck.literal(value)


def _share(share: float) -> float:
    if not 0 <= share <= 1:
        raise EtlError(f"A share is between 0 and 1, such as 0.2 for 20%, and not {share}.")
    return share
