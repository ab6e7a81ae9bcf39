"""Asks a new process which partitions of a table are stale.

A process knows a task's code as it was at import. One that lives long, as the dashboard does,
would judge by code that has been edited since.
"""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from etl.core import source_code
from etl.core.errors import EtlError
from etl.core.settings import config_path
from etl.warehouse import catalog, partitions
from etl.warehouse.prepared_load import partition_key

_TIME_LIMIT_SECONDS = 600


@dataclass(frozen=True)
class StaleCheck:
    # The key of each stale partition, with the time of the load that was judged.
    stale: dict[str, str]
    # Those of the pipeline's modules.
    folders: list[str]
    began: float

    def has_code_changed(self) -> bool:
        patterns = ("*.py", "*.sql")
        files = [file for f in self.folders for kind in patterns for file in Path(f).glob(kind)]
        times = (file.stat().st_mtime for file in [*files, config_path()] if file.exists())
        return any(self.began < edited <= time.time() for edited in times)


def check(pipeline: str, name: str) -> StaleCheck:
    began = time.time()
    done = subprocess.run(
        # It may take seconds, and the page or a load should have the processor first.
        ["nice", sys.executable, "-P", "-m", __name__, pipeline, name],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIME_LIMIT_SECONDS,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise EtlError(f"Cannot tell which partitions of {name} are stale. {cause}")
    # The pipeline's code may print too.
    return StaleCheck(**json.loads(done.stdout.splitlines()[-1]), began=began)


def _answer(pipeline: str, name: str) -> dict[str, object]:
    # This raises if the code cannot be imported. `stale()` would find nothing stale.
    for entry in sorted(catalog.entries(pipeline, name), key=lambda entry: entry.built_at)[-1:]:
        entry.task()
    stale = {
        partition_key(each.entry.partition): each.receipt.built_at.isoformat()
        for each in partitions.stale(pipeline, name)
    }
    files = {key: str(getattr(each, "__file__", "")) for key, each in sys.modules.copy().items()}
    del files["__main__"]
    folders = {
        str(Path(file).parent) for key, file in files.items() if source_code.is_users(key, file)
    }
    return {"stale": stale, "folders": sorted(folders)}


if __name__ == "__main__":
    try:
        print("\n" + json.dumps(_answer(*sys.argv[1:])))
    except EtlError as error:
        sys.exit(" ".join(str(error).split()))
