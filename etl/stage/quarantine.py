"""The one layout of quarantined rows, in Parquet files under quarantine/."""

from etl.core import duck
from etl.core.environment import own_dir
from etl.core.receipt import require_format
from etl.storage import disk
from etl.storage.files import File

FORMAT = 1
_LAYOUT = {
    "task": "VARCHAR",
    "source_file": "VARCHAR",
    "source_row": "BIGINT",
    "reason": "VARCHAR",
    "original": "VARCHAR",
}
NO_ROWS = f"SELECT {', '.join(f'NULL::{t} AS {name}' for name, t in _LAYOUT.items())} WHERE false"


def quarantined_rows() -> str:
    """A SELECT of every quarantined row in the data folder."""
    paths = sorted((own_dir() / "quarantine").rglob("*.parquet"))
    if not paths:
        return NO_ROWS
    with duck.connect(shared=True) as db:
        _require_known(db, duck.files(*paths))
    return f"SELECT {', '.join(_LAYOUT)} FROM {duck.parquet(*paths)}"


def write(db: duck.Connection, target: File, rows: str, *, accumulate: bool) -> None:
    """Write the draft. With `accumulate`, the earlier builds' rows stay, each once."""
    if target.draft.exists():
        # The task has checked the rows of another table already.
        so_far = target.draft.rename(disk.draft_of(target.own_location))
        rows = f"FROM {duck.parquet(so_far)} UNION ALL FROM (\n{rows}\n)"
    elif accumulate and target.published_path.exists():
        _require_known(db, duck.files(target.published_path))
        rows = f"""
            WITH new AS (\n{rows}\n)
            FROM new UNION ALL
            FROM {duck.parquet(target.published_path)} old ANTI JOIN new
                ON (old.source_file, old.source_row, old.original)
                IS NOT DISTINCT FROM (new.source_file, new.source_row, new.original)"""
    db.execute(f"""
        SET threads = 1;
        COPY (FROM (\n{rows}\n) ORDER BY ALL) TO {duck.literal(str(target.draft))}
        (FORMAT parquet, KV_METADATA {{etl_quarantine: '{FORMAT}'}})
    """)


def _require_known(db: duck.Connection, files: str) -> None:
    for file, found in db.execute(
        f"SELECT file_name, decode(value)::INTEGER FROM parquet_kv_metadata({files}) "
        "WHERE key = 'etl_quarantine'"
    ).fetchall():
        require_format(found, FORMAT, file)
