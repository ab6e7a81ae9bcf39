"""Finds stale partitions in a new process.

A process knows a task's code as it was at import. The dashboard runs for days, so by itself it
would miss later edits.
"""

import json
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from etl.core import source_code
from etl.core.errors import EtlError
from etl.core.settings import config_path
from etl.operate import runs, stored
from etl.warehouse import partition_list, partitions
from etl.warehouse.prepared_load import partition_key

_TIME_LIMIT_SECONDS = 600
_MAX_AGE_SECONDS = 600
_MAX_AGE_AFTER_A_RUN_SECONDS = 60

# A table's pipeline and its name.
TableId = tuple[str, str]


@dataclass(frozen=True)
class TableResult:
    # The key of each stale partition, with the time of the load that was judged.
    stale: dict[str, str] = field(default_factory=dict)
    # What `etl status` says of them.
    warnings: list[str] = field(default_factory=list)
    # Why the table could not be checked.
    error: str = ""


@dataclass(frozen=True)
class StaleCheck:
    tables: dict[TableId, TableResult]
    # Where the modules of the tables' tasks are.
    code_folders: list[str]
    began: float
    ended: float
    # What `runs.activity()` returned when the check began.
    activity: object

    @property
    def age_seconds(self) -> float:
        return abs(time.time() - self.ended)

    def is_outdated(self) -> bool:
        if self.age_seconds > _MAX_AGE_SECONDS or self._has_code_changed():
            return True
        if runs.activity() == self.activity:
            return False
        # A run may have rebuilt stale partitions. It rarely makes one stale, so that can wait.
        has_found_any = any(result.stale for result in self.tables.values())
        return has_found_any or self.age_seconds > _MAX_AGE_AFTER_A_RUN_SECONDS

    def _has_code_changed(self) -> bool:
        files = [config_path()]
        for folder in map(Path, self.code_folders):
            files += [*folder.glob("*.py"), *folder.glob("*.sql")]
        edits = (file.stat().st_mtime for file in files if file.exists())
        return any(self.began < edited <= time.time() for edited in edits)


def partitioned_tables() -> set[TableId]:
    return {table for table in partition_list.tables() if partition_list.is_partitioned(*table)}


def check(tables: Collection[TableId]) -> StaleCheck:
    """Check these tables. If the process fails, each of them gets its error."""
    ordered, began, activity = sorted(tables), time.time(), runs.activity()
    try:
        done = subprocess.run(
            # It may take seconds, and a page or a load should have the processor first.
            ["nice", sys.executable, "-P", "-m", __name__],
            input=json.dumps(ordered),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
        )
        if done.returncode:
            raise EtlError(done.stderr.strip().rpartition("\n")[2] or "The check was killed.")
        # A pipeline's code may print too, so the answer is the last line.
        answer = json.loads(done.stdout.rstrip().rpartition("\n")[2])
    except (EtlError, OSError, ValueError, subprocess.TimeoutExpired) as error:
        answer = {"results": [{"error": str(error)}] * len(ordered), "code_folders": []}
    results = (TableResult(**result) for result in answer["results"])
    by_table = dict(zip(ordered, results, strict=True))
    return StaleCheck(by_table, answer["code_folders"], began, time.time(), activity)


def _check_table(pipeline: str, name: str) -> TableResult:
    try:
        # This raises if the code cannot be imported, where `stale()` would find nothing stale.
        if entries := partition_list.entries(pipeline, name):
            max(entries, key=lambda entry: entry.built_at).task()
        stale = partitions.stale(pipeline, name)
    # A mistake in one pipeline must not hide the others' results.
    except Exception as error:
        return TableResult(error=" ".join(str(error).split()) or repr(error))
    loads = {partition_key(s.entry.partition): s.receipt.built_at.isoformat() for s in stale}
    return TableResult(loads, stored.describe_stale(stale))


def _code_folders() -> list[str]:
    """Return the folders of the pipelines' modules that this process has imported."""
    files = {name: str(getattr(each, "__file__", "")) for name, each in sys.modules.copy().items()}
    del files["__main__"]
    own = (file for name, file in files.items() if source_code.is_users(name, file))
    return sorted({str(Path(file).parent) for file in own})


if __name__ == "__main__":
    checked = [asdict(_check_table(*table)) for table in json.load(sys.stdin)]
    print("\n" + json.dumps({"results": checked, "code_folders": _code_folders()}))
