"""Tells a file's format by its content, and reads it."""

import contextlib
import itertools
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etl.core import duck, parquet_pages
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.core.limits import within_limit
from etl.core.settings import data_dir
from etl.sources.tables import columns, layout, objects, parquet, text, wrapped
from etl.sources.tables.file_rows import FileRows
from etl.sources.tables.spelling import Spelling

Location = str | os.PathLike[str]

_NO_ROWS = "SELECT '' AS _file, 0::BIGINT AS _row, '' AS _fault, '' AS _text WHERE false"


@dataclass(frozen=True)
class _Part:
    """One file, as Parquet: the file itself, or its text parsed into the scratch folder."""

    file: str
    path: Path
    format: str
    columns: dict[str, str]
    rows: int


def read(
    paths: Location | Iterable[Location],
    scratch: Path,
    expect: Sequence[str] = (),
    spelling: Spelling | None = None,
) -> FileRows:
    """One table of these files, matched by column name. It lasts as long as `scratch`.

    `expect` has names that the header may hold, by which it is found below any title. With no
    files it has no rows, and only the columns that are then declared. The `spelling` also holds
    when the table is typed.
    """
    stated = spelling or Spelling()
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    with duck.connect(scratch, shared=True) as db:
        parts = [_part(db, Path(path).absolute(), scratch, expect, stated) for path in paths]
        return _table(db, parts, scratch, stated)


def read_each(
    paths: Sequence[Path],
    scratch: Path,
    expect: Sequence[str],
    typed: Callable[[FileRows], FileRows],
    spelling: Spelling | None = None,
    refuse: Callable[[Path, EtlError], None] | None = None,
) -> list[FileRows]:
    """The files, each `typed` as it would be by itself, in as few tables as that allows.

    If given, `refuse` is told of each file that cannot be read or typed, and the rest go on.
    """
    stated = spelling or Spelling()
    read_from: dict[str, Path] = {}

    @contextlib.contextmanager
    def by_itself(path: Path) -> Iterator[None]:
        try:
            with duck.explaining():
                yield
        except EtlError as error:
            if refuse is None:
                raise
            refuse(path, error)

    with duck.connect(scratch, shared=True) as db:
        layouts: dict[object, list[_Part]] = defaultdict(list)
        for path in paths:
            with by_itself(path):
                part = _part(db, path.absolute(), scratch, expect, stated)
                read_from[part.file] = path
                if part.columns or part.rows:
                    layouts[part.format, *part.columns.items()].append(part)

        def together(parts: list[_Part]) -> list[FileRows]:
            if parts[1:]:
                with contextlib.suppress(EtlError):
                    if not (
                        table := typed(_table(db, parts, scratch, stated))
                    ).is_spelling_inferred:
                        return [table]
            apart = []
            for part in parts:
                with by_itself(read_from[part.file]):
                    apart.append(typed(_table(db, [part], scratch, stated)))
            return apart

        return [table for parts in layouts.values() for table in together(parts)]


def _table(db: duck.Connection, parts: list[_Part], scratch: Path, stated: Spelling) -> FileRows:
    if not parts:
        return FileRows.as_read("The empty list of files", {}, 0, _NO_ROWS, scratch)
    names = _shared_names(parts)
    runs = itertools.groupby(parts, lambda part: (part.format, *part.columns.items()))
    sql = "\nUNION ALL BY NAME\n".join(_select(list(run), names) for _, run in runs)
    found = parts[0].columns if len(parts) == 1 else _described(db, sql)
    return FileRows(
        name=parts[0].file + (f" and {len(parts) - 1:,} more" if parts[1:] else ""),
        columns={name: kind for name, kind in found.items() if name not in columns.OWN},
        count=sum(part.rows for part in parts),
        relation=sql,
        source=sql,
        source_columns=tuple(name for name in found if name not in columns.OWN),
        scratch=scratch,
        # Parquet is compressed to about a third.
        size=3 * sum(part.path.stat().st_size for part in parts),
        is_json=all(part.format == "json" for part in parts),
        has_native_numbers=all(part.format in ("json", "xlsx") for part in parts),
        spelling=stated,
        bounds={} if parts[1:] else _bounds(parts[0]),
    )


def _bounds(part: _Part) -> dict[str, tuple[str | None, str | None]]:
    names = list(part.columns)
    return {names[place - 1]: ends for place, ends in parquet_pages.bounds(part.path).items()}


def _shared_names(parts: list[_Part]) -> dict[str, str]:
    """One name for each column, by its key. Names that one file keeps apart stay apart in all."""
    names: dict[str, str] = {}
    twins: set[str] = set()
    for own in dict.fromkeys(tuple(part.columns) for part in parts):
        keys = [columns.key(name) for name in own]
        twins.update(key for key, count in Counter(keys).items() if count > 1)
        names = dict(zip(keys, own, strict=True)) | names
    return {key: name for key, name in names.items() if key not in twins}


