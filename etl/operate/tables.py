"""What a warehouse's tables hold. Only `first_rows` reads a table; the rest is from receipts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from etl.core import duck
from etl.core.receipt import Receipt
from etl.operate.dependencies import Output, family
from etl.warehouse import catalog
from etl.warehouse.base import Warehouse

if TYPE_CHECKING:
    import pyarrow

_OUTCOMES = {"warn": "warned", "quarantine": "quarantined"}


@dataclass(frozen=True)
class StoredTable:
    warehouse: Warehouse
    name: str
    # Empty for a table or a view that etl did not make.
    pipeline: str
    # By partition key.
    receipts: dict[str, Receipt]
    outputs: list[Output]
    # False if it is listed in the raw layer, and the warehouse has lost it.
    exists: bool

    @property
    def rows(self) -> int | None:
        """As they were loaded."""
        return sum(r.stored["rows"] for r in self.receipts.values()) if self.receipts else None

    @property
    def loaded_at(self) -> datetime | None:
        return max((receipt.built_at for receipt in self.receipts.values()), default=None)

    def nulls(self) -> dict[str, int]:
        """For each column, if every load counted its values."""
        contents = [receipt.stored.get("contents", {}) for receipt in self.receipts.values()]
        filled = [each.get("filled") or {} for each in contents]
        columns = set(filled[0]).intersection(*filled) if filled else set()
        rows = self.rows or 0
        return {column: rows - sum(each[column] for each in filled) for column in columns}


@dataclass(frozen=True)
class CheckResult:
    """Of one check, over all the partitions."""

    task: str
    check: str
    # passed, warned, quarantined or failed.
    outcome: str
    rows: int


def tables_in(warehouse: Warehouse) -> list[StoredTable]:
    receipts: dict[str, dict[str, Receipt]] = defaultdict(dict)
    for (name, key), receipt in warehouse.receipts().items():
        receipts[name][key] = receipt
    listed = {name: owner for owner, name in catalog.tables() if Warehouse.of(owner) == warehouse}
    held, found = set(warehouse.tables()), []
    for name in sorted(held | listed.keys()):
        outputs = [Output.of(_key(name, r), r, name) for r in receipts[name].values()]
        pipeline = listed.get(name) or next((output.task[0] for output in outputs), "")
        found.append(StoredTable(warehouse, name, pipeline, receipts[name], outputs, name in held))
    return found


def _key(name: str, receipt: Receipt) -> str:
    values = ", ".join(f"{column}={value}" for column, value in receipt.stored["partition"].items())
    return f"table {name}[{values}]" if values else f"table {name}"


def check_results(outputs: Iterable[Output]) -> list[CheckResult]:
    """Given one output of each task. Those that did not pass come first."""
    results: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for output in outputs:
        # A task of a user's may record anything under this name.
        for result in output.checks if isinstance(output.checks, list) else []:
            if isinstance(result, dict) and {"check", "action", "passed"} <= result.keys():
                results[family(output.task[1]), str(result["check"])].append(result)
    found = []
    for (task, check), each in results.items():
        actions = (result["action"] for result in each if not result["passed"])
        outcome = next((_OUTCOMES.get(action, "failed") for action in actions), "passed")
        found.append(CheckResult(task, check, outcome, sum(r.get("failed", 0) for r in each)))
    return sorted(found, key=lambda result: result.outcome == "passed")


def first_rows(
    warehouse: Warehouse, name: str, partition: Mapping[str, object], count: int
) -> "pyarrow.Table":
    """In no order, so that the query ends at once and keeps no load waiting.

    It is of one partition, because PostgreSQL would lock them all.
    """
    where = " AND ".join(f"{duck.name(column)} = ${column}" for column in partition) or "TRUE"
    select = f"SELECT * FROM {duck.name(name)} WHERE {where} LIMIT {count}"
    return warehouse.query(select, partition)
