"""Finds damage within a Parquet file. Its footer can be sound while a page is not."""

import re
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.memory import OutOfMemory

# The first page's header has three numbers, and then a fourth if the writer adds checksums.
_HAS_CHECKSUMS = re.compile(rb"PAR1(\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")


def is_parquet(start: bytes) -> bool:
    """By a file's first bytes. A CSV may start with PAR1 too."""
    return start.startswith(b"PAR1") and not start[4:5].decode("latin-1").isprintable()


def damaged(file: str, error: BaseException) -> EtlError:
    cause = str(error).partition("\n")[0]
    return EtlError(f"{file} is a damaged or incomplete Parquet file: {cause}")


def require_sound(path: Path, scratch: Path | None = None) -> None:
    """If this is a new Parquet file, raise unless every page of it can be read."""
    with path.open("rb") as content:
        start = content.read(32)
    if not is_parquet(start):
        return
    try:
        with duck.connect(scratch, shared=True) as db:
            # No footer can tell a column's last value, and it costs nothing beyond the reading.
            db.execute(f"SELECT last(COLUMNS(*)) IS NULL FROM {duck.parquet(path)}").fetchall()
    except OutOfMemory:
        raise
    except (EtlError, UnicodeDecodeError) as error:
        raise damaged("The new file", error.__cause__ or error) from None
    if _HAS_CHECKSUMS.match(start):
        _require_checksums(path)


def _require_checksums(path: Path) -> None:
    """DuckDB does not look at them."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            for _ in file.iter_batches(2048):
                pass
    except (OSError, pyarrow.ArrowException) as error:
        raise damaged("The new file", error) from None
