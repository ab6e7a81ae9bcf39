"""How an environment's table differs from production's. The warehouse compares the rows itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.warehouse.arrow_results import arrow_type, uniform
from etl.warehouse.environments.overlay import Overlay, common_columns
from etl.warehouse.schema import Schema, match_columns

Row = dict[str, Any]


@dataclass
class Diff:
    table: str
    # False if the environment reads the whole table from production.
    is_built: bool = True
    rows_before: int = 0
    rows_after: int = 0
    columns_added: Schema = field(default_factory=dict)
    columns_removed: Schema = field(default_factory=dict)
    # Production's type, and the environment's.
    columns_retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    # With no key, a row that has changed counts as removed and added.
    key: list[str] = field(default_factory=list)
    rows_added: int = 0
    rows_removed: int = 0
    rows_changed: int = 0
    # For each column, the number of changed rows in which it differs.
    changes_by_column: dict[str, int] = field(default_factory=dict)
    # The rows added and removed, and for each changed row its `key`, `before` and `after`.
    samples: dict[str, list[Row]] = field(
        default_factory=lambda: {"added": [], "removed": [], "changed": []}
    )


def compare(warehouse: Overlay, table: str, key: Sequence[str] = (), samples: int = 5) -> Diff:
    """Compare the rows in the columns that both tables have. The default key is the table's own."""
    production = warehouse.production
    is_in_production = table in production.tables()
    if not (warehouse.split(table).own or is_in_production):
        raise EtlError(
            f"There is no table {table} in {warehouse}. "
            f"`etl sql --env {warehouse.environment}` lists the tables."
        )
    diff = Diff(table, bool(warehouse.split(table).own))
    diff.rows_before = production.count(table, {}) if is_in_production else 0
    diff.rows_after = warehouse.count(table, {}) if diff.is_built else diff.rows_before
    if not diff.is_built:
        return diff
    # Without the columns that users have added to production's table.
    old, new = production.loaded_columns(table, {}), warehouse.own.columns(table)
    old_names = {column.lower(): column for column in old}
    kept = {column: old_names[column.lower()] for column in new if column.lower() in old_names}
    diff.columns_added = {c: kind for c, kind in new.items() if c not in kept}
    diff.columns_removed = {c: kind for c, kind in old.items() if c not in kept.values()}
    diff.columns_retyped = {c: (old[was], new[c]) for c, was in kept.items() if old[was] != new[c]}
    if not kept:
        diff.rows_added, diff.rows_removed = diff.rows_after, diff.rows_before
        return diff

    common = common_columns({c: new[c] for c in kept}, {was: old[was] for was in kept.values()})
    # Compare a type that only this warehouse has as text, since it may not be sortable.
    common = {c: "VARCHAR" if str(arrow_type(k)) == "string" else k for c, k in common.items()}
    own_key = _key_of(warehouse.own.last_receipts(table)[0])
    if not key and set(map(str.lower, own_key)) <= set(map(str.lower, common)):
        diff.key = match_columns(own_key, common, table)
    else:
        diff.key = match_columns(key, common, f"both versions of {table}")
    rows = _Comparison(warehouse, table, old, new, common)
    if not (diff.key and rows.by_key(diff, samples)):
        if key:
            raise EtlError(
                f"Rows of {table} share a value of {', '.join(key)}, so that is no key. "
                "Give --key once for each column of the key, or leave it out."
            )
        diff.key = []
        rows.by_whole_row(diff, samples)
    return diff


def _key_of(receipt: Receipt) -> list[str]:
    """The load's key, or else the columns of a `unique` check, after those of the partition."""
    checks = (re.fullmatch(r"unique\((.*)\)", c["check"]) for c in receipt.facts.get("checks", []))
    key = receipt.stored.get("key") or next((found[1].split(", ") for found in checks if found), [])
    return list(dict.fromkeys([*receipt.stored["partition"], *key])) if key else []


