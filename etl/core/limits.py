"""The largest local file that etl takes."""

from pathlib import Path

from etl.core.errors import EtlError

MAX_LOCAL_BYTES = 64 << 30


def within_limit(path: Path) -> Path:
    """Refuses a local file that is too large, before it is hashed or copied."""
    if path.stat().st_size > MAX_LOCAL_BYTES:
        raise EtlError(f"{path} is larger than {MAX_LOCAL_BYTES >> 30} GiB. Split it.")
    return path
