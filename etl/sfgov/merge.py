"""Works out the table's rows from new batches and the rows that it holds for their keys.

Each column takes its value from the newest row that has that column: newest by the dataset's own
update time, then by batch, then by position. A deletion voids every earlier row of its key. So
batches may be applied in any grouping, with the result of applying them all at once.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from etl import duck


@dataclass(frozen=True)
class Group:
    """Columns that a batch has either all or none of."""

    columns: list[str]
    # The numbers of the new batches that have none.
    lacking: Collection[int] = ()
    # The table's column that says how new these values are, since the rest of the row may be newer.
    as_of: str | None = None


def keys_of(rows: str, key: Sequence[str]) -> str:
    return f"SELECT DISTINCT {_listed(key)} FROM ({rows})"


def merged(
    new: str,
    present: str | None,
    deletions: str | None,
    *,
    columns: Sequence[str],
    key: Sequence[str],
    updated: str | None,
    groups: Sequence[Group],
) -> str:
    """One row for each key of `new` that is not deleted. All arguments in SQL are SELECTs.

    `new` has `_batch` and `_row`, and `deletions` has `_batch`. The first group holds the key.
    """
    keys = _listed(key)
    rows = f"SELECT * FROM ({new})"
    if present:
        rows += f" UNION ALL BY NAME SELECT *, 0 AS _batch, 0 AS _row FROM ({present})"
    if deletions:
        rows = f"""
            SELECT * EXCLUDE (_gone) FROM ({rows})
            LEFT JOIN (SELECT {keys}, max(_batch) AS _gone FROM ({deletions}) GROUP BY ALL)
            USING ({keys})
            WHERE _gone IS NULL OR _batch > _gone"""
    first, *others = (_newest(rows, group, key, updated, bool(present)) for group in groups)
    joins = "".join(f" LEFT JOIN ({other}) USING ({keys})" for other in others)
    as_of = [group.as_of for group in groups if group.as_of]
    return f"SELECT {_listed([*columns, *as_of])} FROM ({first}){joins}"


def _newest(rows: str, group: Group, key: Sequence[str], updated: str | None, held: bool) -> str:
    keys = _listed(key)
    version = duck.name(updated) if updated else "NULL::TIMESTAMP"
    if group.as_of and held:
        version = f"if(_batch = 0, {duck.name(group.as_of)}, {version})"
    having = f"_batch NOT IN ({', '.join(map(str, [-1, *group.lacking]))})"
    candidates = f"""
        SELECT *, {version} AS _version, (_batch::BIGINT << 36) + _row AS _place
        FROM ({rows}) WHERE {having}"""
    values = _listed([*key, *(column for column in group.columns if column not in key)])
    if group.as_of:
        values += f", _version AS {duck.name(group.as_of)}"
    rank = f"epoch_us(coalesce(_version, '0001-01-01'))::HUGEINT * {2**63} + _place"
    # Only keys and positions are held in memory. The wide rows stream past them.
    return f"""
        SELECT {values} FROM ({candidates})
        LEFT JOIN (
            SELECT {keys}, arg_max(_place, {rank}) AS _newest
            FROM ({candidates}) GROUP BY ALL HAVING count(*) > 1
        ) USING ({keys})
        WHERE _newest IS NULL OR _place = _newest"""


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(duck.name, columns))
