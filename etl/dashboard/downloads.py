"""The button that saves a table's or a chart's rows as CSV."""

import codecs
import contextlib
import re
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import streamlit as st

from etl.stage.export import write_csv

# A file's address is a hash of its content and its type. The salt keeps it from being guessed.
_TYPE = f"text/csv; charset=utf-8; salt={secrets.token_hex(16)}"

_name: ContextVar[str] = ContextVar("name of downloads", default="rows")
_uses: ContextVar[Counter[str]] = ContextVar("buttons of each name")


@contextlib.contextmanager
def named(title: str) -> Iterator[None]:
    """Name the files of the download buttons that are drawn in the block."""
    token = _name.set("-".join(re.findall(r"\w+", title.lower()))[:80] or "rows")
    try:
        yield
    finally:
        _name.reset(token)


def download(rows: pd.DataFrame) -> None:
    """Draw a button that saves the rows as CSV."""
    name, uses = _name.get(), _uses.get(Counter())
    uses[name] += 1
    _uses.set(uses)
    st.download_button(
        "CSV",
        lambda: as_csv(rows),
        f"{name}.csv",
        _TYPE,
        key=f"download {name} {uses[name]}",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )


def as_csv(rows: pd.DataFrame) -> bytes:
    """Return the rows as CSV, with formulas escaped, and a byte order mark for Excel."""
    columns = [_column(values) for _, values in rows.items()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        write_csv(pyarrow.table(columns, names=list(map(str, rows.columns))), path)
        return codecs.BOM_UTF8 + path.read_bytes()


def _column(values: "pd.Series[Any]") -> pyarrow.Array:
    if values.dtype == object:
        # It may mix types.
        values = values.map(str, na_action="ignore").astype("string")
    elif pd.api.types.is_datetime64_dtype(values) and values.equals(values.dt.normalize()):
        # Charts have times where the warehouse has dates.
        return pyarrow.array(values).cast(pyarrow.date32())
    elif pd.api.types.is_float_dtype(values) and values.hasnans:
        # pandas turns integers into floats when one is missing, and a count would read 9.0.
        values = values.convert_dtypes()
    return pyarrow.array(values, from_pandas=True)
