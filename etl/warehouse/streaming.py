"""Streams rows to a database server through a pipe, so that they are never all in memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from etl.core import duck
from etl.sources.rows import Rows

# Writes rows to a file, in a format that a server reads.
Encoder = Callable[[Rows, duck.Connection, BinaryIO], None]

_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}


def write_tab_separated(rows: Rows, db: duck.Connection, file: BinaryIO) -> None:
    """Write the text that PostgreSQL's COPY and MySQL's LOAD DATA parse quickest."""
    values = ", ".join(_as_field(column, kind) for column, kind in rows.columns.items())
    db.execute(
        f"COPY (SELECT {values} FROM {rows.subquery}) TO '/dev/fd/{file.fileno()}' "
        "(FORMAT csv, HEADER false, DELIMITER '\t', QUOTE '', ESCAPE '', "
        "NULLSTR '\\N', USE_TMP_FILE false)"
    ).fetchall()


@contextlib.contextmanager
def piped(
    rows: Rows, scratch: Path | None, encode: Encoder = write_tab_separated
) -> Iterator[BinaryIO]:
    """A pipe that is filled while it is read. Leaving raises if the rows ended in an error."""
    from concurrent.futures import ThreadPoolExecutor

    def write(descriptor: int) -> None:
        with os.fdopen(descriptor, "wb") as file, duck.connect(scratch, shared=True) as db:
            # One thread outruns any server. More would pile their rows up in memory.
            db.execute("SET threads = 1").fetchall()
            encode(rows, db, file)

    reading, writing = os.pipe()
    with ThreadPoolExecutor(1) as thread, os.fdopen(reading, "rb") as pipe:
        written = thread.submit(write, writing)
        try:
            yield pipe
        except Exception:
            # A server may object to a stream that broke off, which hides why it did.
            if written.done():
                written.result()
            raise
    written.result()


def _as_field(column: str, kind: str) -> str:
    value = duck.name(column)
    if kind == "BOOLEAN":
        value += "::TINYINT"
    elif kind == "VARCHAR":
        for character, escape in _ESCAPES.items():
            value = f"replace({value}, chr({ord(character)}), '{escape}')"
    return f"{value} AS {duck.name(column)}"
