"""CSV files for people, who open them in a spreadsheet."""

import os
import re
from typing import Any

from etl.core import duck, frames
from etl.sources.rows import Rows

# A spreadsheet runs a cell that starts like this, even a quoted one. Some take wide signs too.
_FORMULA = "^([\t\r\n]|[\\s\xa0]*[=+\\-@\uff1d\uff0b\uff0d\uff20])"
_NUMBER = r"[-+]?\d+(\.\d+)?"


def write_csv(rows: Any, path: str | os.PathLike[str]) -> int:
    """Write `Rows`, a SELECT, a DataFrame or an Arrow table, and return the number of rows.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    if isinstance(rows, Rows):
        rows = rows.sql
    with duck.connect(shared=True) as db:
        result = db.sql(rows) if isinstance(rows, str) else db.from_arrow(frames.to_arrow(rows))
        result.create_view("result")
        cells = []
        for place, (name, kind) in enumerate(zip(result.columns, result.types, strict=True), 1):
            [(title,)] = db.execute(f"SELECT {_as_text(duck.literal(name))}").fetchall()
            is_text = kind.id in ("varchar", "enum", "blob", "union", "variant")
            cell = _as_text(f"#{place}::VARCHAR") if is_text else f"#{place}"
            cells.append(f"{cell} AS {duck.name(title)}")
        [(count,)] = db.execute(
            f"COPY (SELECT {', '.join(cells)} FROM result) TO {duck.literal(os.fspath(path))} "
            "(FORMAT csv, HEADER, COMPRESSION none, USE_TMP_FILE false)"
        ).fetchall()
    return int(count)


def _as_text(text: str) -> str:
    risky = f"regexp_matches({text}, '{_FORMULA}') AND NOT regexp_full_match({text}, '{_NUMBER}')"
    return f"CASE WHEN {risky} THEN '''' || {text} ELSE {text} END"


def inert(cell: object) -> object:
    """The same guard for one cell of a CSV that Python writes."""
    is_risky = (
        isinstance(cell, str) and re.match(_FORMULA, cell) and not re.fullmatch(_NUMBER, cell)
    )
    return f"'{cell}" if is_risky else cell
