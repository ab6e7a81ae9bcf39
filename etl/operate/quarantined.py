"""Counts and reads the rows in quarantine files."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from etl.core import duck
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.core.receipt import require_format
from etl.core.settings import data_dir
from etl.operate.dependencies import Output
from etl.stage import quarantine
from etl.storage import disk

if TYPE_CHECKING:
    import pyarrow

DAMAGED = "a quarantine file is damaged. `etl verify` names it."


@dataclass(frozen=True)
class QuarantineFile:
    task: str
    path: str
    written_ns: int
    rows: int


@dataclass(frozen=True)
class Quarantine:
    # The files that have rows, newest first.
    files: list[QuarantineFile]
    # A sentence for each file that cannot be read.
    problems: list[str]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)


def quarantine_among(outputs: Iterable[Output]) -> Quarantine:
    """Return the quarantine files among these outputs, with their numbers of rows."""
    root, files, problems = str(data_dir()), [], []
    for output in (output for output in outputs if output.key.startswith("quarantine/")):
        # Paths are strings here, because thousands of `Path` objects are slow to create.
        path = f"{root}/{output.key}"
        try:
            written = os.stat(path).st_mtime_ns  # noqa: PTH116
            if rows := _row_count(path, written):
                files.append(QuarantineFile(output.task[1], path, written, rows))
        except EtlError as error:
            problems.append(str(error))
        except (OSError, ValueError):
            shown = disk.shown(Path(path))
            problems.append(f"{shown} is damaged. `etl verify --repair` makes it again.")
    return Quarantine(sorted(files, key=lambda file: -file.written_ns), sorted(problems))


def count_rows(package: str) -> int | None:
    """Return how many rows a pipeline has in quarantine, or None if a file cannot be read."""
    paths = (own_dir() / "quarantine" / package).rglob("*.parquet")
    try:
        return sum(_row_count(str(path), path.stat().st_mtime_ns) for path in paths)
    except (EtlError, OSError, ValueError):
        return None


def reasons(files: Sequence[QuarantineFile], most: int) -> dict[str, int]:
    """Return the `most` commonest reasons, each with its number of rows."""
    found = _select(files, "reason, count(*) AS n", f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {most}")
    return {row["reason"]: row["n"] for row in found.to_pylist()}


def first_rows(files: Sequence[QuarantineFile], most: int, reason: str | None) -> "pyarrow.Table":
    where = "TRUE" if reason is None else f"reason = {duck.literal(reason)}"
    columns = "reason, original, source_file, source_row, task"
    return _select(files, columns, f"WHERE {where} LIMIT {most}")


def _select(files: Sequence[QuarantineFile], columns: str, rest: str) -> "pyarrow.Table":
    source = duck.parquet(*(Path(file.path) for file in files))
    with duck.connect(shared=True) as db:
        return db.sql(f"SELECT {columns} FROM {source} {rest}").to_arrow_table()


@functools.lru_cache(maxsize=100_000)
def _row_count(path: str, written_ns: int) -> int:
    """Return a file's number of rows. `written_ns` is only part of the cache's key."""
    import pyarrow.parquet

    with Path(path).open("rb") as file:
        footer = pyarrow.parquet.read_metadata(file)
    require_format(int((footer.metadata or {}).get(b"etl_quarantine", 0)), quarantine.FORMAT, path)
    return int(footer.num_rows)
