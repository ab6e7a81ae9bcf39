"""How much memory DuckDB may take."""

import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.settings import Settings

# DuckDB takes all that it is allowed, and spills to disk above that. With this much, a month of
# 30M ordinary rows needs no more memory than a small one. Only very long rows cannot do with it.
USUAL_BYTES = 700_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

T = TypeVar("T")
# Not a context variable, as a load has threads of its own.
_is_retrying = False


class OutOfMemory(EtlError):
    def __init__(self) -> None:
        super().__init__(
            f"DuckDB needs more memory than the {limit() // 10**6:,} MB that it may take. Allow "
            'more with the general setting memory, as in memory = "8GB" or ETL_MEMORY=8GB.'
        )


def limit() -> int:
    """Return the memory limit in bytes for a connection that starts now."""
    if _is_retrying:
        return _upper_limit()
    return Settings.load().memory or min(USUAL_BYTES, _upper_limit())


def retrying(work: Callable[[], T], name: str) -> T:
    """Call `work`. If DuckDB runs out of the usual memory, call it again with a higher limit."""
    global _is_retrying
    try:
        return work()
    except OutOfMemory:
        if limit() >= _upper_limit():
            raise
    log.info("retrying  %s with up to %s MB of memory", name, f"{_upper_limit() // 10**6:,}")
    _is_retrying = True
    try:
        return work()
    finally:
        _is_retrying = False


def _upper_limit() -> int:
    return Settings.load().memory or _of_machine() // 2


def _of_machine() -> int:
    """Return the memory of the machine, or the container's or process's limit if that is less."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    sizes += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    texts = (path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.is_file())
    sizes += [int(text) for text in texts if text.isdigit()]
    return min(size for size in sizes if size > 0)
