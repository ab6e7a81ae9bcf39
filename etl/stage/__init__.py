"""Staging: type the rows, check them, and set aside those that are bad."""

from etl.stage.check_setting import CheckSetting
from etl.stage.checks import (
    Check,
    accepted,
    between,
    fresh,
    guard_shrinkage,
    not_null,
    quarantined_at_most,
    references,
    row_count,
    satisfies,
    shrinks_at_most,
    unique,
)
from etl.stage.export import write_csv
from etl.stage.quarantine import quarantined_rows
from etl.stage.staging import StageTask, vet
from etl.stage.task import SqlTask

__all__ = [
    "Check",
    "CheckSetting",
    "SqlTask",
    "StageTask",
    "accepted",
    "between",
    "fresh",
    "guard_shrinkage",
    "not_null",
    "quarantined_at_most",
    "quarantined_rows",
    "references",
    "row_count",
    "satisfies",
    "shrinks_at_most",
    "unique",
    "vet",
    "write_csv",
]
