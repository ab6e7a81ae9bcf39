"""Refuses a load that would destroy rows: those that cannot be rebuilt, or suspiciously many."""

from collections.abc import Sequence

from etl.core import duck
from etl.core.errors import CheckFailed, EtlError
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.core.words import plural
from etl.storage.batches import Batches
from etl.warehouse import origin
from etl.warehouse.built_rows import BuiltRows
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.prepared_load import PreparedLoad
from etl.warehouse.table import Table

# A smaller table may be emptied, or halved, without any suspicion.
_FEWEST_TO_MISS_ALL = 10
_FEWEST_TO_MISS_HALF = 100


def require_nothing_lost(
    family: str,
    table: Table,
    prepared: PreparedLoad,
    replaced: Sequence[Receipt],
    sources: Sequence[Batches],
) -> None:
    """Raise if the load would remove or change rows that the raw layer could not give back.

    `replaced` are the receipts of the table or of the partitions that it replaces. `sources` are
    the batches that the new rows come from.
    """
    if len(replaced) == 1 and origin.is_continued_by(replaced[0], sources):
        return
    _require_rebuildable(family, table, prepared, replaced)
    if len(replaced) == 1:
        _require_same_batches(family, table, prepared, replaced[0], sources)


def _require_rebuildable(
    family: str, table: Table, prepared: PreparedLoad, replaced: Sequence[Receipt]
) -> None:
    for receipt in replaced:
        held = Table.of(table.warehouse, table.name, receipt)
        # A file's rows are meant to be replaced by the next file's. Rows from batches are not.
        is_same_place = held.place == table.place
        lacking = (origin.batches_lacking if is_same_place else origin.lacking_from_raw)(receipt)
        if lacking and (lost := _rows_lost(held, prepared)):
            raise EtlError(
                f"Loading {table} would remove or change {plural(lost, 'row')} that cannot be "
                "rebuilt, so nothing was changed. They were loaded from "
                f"{origin.loaded_by(receipt)}, and "
                f"{data_dir() / lacking[0]} does not hold what they were made from. Restore the "
                "newest backup of that data folder, or, if it is elsewhere, name it in the setting "
                "data_dir. To go on from this one and keep a copy of the table, run once with "
                f"--start-over {family}."
            )


def _require_same_batches(
    family: str, table: Table, prepared: PreparedLoad, last: Receipt, sources: Sequence[Batches]
) -> None:
    """Catches a renamed module or output, whose batches start again in a new folder."""
    applied = origin.batches_applied(last)
    if not (applied and sources) or any(source.key in applied for source in sources):
        return
    has_all = all(any(batch.complete for batch in source.after()) for source in sources)
    if not has_all and (lost := _rows_lost(table, prepared)):
        old, new = (data_dir() / key for key in (next(iter(applied)), sources[0].key))
        raise EtlError(
            f"Loading {table} would remove or change {plural(lost, 'row')}, so nothing was "
            f"changed. They came from the batches in {old}, and this load reads those in {new}. If "
            "something was renamed, put the old folder in the place of the new one. To go on "
            f"without them and keep a copy of the table, run once with --start-over {family}."
        )


def _rows_lost(held: Table, prepared: PreparedLoad) -> int:
    """How many of the rows that it holds are not among the new ones."""
    if isinstance(prepared.rows, BuiltRows):
        # A model has taken the place of a load, and is no copy of that load's source.
        return held.count()
    scratch = prepared.load.scratch
    present = held.copy(scratch)
    with duck.connect(scratch, shared=True) as engine:
        names = [name for name in engine.sql(present.sql).columns if name in prepared.rows.columns]
        # As text, since a column may have changed its type.
        picks = ", ".join(f"{duck.name(name)}::VARCHAR" for name in names)
        old, new = (f"SELECT {picks} FROM {rows.subquery}" for rows in (present, prepared.rows))
        lost = f"({old} EXCEPT ALL {new})" if names else present.subquery
        return int(engine.execute(f"SELECT count(*) FROM {lost}").fetchall()[0][0])


def shrinkage(before: ContentSummary, after: ContentSummary, allowed: float) -> str | None:
    """What is suspicious about the change, if anything."""
    lost = before.rows - after.rows
    is_emptied = before.rows >= _FEWEST_TO_MISS_ALL and not after.rows
    is_halved = before.rows >= _FEWEST_TO_MISS_HALF and 2 * lost > before.rows
    if (is_emptied or is_halved) and lost > allowed * before.rows:
        return f"its {plural(before.rows, 'row')} would shrink to {after.rows:,}"
    if before.rows >= _FEWEST_TO_MISS_HALF and after.rows and allowed < 1:
        for name, filled in before.filled.items():
            if 2 * filled > before.rows and not after.filled.get(name):
                return f"its column {name}, filled in {plural(filled, 'row')}, would have no value"
    return None


def refuse_shrinkage(family: str, table: Table, complaint: str) -> CheckFailed:
    return CheckFailed(
        f"{table} was left as it is, because {complaint}, though the load's own code and settings "
        f"are the same. Look at the source. If it is right, run once with --allow-shrink {family} "
        f"(for the luigi command, ETL_ALLOW_SHRINK={family}). If it is usual, give the task the "
        "check etl.shrinks_at_most(1). If the source was at fault and is whole again, --force its "
        "fetch."
    )
