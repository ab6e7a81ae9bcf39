"""How the commands print: aligned columns for people, JSON for programs."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Annotated

import typer

from etl.core.errors import without_controls
from etl.core.masking import hide_passwords

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False, default=json_default))


def json_default(value: object) -> object:
    """Convert a value that `json` cannot write by itself."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.isoformat() if isinstance(value, date) else str(value)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns as plain text, which reads the same in a pipe, a log or a mail."""
    from rich.cells import cell_len

    lines = [[_cell(value) for value in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        )
        print("  ".join(cells).rstrip())


def _cell(value: object) -> str:
    # Only passwords are masked. The user asked for this data, even if it looks like a token.
    text = "" if value is None else hide_passwords(str(value))
    return without_controls(text).replace("\n", "\\n")


def local(moment: datetime | None) -> str:
    """Format a time in this machine's time zone."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""
