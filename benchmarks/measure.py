"""Times whole processes in turn, and prints each comparison as a row of a Markdown table."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

WORK = Path(__file__).parent / "work"
BIN = Path(sys.executable).parent
DLT = ["dlt[postgres,parquet,sqlalchemy]==1.31.0", "adbc-driver-postgresql", "pymysql"]

_QUIET = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
}
# A child's peak memory starts at its parent's, so a small process stands between.
_METER = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
open(sys.argv[1], "w").write(f"{time.perf_counter() - began} {mib}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    # Of the largest process.
    peak_mib: float


@dataclass(frozen=True)
class Job:
    argv: Sequence[object]
    env: Mapping[str, object] = field(default_factory=dict)
    # Neither is timed: `before` sets the stage, and `after` checks the result.
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None


def luigi(module: str, *arguments: object) -> list[object]:
    return [BIN / "luigi", "--module", module, *arguments, "--local-scheduler"]


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)

    def peer(self, name: str, *requirements: str) -> Path:
        """The Python of an environment, apart from the project's, that holds a peer."""
        python = WORK / "peers" / name / "bin/python"
        installed = python.with_name("requirements")
        if not installed.exists() or installed.read_text() != " ".join(requirements):
            subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
            installed.write_text(" ".join(requirements))
        return python

    def once(self, job: Job) -> Cost:
        job.before()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ETL_")}
        env = inherited | _QUIET | {name: str(value) for name, value in job.env.items()}
        with tempfile.NamedTemporaryFile("r") as figures:
            argv = [sys.executable, "-S", "-c", _METER, figures.name, *map(str, job.argv)]
            done = subprocess.run(argv, env=env, cwd=self.folder, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{job.argv} failed:\n{done.stdout}{done.stderr}")
            cost = Cost(*map(float, figures.read().split()))
        job.after()
        return cost

    def in_turn(self, *jobs: Job, rounds: int = 3) -> list[Cost]:
        """Each job's median time and highest peak. Taking turns spreads any noise over all."""
        costs = zip(*([self.once(job) for job in jobs] for _ in range(rounds)), strict=True)
        return [
            Cost(statistics.median(c.seconds for c in each), max(c.peak_mib for c in each))
            for each in costs
        ]

    def ratio(
        self, what: str, ours: float, theirs: float, at_most: float | None = None, unit: str = "s"
    ) -> None:
        cells = [f"{ours:.2f} {unit}", f"{theirs:.2f} {unit}", f"{ours / theirs:.2f}"]
        if at_most is None:
            self._row(what, [*cells, "none"], None)
        else:
            self._row(what, [*cells, f"≤ {at_most:.2f}"], ours / theirs <= at_most)

    def limit(self, what: str, ours: float, at_most: float, unit: str = "MiB") -> None:
        self._row(
            what, [f"{ours:,.4g} {unit}", "", "", f"≤ {at_most:,.4g} {unit}"], ours <= at_most
        )

    def _row(self, what: str, cells: list[str], met: bool | None) -> None:
        verdict = {True: "met", False: "**missed**", None: ""}[met]
        print(f"| {what} | {' | '.join(cells)} | {verdict} |", flush=True)
