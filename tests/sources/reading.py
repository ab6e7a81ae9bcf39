"""Reads a file's content as a table, and looks at its rows."""

import json
import tempfile
from pathlib import Path

import duckdb

from etl.sources import tables


def read(content, expect=(), **spelling):
    folder = Path(tempfile.mkdtemp(dir=".")).absolute()
    path = folder / ".edition.tmp"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return tables.read(path, folder, expect, tables.Spelling(**spelling))


def rows(table, columns="* EXCLUDE (_file, _row, _fault)"):
    found = duckdb.sql(f"SELECT {columns} FROM ({table.traced})").fetchall()
    assert len(found) == table.count
    return found


def originals(table):
    places = f"(FROM ({table.traced}) WHERE _fault IS NOT NULL)"
    found = duckdb.sql(f"SELECT _row, original FROM ({table.originals(places)})").fetchall()
    return {row: json.loads(original) for row, original in found}
