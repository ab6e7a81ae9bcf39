"""What a task made in a test, as plain values that outlast its temporary folder."""

import json
from dataclasses import dataclass
from typing import Any

from etl.engine.task import Task
from etl.stage.checked import CheckedTask
from etl.storage.files import File
from etl.storage.target import Target
from etl.warehouse.loads.history import VALID_FROM
from etl.warehouse.table import Table
from etl.warehouse.table_task import TableTask


@dataclass(frozen=True)
class Result:
    """What a task under test has made, and the rows that it set aside."""

    # Each table and file by its name: a list of dicts, or else the file's JSON or its text.
    outputs: dict[str, Any]
    # The `source_row`, the `reason` and the `original` values of each row that was set aside.
    quarantine: list[dict[str, Any]]
    # What the task recorded, such as its counts and the results of its `checks`.
    facts: dict[str, Any]

    @property
    def rows(self) -> Any:
        """The rows of the task's first output."""
        return next(iter(self.outputs.values()))

    def values(self, column: str, *more: str) -> list[Any]:
        """One column of `rows` as a list, or several as a list of tuples."""
        if more:
            return [tuple(row[name] for name in (column, *more)) for row in self.rows]
        return [row[column] for row in self.rows]


def result_of(task: Task) -> Result:
    quarantine = task.quarantine if isinstance(task, CheckedTask) else None
    outputs = [target for target in task._targets() if target is not quarantine]
    bad_rows = quarantine.to_arrow().to_pylist() if quarantine and quarantine.exists() else []
    return Result(
        dict(_named_content(task, target) for target in outputs),
        [
            {
                "source_row": row["source_row"],
                "reason": row["reason"],
                "original": json.loads(row["original"] or "{}"),
            }
            for row in bad_rows
        ],
        dict(task.facts),
    )


def _named_content(task: Task, target: Target) -> tuple[str, Any]:
    """Return an output's name and its content."""
    if isinstance(target, Table):
        rows = target.to_arrow()
        # A table has no order of its own.
        key = task._primary_key() if isinstance(task, TableTask) else []
        key = key or target.facts.get("source_key", [])
        names = [*key, *([VALID_FROM] if key else []), *rows.column_names]
        order = [(name, "ascending") for name in dict.fromkeys(names) if name in rows.column_names]
        name = str(target) if _has_siblings(task, target) else target.name
        return name, rows.sort_by(order).to_pylist()
    assert isinstance(target, File)
    name = target.location.name
    if name.endswith((".parquet", ".csv", ".csv.gz", ".xlsx", ".jsonl", ".ndjson")):
        return name, target.to_arrow().to_pylist()
    if name.endswith(".json"):
        return name, target.read_json()
    try:
        return name, target.read_text()
    except UnicodeDecodeError:
        return name, target.path.read_bytes()


def _has_siblings(task: Task, table: Table) -> bool:
    """Whether the task builds several partitions of this table."""
    return sum(isinstance(t, Table) and t.name == table.name for t in task._targets()) > 1
