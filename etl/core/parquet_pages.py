"""Finds damage within a Parquet file. Its footer can be sound while a page is not."""

import re
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.memory import OutOfMemory

# The first page's header has three numbers, and then a fourth if the writer adds checksums.
_HAS_CHECKSUMS = re.compile(rb"PAR1(\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")
_ORDERED = re.compile(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|DATE|TIMESTAMP")

# By column position: a lower and an upper bound of its values, as text. NaN counts as greatest.
Bounds = dict[int, tuple[str | None, str | None]]
_MOST_FILES_REMEMBERED = 64
_bounds: dict[tuple[int, ...], Bounds] = {}


def is_parquet(start: bytes) -> bool:
    """Whether a file's first bytes are those of Parquet. A CSV may start with PAR1 too."""
    return start.startswith(b"PAR1") and not start[4:5].decode("latin-1").isprintable()


def damaged(file: str, error: BaseException) -> EtlError:
    cause = str(error).partition("\n")[0]
    return EtlError(f"{file} is a damaged or incomplete Parquet file: {cause}")


def require_sound(path: Path, scratch: Path | None = None) -> None:
    """If the file is Parquet, raise unless every page of it can be read."""
    with path.open("rb") as content:
        start = content.read(32)
    if not is_parquet(start):
        return
    try:
        with duck.connect(scratch, shared=True) as db:
            found = _read_through(db, path)
    except OutOfMemory:
        raise
    except (EtlError, UnicodeDecodeError) as error:
        raise damaged("The new file", error.__cause__ or error) from None
    if _HAS_CHECKSUMS.match(start):
        _require_checksums(path)
    if len(_bounds) >= _MOST_FILES_REMEMBERED:
        _bounds.clear()
    _bounds[_version(path)] = found


def bounds(path: Path) -> Bounds:
    """Return the bounds that `require_sound()` found in this process, which saves a load a pass."""
    return _bounds.get(_version(path), {})


def _version(path: Path) -> tuple[int, ...]:
    """Return a value that changes when the file is written, but not when it is renamed."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def _read_through(db: duck.Connection, path: Path) -> Bounds:
    """Read every page, and return the bounds of the number, date and timestamp columns."""
    rows = duck.parquet(path)
    kinds = db.sql(f"FROM {rows}").types
    ordered = {n: kind for n, kind in enumerate(map(str, kinds), 1) if _ORDERED.fullmatch(kind)}
    ends = "".join(f"{_ends(f'#{place}', kind)}::VARCHAR[], " for place, kind in ordered.items())
    # No footer can tell a column's last value, so every page has to be read.
    [found] = db.execute(f"SELECT {ends}last(COLUMNS(*)) IS NULL FROM {rows}").fetchall()
    return {place: (low, high) for place, (low, high) in zip(ordered, found, strict=False)}


def _ends(column: str, kind: str) -> str:
    if kind in ("FLOAT", "DOUBLE"):
        # Floats are slow to compare, and this takes half as many comparisons.
        return f"[-max(abs({column})), max(abs({column}))]"
    return f"[min({column}), max({column})]"


def _require_checksums(path: Path) -> None:
    """Verify the pages' checksums with Arrow, since DuckDB ignores them."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
            for _ in file.iter_batches(2048):
                pass
    except (OSError, pyarrow.ArrowException) as error:
        raise damaged("The new file", error) from None
