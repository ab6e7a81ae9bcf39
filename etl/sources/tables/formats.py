"""Recognises one file's format by its content, and makes it readable as Parquet."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from etl.core import duck, parquet_pages
from etl.core.errors import EtlError
from etl.core.limits import within_limit
from etl.sources.tables import columns, csv_layout, json_documents, json_parser, parquet, text
from etl.sources.tables.spelling import Spelling


@dataclass(frozen=True)
class ParsedFile:
    # The original's name, for messages and for the column `_file`.
    file: str
    format: Literal["csv", "json", "parquet", "xlsx"]
    # A Parquet file: the original, or its values as text in the scratch folder.
    path: Path
    columns: dict[str, str]
    count: int


def parse(
    db: duck.Connection,
    path: Path,
    file: str,
    scratch: Path,
    expect: Sequence[str],
    spelling: Spelling,
) -> ParsedFile:
    """Parse the file at `path`, which messages call `file`."""
    container = _container(path)
    if container == "parquet":
        return _parquet(db, path, file, scratch, spelling)
    to = _new_file(scratch)
    if container == "xlsx":
        return _workbook(path, file, to, expect, spelling)
    with contextlib.closing(text.chunks(path, file, spelling.encoding)) as chunks:
        start = _start(chunks)
        if not json_parser.is_json(start):
            layout = csv_layout.find(start, expect, file, spelling)
            count = _convert_csv(start, chunks, layout, file, to, faults={})
            return ParsedFile(file, "csv", to, _as_text(layout.names), count)
        is_named_json_lines = ".jsonl" in path.suffixes or ".ndjson" in path.suffixes
        if spelling.records is None and not is_named_json_lines:
            json_documents.refuse_nested_rows(start, expect, file)
        names, count = json_parser.convert(db, start, chunks, file, to, spelling)
        return ParsedFile(file, "json", to, _as_text(names), count)


def csv_names(path: Path, file: str, expect: Sequence[str], spelling: Spelling) -> list[str] | None:
    """A CSV's column names, from its start alone. None for a file in another format."""
    if _container(path) != "text":
        return None
    with contextlib.closing(text.chunks(path, file, spelling.encoding)) as chunks:
        start = _start(chunks)
    if json_parser.is_json(start):
        return None
    return csv_layout.find(start, expect, file, spelling).names


def _container(path: Path) -> Literal["parquet", "xlsx", "text"]:
    if not path.is_file():
        raise EtlError(f"There is no file {path}.")
    within_limit(path)
    with path.open("rb") as content:
        start = content.read(5)
    if parquet_pages.is_parquet(start):
        return "parquet"
    return "xlsx" if start.startswith(text.ZIP_SIGNATURE) else "text"


def _parquet(
    db: duck.Connection, path: Path, file: str, scratch: Path, spelling: Spelling
) -> ParsedFile:
    types, count = parquet.describe(db, path, file)
    if any("DOUBLE" in kind for kind in types.values()) and parquet.has_wide_decimals(db, path):
        copy = _new_file(scratch)
        parquet.copy_with_wide_decimals_as_text(path, file, copy)
        return _parquet(db, copy, file, scratch, spelling)
    names = columns.usable(list(types), file, number_repeats=spelling.number_repeated_names)
    return ParsedFile(file, "parquet", path, dict(zip(names, types.values(), strict=True)), count)


def _workbook(
    path: Path, file: str, to: Path, expect: Sequence[str], spelling: Spelling
) -> ParsedFile:
    from etl.sources.tables import workbook

    # These describe the CSV that `workbook.chunks()` writes. A sheet does not store empty cells.
    spelling = spelling.model_copy(
        update={"separator": ",", "quotes": "doubled", "pad_short_rows": True}
    )
    faults: dict[int, str] = {}
    with contextlib.closing(workbook.chunks(path, file, spelling, faults)) as chunks:
        start = _start(chunks)
        layout = csv_layout.find(start, expect, file, spelling, may_be_spaced=False)
        count = _convert_csv(start, chunks, layout, file, to, faults)
    return ParsedFile(file, "xlsx", to, _as_text(layout.names), count)


def _convert_csv(
    start: str,
    rest: Iterator[str],
    layout: csv_layout.Layout,
    file: str,
    to: Path,
    faults: dict[int, str],
) -> int:
    from etl.sources.tables import csv_parser

    data = itertools.chain([start[layout.data_start :]], rest)
    return csv_parser.convert(data, layout, file, to, faults)


def _start(chunks: Iterator[str]) -> str:
    """Take enough text to hold the longest row allowed, and drop any byte order mark."""
    return "".join(itertools.islice(chunks, 2)).removeprefix("\ufeff")


def _as_text(names: list[str]) -> dict[str, str]:
    return dict.fromkeys(names, "VARCHAR")


def _new_file(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch)) / "text.parquet"
