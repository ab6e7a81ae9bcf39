"""The one layout of quarantined rows, in Parquet files under quarantine/."""

from typing import TYPE_CHECKING

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import require_format
from etl.core.settings import data_dir
from etl.core.targets import File
from etl.core.task import Task
from etl.sources.tables import snake_case

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

FORMAT = 1
_LAYOUT = {
    "task": "VARCHAR",
    "source_file": "VARCHAR",
    "source_row": "BIGINT",
    "reason": "VARCHAR",
    "original": "VARCHAR",
}
NO_ROWS = f"SELECT {', '.join(f'NULL::{t} AS {name}' for name, t in _LAYOUT.items())} WHERE false"


def quarantine_of(task: Task) -> File:
    """Where `stage()` puts the task's bad rows. Return it from `byproducts()`."""
    return File(task.folder("quarantine", f"{snake_case(task.task_family)}.parquet"))


def quarantined_rows() -> str:
    """A SELECT of every quarantined row in the data folder."""
    paths = sorted((data_dir() / "quarantine").rglob("*.parquet"))
    if not paths:
        return NO_ROWS
    with duck.connect() as db:
        _require_known(db, duck.files(*paths))
    return f"SELECT {', '.join(_LAYOUT)} FROM {duck.parquet(*paths)}"


def write(db: "DuckDBPyConnection", task: Task, rows: str, *, accumulate: bool) -> None:
    """Write the draft. With `accumulate`, the earlier rows stay, each once."""
    target = quarantine_of(task)
    if target.key not in (byproduct.key for byproduct in task.byproducts()):
        raise EtlError(f"{task.task_family}.byproducts() must return [quarantine_of(self)].")
    if accumulate and target.path.exists():
        _require_known(db, duck.files(target))
        rows = f"""
            WITH new AS (\n{rows}\n)
            FROM new UNION ALL
            FROM {duck.parquet(target)} old ANTI JOIN new
                ON (old.source_file, old.source_row, old.original)
                IS NOT DISTINCT FROM (new.source_file, new.source_row, new.original)"""
    db.execute(f"""
        SET threads = 1;
        COPY (FROM (\n{rows}\n) ORDER BY ALL) TO {duck.literal(str(target.draft))}
        (FORMAT parquet, KV_METADATA {{etl_quarantine: '{FORMAT}'}})
    """)


def _require_known(db: "DuckDBPyConnection", files: str) -> None:
    for file, found in db.execute(
        f"SELECT file_name, decode(value)::INTEGER FROM parquet_kv_metadata({files}) "
        "WHERE key = 'etl_quarantine'"
    ).fetchall():
        require_format(found, FORMAT, file)
