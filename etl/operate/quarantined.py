"""Reads the rows that some tasks have set aside."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import require_format
from etl.core.settings import data_dir
from etl.operate.dependencies import Output
from etl.stage import quarantine
from etl.storage import disk

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True)
class Quarantine:
    # Those that have rows.
    files: list[Path]
    count: int
    # A sentence for each file that cannot be read.
    problems: list[str]

    def reasons(self) -> "pyarrow.Table":
        return self._select("reason, count(*) AS count", "GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1000")

    def first_rows(self, count: int, reason: str | None = None) -> "pyarrow.Table":
        where = "TRUE" if reason is None else f"reason = {duck.literal(reason)}"
        columns = "reason, original, source_file, source_row, task"
        return self._select(columns, f"WHERE {where} LIMIT {count}")

    def _select(self, columns: str, rest: str) -> "pyarrow.Table":
        with duck.connect() as db:
            select = f"SELECT {columns} FROM {duck.parquet(*self.files)} {rest}"
            return db.sql(select).to_arrow_table()


def quarantine_among(outputs: Iterable[Output]) -> Quarantine:
    root, counts, problems = data_dir(), {}, []
    for key in sorted(output.key for output in outputs if output.key.startswith("quarantine/")):
        try:
            path = root / key
            counts[path] = _row_count(path, path.stat().st_mtime_ns)
        except EtlError as error:
            problems.append(str(error))
        except (OSError, ValueError):
            problems.append(f"{disk.shown(path)} is damaged. `etl verify --repair` makes it again.")
    return Quarantine([path for path in counts if counts[path]], sum(counts.values()), problems)


@functools.lru_cache(maxsize=100_000)
def _row_count(path: Path, version: int) -> int:
    import pyarrow.parquet

    footer = pyarrow.parquet.read_metadata(path)
    require_format(int((footer.metadata or {}).get(b"etl_quarantine", 0)), quarantine.FORMAT, path)
    return int(footer.num_rows)