class _Comparison:
    """Compares by grouping. A join would need an index, which MySQL cannot make for a subquery.

    The queries call the columns `c0`, `c1` and so on, so no name of the table's can clash.
    """

    def __init__(
        self, warehouse: Overlay, table: str, old: Schema, new: Schema, common: Schema
    ) -> None:
        self._warehouse = warehouse
        self._names = {column: f"c{place}" for place, column in enumerate(common)}
        self._kinds = dict(zip(self._names.values(), common.values(), strict=True))
        numbered = ", ".join(f"{warehouse.dialect.name(c)} AS {n}" for c, n in self._names.items())
        # The partitions that the environment reads from production cannot differ.
        replaced = (
            warehouse.in_own_partitions(table) if warehouse.split(table).inherited else "TRUE"
        )
        before = f"{warehouse.production_name(table)} t WHERE {replaced}"
        sides = {
            -1: f"SELECT {warehouse.select_list(old, common)} FROM {before}",
            1: f"SELECT {warehouse.select_list(new, common)} FROM {warehouse.own_name(table)}",
        }
        both = " UNION ALL ".join(
            f"SELECT {numbered}, {side} AS side FROM ({rows}) one" for side, rows in sides.items()
        )
        values, groups = self._grouping(list(self._kinds))
        # Each row that occurs more often on one side. `surplus` is how many more times the
        # environment has it, so it is negative for a row that was removed.
        self._unequal = (
            f"(SELECT {values}, sum(side) AS surplus FROM ({both}) sides "
            f"GROUP BY {groups} HAVING sum(side) <> 0) unequal"
        )

    def _grouping(self, names: Sequence[str]) -> tuple[str, str]:
        """The lists for SELECT and for GROUP BY."""
        is_exact = self._warehouse.groups_long_text
        hashed = {name for name in names if self._kinds[name] == "VARCHAR" and not is_exact}
        return (
            ", ".join(f"min({name}) AS {name}" if name in hashed else name for name in names),
            ", ".join(f"md5({name})" if name in hashed else name for name in names),
        )

    def by_whole_row(self, diff: Diff, samples: int) -> None:
        """Fill in `diff` without a key, so that a changed row is one removed and one added."""
        kind = "CASE WHEN surplus > 0 THEN 'added' ELSE 'removed' END"
        rows = f"(SELECT unequal.*, {kind} AS kind FROM {self._unequal}) classified"
        counts = self._query(f"SELECT kind, sum(abs(surplus)) AS n FROM {rows} GROUP BY kind")
        totals = {row["kind"]: int(row["n"]) for row in counts}
        diff.rows_added, diff.rows_removed = totals.get("added", 0), totals.get("removed", 0)
        for row in self._samples(rows, list(self._kinds), samples if totals else 0):
            diff.samples[row["kind"]].append({c: row[name] for c, name in self._names.items()})

    def by_key(self, diff: Diff, samples: int) -> bool:
        """Fill in `diff` by its key. Returns False, and leaves it as it is, if rows share a key."""
        keys = [self._names[column] for column in diff.key]
        others = {column: name for column, name in self._names.items() if name not in keys}
        values, groups = self._grouping(keys)
        versions = "".join(
            f", {self._value_on_side(name, '<')} AS old_{name}"
            f", {self._value_on_side(name, '>')} AS new_{name}"
            for name in others.values()
        )
        kind = (
            "CASE WHEN sum(abs(surplus)) > 2 OR abs(sum(surplus)) > 1 THEN 'ambiguous' "
            "WHEN sum(surplus) > 0 THEN 'added' WHEN sum(surplus) < 0 THEN 'removed' "
            "ELSE 'changed' END"
        )
        rows = (
            f"(SELECT {values}{versions}, {kind} AS kind FROM {self._unequal} GROUP BY {groups}) k"
        )
        differences = "".join(
            f", sum(CASE WHEN old_{name} = new_{name} OR coalesce(old_{name}, new_{name}) IS NULL "
            f"THEN 0 ELSE 1 END) AS {name}"
            for name in others.values()
        )
        counts = self._query(f"SELECT kind, count(*) AS n{differences} FROM {rows} GROUP BY kind")
        totals = {row["kind"]: row for row in counts}
        if "ambiguous" in totals:
            return False
        diff.rows_added, diff.rows_removed, diff.rows_changed = (
            totals.get(kind, {}).get("n", 0) for kind in ("added", "removed", "changed")
        )
        changed = totals.get("changed", {})
        diff.changes_by_column = {c: int(changed[n]) for c, n in others.items() if changed.get(n)}
        for row in self._samples(rows, keys, samples if totals else 0):
            key = {column: row[self._names[column]] for column in diff.key}
            old, new = ({c: row[f"{v}_{n}"] for c, n in others.items()} for v in ("old", "new"))
            differing = [column for column in others if old[column] != new[column]]
            before, after = ({c: version[c] for c in differing} for version in (old, new))
            change = {"key": key, "before": before, "after": after}
            sample = {"added": key | new, "removed": key | old, "changed": change}[row["kind"]]
            diff.samples[row["kind"]].append(sample)
        return True

    def _value_on_side(self, name: str, sign: str) -> str:
        """SQL for a key's value in production if `sign` is `<`, or else in the environment."""
        if self._kinds[name] == "BOOLEAN":
            # PostgreSQL has no max() of a BOOLEAN.
            number = f"CASE WHEN {name} THEN 1 WHEN NOT {name} THEN 0 END"
            return f"(max(CASE WHEN surplus {sign} 0 THEN {number} END) = 1)"
        return f"max(CASE WHEN surplus {sign} 0 THEN {name} END)"

    def _samples(self, rows: str, order: Sequence[str], count: int) -> list[Row]:
        """The first `count` rows of each kind: added, removed and changed."""
        # Sorting by many long texts would not fit in MySQL's buffer.
        place = f"row_number() OVER (PARTITION BY kind ORDER BY {', '.join(order[:4])})"
        placed = f"SELECT each_row.*, {place} AS place FROM (SELECT * FROM {rows}) each_row"
        query = f"SELECT * FROM ({placed}) placed WHERE place <= {count:d} ORDER BY place"
        return self._query(query) if count else []

    def _query(self, query: str) -> list[Row]:
        chunks = self._warehouse.select_across(query)
        return [row for chunk in chunks for row in uniform(chunk).to_pylist()]