def header(
    path: Location, expect: Sequence[str] = (), spelling: Spelling | None = None
) -> list[str]:
    """A file's column names. Only JSON and workbooks are read to the end for them."""
    path, stated = Path(path).absolute(), spelling or Spelling()
    file = label(path)
    if _container(path) == "text":
        with contextlib.closing(text.chunks(path, file, stated.encoding)) as chunks:
            start = _start(chunks)
        if not objects.is_json(start):
            return layout.find(start, expect, file, stated).names
    with tempfile.TemporaryDirectory() as scratch:
        return list(read(path, Path(scratch), expect, stated).columns)


def _part(
    db: duck.Connection, path: Path, scratch: Path, expect: Sequence[str], stated: Spelling
) -> _Part:
    file, container = label(path), _container(path)
    if container == "parquet":
        return _parquet(db, path, file, scratch, stated)
    parsed = _new_file(scratch)
    if container == "xlsx":
        return _workbook(path, file, parsed, expect, stated)
    with contextlib.closing(text.chunks(path, file, stated.encoding)) as chunks:
        start = _start(chunks)
        if not objects.is_json(start):
            found = layout.find(start, expect, file, stated)
            return _delimited("csv", start, chunks, found, file, parsed, {})
        # In a file that is named as JSON lines, one line is one row.
        if stated.records is None and not {".jsonl", ".ndjson"} & set(path.suffixes):
            wrapped.require_rows(start, expect, file)
        names, rows = objects.convert(db, start, chunks, file, parsed, stated)
        return _Part(file, parsed, "json", dict.fromkeys(names, "VARCHAR"), rows)


def _workbook(path: Path, file: str, to: Path, expect: Sequence[str], stated: Spelling) -> _Part:
    from etl.sources.tables import workbook

    faults: dict[int, str] = {}
    # A sheet stores no empty cell, and its text is quoted by us.
    stated = stated.model_copy(
        update={"separator": ",", "quotes": "doubled", "pad_short_rows": True}
    )
    with contextlib.closing(workbook.chunks(path, file, stated, faults)) as chunks:
        start = _start(chunks)
        found = layout.find(start, expect, file, stated, is_typed_by_hand=False)
        return _delimited("xlsx", start, chunks, found, file, to, faults)


def _delimited(
    format: str,
    start: str,
    rest: Iterator[str],
    found: layout.Layout,
    file: str,
    to: Path,
    faults: dict[int, str],
) -> _Part:
    from etl.sources.tables import delimited

    data = itertools.chain([start[found.data_start :]], rest)
    rows = delimited.convert(data, found, file, to, faults)
    return _Part(file, to, format, dict.fromkeys(found.names, "VARCHAR"), rows)


def _new_file(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch)) / "text.parquet"


def _start(chunks: Iterator[str]) -> str:
    return "".join(itertools.islice(chunks, 2)).removeprefix("\ufeff")


def label(path: Path) -> str:
    """A path that stays true when the data folder moves."""
    if ".tmp" in path.name and path.is_relative_to(data_dir()):
        return "the new file"
    roots = (root for root in (own_dir(), data_dir()) if path.is_relative_to(root))
    return str(path.relative_to(root) if (root := next(roots, None)) else path)


def _container(path: Path) -> str:
    if not path.is_file():
        raise EtlError(f"There is no file {path}.")
    within_limit(path)
    with path.open("rb") as content:
        start = content.read(5)
    if parquet_pages.is_parquet(start):
        return "parquet"
    return "xlsx" if start.startswith(b"PK\x03\x04") else "text"


def _parquet(db: duck.Connection, path: Path, file: str, scratch: Path, stated: Spelling) -> _Part:
    found, rows = parquet.describe(db, path, file)
    if any("DOUBLE" in kind for kind in found.values()) and parquet.has_wide_decimals(db, path):
        parquet.copy_with_wide_decimals_as_text(path, file, copy := _new_file(scratch))
        return _parquet(db, copy, file, scratch, stated)
    names = columns.usable(list(found), file, number_repeats=stated.number_repeated_names)
    return _Part(file, path, "parquet", dict(zip(names, found.values(), strict=True)), rows)


def _select(parts: list[_Part], names: dict[str, str]) -> str:
    """Files of one layout in one scan, so that a thousand batches cost little more than one."""
    own = list(parts[0].columns)
    keys = [columns.key(name) for name in own]
    shared = (names.get(k, name) for name, k in zip(own, keys, strict=True))
    picks = "".join(f"#{place} AS {duck.name(name)}, " for place, name in enumerate(shared, 1))
    files = duck.literal([part.file for part in parts])
    file = f"{files}[file_index::BIGINT + 1]" if parts[1:] else duck.literal(parts[0].file)
    rest = "_row, _fault, _text"
    if parts[0].format == "parquet":
        row = "row_number() OVER ()" if "filerownumber" in keys else "file_row_number + 1"
        rest = f"{row} AS _row, NULL::VARCHAR AS _fault, NULL::VARCHAR AS _text"
    return (
        f"SELECT {picks}{file} AS _file, {rest} FROM {parquet.scan(*(part.path for part in parts))}"
    )


def _described(db: duck.Connection, sql: str) -> dict[str, str]:
    return {name: kind for name, kind, *_ in db.execute(f"DESCRIBE {sql}").fetchall()}
