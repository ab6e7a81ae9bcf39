"""`python -m benchmarks [NAME]...` runs each module that has a `run(bench)`."""

import compileall
import importlib
import os
import platform
import shutil
import sys

from benchmarks.measure import WORK, Bench

NAMES = [
    "overhead",
    "growth",
    "taxi",
    "sfgov",
    "logs",
    "api",
    "database",
    "folder",
    "models",
    "dashboard",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark {unknown.pop()}. There are: {', '.join(NAMES)}.")
# As pip does for the peers, and for etl when it is not installed editable.
for package in ("etl", "benchmarks/rivals"):
    compileall.compile_dir(WORK.parents[1] / package, quiet=1)
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
for name in sys.argv[1:] or NAMES:
    bench = Bench(WORK / name)
    print(f"\n### {name}\n\n| Measure | etl | Reference | Ratio | Target | |\n" + "|---" * 6 + "|")
    try:
        importlib.import_module(f"benchmarks.{name}").run(bench)
    finally:
        shutil.rmtree(bench.folder)
