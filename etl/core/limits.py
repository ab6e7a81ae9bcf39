"""The largest local file that etl takes."""

from pathlib import Path

from etl.core.errors import EtlError

MAX_LOCAL_BYTES = 64 << 30


def within_limit(path: Path) -> Path:
    """Return the path, or raise if the file is too large. Call it before hashing or copying."""
    if path.stat().st_size > MAX_LOCAL_BYTES:
        raise EtlError(f"{path} is larger than {MAX_LOCAL_BYTES >> 30} GiB. Split it.")
    return path
