"""The SQL that picks each key's newest version.

All rows here are given as SELECTs: the `new` rows, and those that the table `held` already. A row's
`_arrival` is the position of its batch, `_row` its place in that, and `_n` a number of its own.
"""

from collections.abc import Sequence

from etl.core import duck


def with_arrival(rows: str, files: Sequence[str]) -> str:
    """The rows with `_arrival`: the position of their file among `files`, from 1."""
    if len(files) == 1:
        only = duck.literal(files[0])
        return f"SELECT *, 1::BIGINT AS _arrival FROM ({rows}) WHERE _file = {only}"
    names = f"unnest({duck.literal(list(files))}::VARCHAR[]) WITH ORDINALITY f(_file, _arrival)"
    return f"SELECT r.*, f._arrival FROM ({rows}) r JOIN {names} USING (_file)"


def deletions(
    new: str, held: str | None, mentions: str, complete: Sequence[int], key: Sequence[str]
) -> str:
    """The key, `_version`, `_arrival` and `_row` of each deletion.

    `mentions` has those of every new row, good or bad, with `_is_deletion`. A `complete` batch
    deletes each key that it does not mention.
    """
    keys = duck.names(key)
    marked = f"SELECT {keys}, _version, _arrival, _row FROM ({mentions}) WHERE _is_deletion"
    if not complete:
        return marked
    known = " UNION ALL ".join(f"SELECT {keys} FROM ({rows})" for rows in (new, held) if rows)
    return f"""
        {marked} UNION ALL
        SELECT {keys}, NULL, _arrival, 0 FROM (
            FROM (SELECT DISTINCT * FROM ({known})),
                unnest({duck.literal(list(complete))}) batch(_arrival)
        ) ANTI JOIN ({mentions}) USING ({keys}, _arrival)"""


def not_deleted(
    new: str, held: str | None, deletions: str | None, key: Sequence[str], newest_by: str | None
) -> str:
    """The key, `_version`, `_arrival`, `_row` and `_n` of each version that is not deleted.

    The rows that the table `held` have arrival 0. Each of the `deletions` removes the versions that
    arrived before it.
    """
    keys = duck.names(key)
    version = duck.name(newest_by) if newest_by else "0"
    candidates = f"SELECT {keys}, {version} AS _version, _arrival, _row, _n FROM ({new})"
    if held:
        candidates += f" UNION ALL SELECT {keys}, {version}, 0, 0, NULL FROM ({held})"
    if deletions:
        last_deletions = (
            f"SELECT {keys}, max([_arrival, _row]) AS _end FROM ({deletions}) GROUP BY ALL"
        )
        candidates = f"""
            FROM ({candidates}) LEFT JOIN ({last_deletions}) USING ({keys})
            WHERE _end IS NULL OR [_arrival, _row] > _end"""
    return candidates


def with_values(candidates: str, new: str, held: str | None, key: Sequence[str]) -> str:
    """The whole rows of the versions that `not_deleted()` gives."""
    rows = f"FROM ({new}) SEMI JOIN ({candidates}) USING (_n)"
    if held:
        rows += f"""
            UNION ALL BY NAME
            SELECT *, 0 AS _arrival, 0 AS _row FROM ({held})
            SEMI JOIN (FROM ({candidates}) WHERE _arrival = 0) USING ({duck.names(key)})"""
    return rows


def repeated(rows: str, key: Sequence[str]) -> str:
    """One row if any key has several versions. That is far quicker than picking the newest."""
    return f"SELECT 1 FROM ({rows}) GROUP BY {duck.names(key)} HAVING count(*) > 1 LIMIT 1"


def newest(candidates: str, key: Sequence[str]) -> str:
    """The key, `_arrival` and `_n` of each key's newest version."""
    keys = duck.names(key)
    return f"""
        SELECT {keys}, _arrival, _n FROM ({candidates})
        QUALIFY 1 = row_number() OVER (
            PARTITION BY {keys} ORDER BY _version DESC NULLS LAST, _arrival DESC, _row DESC, _n DESC
        )"""
