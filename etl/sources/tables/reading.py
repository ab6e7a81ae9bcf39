"""Tells a file's format by its content, and reads it."""

import contextlib
import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.limits import within_limit
from etl.core.settings import data_dir
from etl.sources.tables import columns, layout, objects, text
from etl.sources.tables.table import Table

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


def read(paths: Location | Iterable[Location], scratch: Path, expect: Sequence[str] = ()) -> Table:
    """One table of these files, matched by column name. It lasts as long as `scratch`.

    `expect` has names that the header may hold, by which it is found below any title. With no
    files it has no rows, and only the columns that are then declared.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    with duck.connect(scratch, shared=True) as db:
        parts = [_part(db, Path(path).absolute(), scratch, expect) for path in paths]
        return _table(db, parts, scratch)


def read_each(
    paths: Sequence[Path], scratch: Path, expect: Sequence[str], typed: Callable[[Table], Table]
) -> list[Table]:
    """The files, each `typed` as it would be by itself, in as few tables as that allows."""
    with duck.connect(scratch, shared=True) as db:
        layouts: dict[object, list[_Part]] = defaultdict(list)
        for part in (_part(db, path.absolute(), scratch, expect) for path in paths):
            if part.columns or part.rows:
                layouts[part.format, *part.columns.items()].append(part)

        def together(parts: list[_Part]) -> list[Table]:
            if parts[1:]:
                with contextlib.suppress(EtlError):
                    if not (table := typed(_table(db, parts, scratch))).is_spelling_inferred:
                        return [table]
            return [typed(_table(db, [part], scratch)) for part in parts]

        return [table for parts in layouts.values() for table in together(parts)]


def _table(db: duck.Connection, parts: list[_Part], scratch: Path) -> Table:
    if not parts:
        return Table("The empty list of files", {}, 0, _NO_ROWS, _NO_ROWS, (), scratch)
    names: dict[str, str] = {}
    for name in (name for part in parts for name in part.columns):
        names.setdefault(columns.key(name), name)
    runs = itertools.groupby(parts, lambda part: (part.format, *part.columns.items()))
    sql = "\nUNION ALL BY NAME\n".join(_select(list(run), names) for _, run in runs)
    found = parts[0].columns if len(parts) == 1 else _described(db, sql)
    return Table(
        name=parts[0].file + (f" and {len(parts) - 1:,} more" if parts[1:] else ""),
        columns={name: kind for name, kind in found.items() if name not in columns.OWN},
        rows=sum(part.rows for part in parts),
        relation=sql,
        source=sql,
        source_columns=tuple(name for name in found if name not in columns.OWN),
        scratch=scratch,
        # Parquet is compressed to about a third.
        size=3 * sum(part.path.stat().st_size for part in parts),
        is_json=all(part.format == "json" for part in parts),
    )


def header(path: Location, expect: Sequence[str] = ()) -> list[str]:
    """A file's column names. Only JSON is read to the end for them."""
    path = Path(path).absolute()
    file = label(path)
    if not _is_parquet(path):
        with contextlib.closing(text.chunks(path, file)) as chunks:
            start = _start(chunks)
        if not objects.is_json(start):
            return layout.find(start, expect, file).names
    with tempfile.TemporaryDirectory() as scratch:
        return list(read(path, Path(scratch)).columns)


def _part(db: duck.Connection, path: Path, scratch: Path, expect: Sequence[str]) -> _Part:
    file = label(path)
    if _is_parquet(path):
        return _parquet(db, path, file)
    parsed = Path(tempfile.mkdtemp(dir=scratch)) / "text.parquet"
    with contextlib.closing(text.chunks(path, file)) as chunks:
        start = _start(chunks)
        if objects.is_json(start):
            names, rows = objects.convert(db, start, chunks, file, parsed)
            return _Part(file, parsed, "json", dict.fromkeys(names, "VARCHAR"), rows)
        from etl.sources.tables import delimited

        found = layout.find(start, expect, file)
        data = itertools.chain([start[found.data_start :]], chunks)
        rows = delimited.convert(data, found, file, parsed)
        return _Part(file, parsed, "csv", dict.fromkeys(found.names, "VARCHAR"), rows)


def _start(chunks: Iterator[str]) -> str:
    return "".join(itertools.islice(chunks, 2))


def label(path: Path) -> str:
    """A path that stays true when the data folder moves."""
    if ".tmp" in path.name and path.is_relative_to(data_dir()):
        return "the new file"
    return str(path.relative_to(data_dir()) if path.is_relative_to(data_dir()) else path)


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        raise EtlError(f"There is no file {path}.")
    within_limit(path)
    with path.open("rb") as content:
        start = content.read(5)
    return start.startswith(b"PAR1") and not start[4:].decode("latin-1").isprintable()


def _parquet(db: duck.Connection, path: Path, file: str) -> _Part:
    import duckdb

    try:
        found = _described(db, f"FROM {_scan([path])}")
        [(rows,)] = db.execute(f"SELECT count(*) FROM {_scan([path])}").fetchall()
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise EtlError(f"{file} is a damaged or incomplete Parquet file: {cause}") from None
    names = columns.usable(list(found), file)
    return _Part(file, path, "parquet", dict(zip(names, found.values(), strict=True)), rows)


def _select(parts: list[_Part], names: dict[str, str]) -> str:
    """Files of one layout in one scan, so that a thousand batches cost little more than one."""
    own = list(parts[0].columns)
    keys = [columns.key(name) for name in own]
    shared = (names[k] if keys.count(k) == 1 else name for name, k in zip(own, keys, strict=True))
    picks = "".join(f"#{place} AS {duck.name(name)}, " for place, name in enumerate(shared, 1))
    files = duck.literal([part.file for part in parts])
    file = f"{files}[file_index::BIGINT + 1]" if parts[1:] else duck.literal(parts[0].file)
    rest = "_row, _fault, _text"
    if parts[0].format == "parquet":
        row = "row_number() OVER ()" if "filerownumber" in keys else "file_row_number + 1"
        rest = f"{row} AS _row, NULL::VARCHAR AS _fault, NULL::VARCHAR AS _text"
    return f"SELECT {picks}{file} AS _file, {rest} FROM {_scan([part.path for part in parts])}"


def _scan(paths: list[Path]) -> str:
    return duck.parquet(*paths, by_name=False)


def _described(db: duck.Connection, sql: str) -> dict[str, str]:
    return {name: kind for name, kind, *_ in db.execute(f"DESCRIBE {sql}").fetchall()}
