"""What a load declares, the new rows that it applies that to, and the change that results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows
from etl.sources.tables.columns import Declaration
from etl.stage.checker import Checker
from etl.stage.checks import Check
from etl.storage.batches import Batch
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.loads.history import History
from etl.warehouse.schema import Schema
from etl.warehouse.table import Table


class MustRebuild(Exception):
    """The new rows cannot be added to the table as it is. All batches have to be applied again."""


@dataclass(frozen=True)
class Child:
    """The table for a list in each record. Its key is its parent's, and `_position` from 1."""

    table: str
    columns: Declaration = field(default_factory=dict)
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class Rules:
    """The attributes and hooks of a `LoadTask`, which describes each."""

    checks: Sequence[Check]
    key: Sequence[str] = ()
    newest_by: str | None = None
    columns: Declaration = field(default_factory=dict)
    spelling: tables.Spelling | None = None
    keep_history: bool = False
    # By the path of each list in a record.
    children: Mapping[str, tuple[Child, Table]] = field(default_factory=dict)
    read_batches: Callable[[Sequence[Batch]], Any] = lambda batches: None
    combine_versions: Callable[[Rows, Sequence[Batch]], Rows | None] = lambda *_: None


@dataclass(frozen=True)
class NewRows:
    """The typed rows of some files or batches, before any check."""

    parts: Sequence[tables.FileRows]
    # The `_file` of each file or batch, oldest first.
    files: Sequence[str]
    # The batches that the rows were read from. None for files, and for a task's own rows.
    batches: Sequence[Batch] | None = None
    # The `files` that hold the whole source.
    complete: Collection[str] = ()
    # Replaces the check that no batch is mostly bad. Its arguments are the checker, the good
    # versions, the rows to load and their columns.
    check_files: Callable[[Checker, str, str, Schema], None] | None = None
    # True for one Parquet file with nothing to cast, which is as quick to read as a copy.
    are_stored: bool = False
    # Given if the table keeps a row for each version.
    history: History | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """What new rows do to one table."""

    table: Table
    # The receipt of the rows that the table keeps. None if `rows` replace them all.
    follows: Receipt | None
    rows: Rows
    # The table's rows that `rows` replace, and those that were deleted.
    removed: Rows | None
    # For the task's receipt.
    facts: dict[str, Any]
    # The key of a row's versions, without the columns of the partition.
    key: Sequence[str]
    # The columns that identify a row in the table.
    table_key: Sequence[str]
    # The new rows that are their key's newest, with `_file` and `_row`, and the table's rows
    # that no longer are. Unlike `rows` and `removed`, these include rows that came again unchanged.
    winners: Rows
    losers: Rows | None
    # True if the rows are one complete read of a source that has no key.
    is_snapshot: bool
    # If the table keeps history: a summary of its current rows afterwards.
    current: ContentSummary | None
