"""Reads files of any format, and combines their rows by column name."""

import contextlib
import itertools
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from etl.core import duck, parquet_pages
from etl.core.environment import own_dir
from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.sources.tables import columns, formats, parquet
from etl.sources.tables.file_rows import FileRows
from etl.sources.tables.formats import ParsedFile
from etl.sources.tables.spelling import Spelling

Location = str | os.PathLike[str]

_NO_ROWS = "SELECT '' AS _file, 0::BIGINT AS _row, '' AS _fault, '' AS _text WHERE false"


def read(
    paths: Location | Iterable[Location],
    scratch: Path,
    expect: Sequence[str] = (),
    spelling: Spelling | None = None,
) -> FileRows:
    """The rows of these files, matched by column name. They are usable while `scratch` exists.

    `expect` lists names that the header may have, which help to find it below a title. The
    `spelling` is used for reading, and again by `typed()`. With no paths, there are no rows.
    """
    spelling = spelling or Spelling()
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    with duck.connect(scratch, shared=True) as db:
        files = [_parse(db, path, scratch, expect, spelling) for path in paths]
        return _combine(db, files, scratch, spelling)


def read_each(
    paths: Sequence[Path],
    scratch: Path,
    expect: Sequence[str],
    typed: Callable[[FileRows], FileRows],
    spelling: Spelling | None = None,
    refuse: Callable[[Path, EtlError], None] | None = None,
) -> list[FileRows]:
    """Read and type the files, so that no file's values change how another's are read.

    Files with the same columns are typed together where that gives the same result, as it is
    quicker. With `refuse`, a file's error is passed to it, and the other files are still read.
    """
    spelling = spelling or Spelling()

    @contextlib.contextmanager
    def refusing(path: Path) -> Iterator[None]:
        try:
            with duck.explaining():
                yield
        except EtlError as error:
            if refuse is None:
                raise
            refuse(path, error)

    with duck.connect(scratch, shared=True) as db:
        groups: dict[object, list[tuple[Path, ParsedFile]]] = defaultdict(list)
        for path in paths:
            with refusing(path):
                file = _parse(db, path, scratch, expect, spelling)
                if file.columns or file.count:
                    groups[_schema(file)].append((path, file))

        results = []
        for group in groups.values():
            if len(group) > 1:
                # After an error, the files are typed one by one below, which shows the bad one.
                with contextlib.suppress(EtlError):
                    together = typed(_combine(db, [file for _, file in group], scratch, spelling))
                    if not together.is_spelling_inferred:
                        results.append(together)
                        continue
            for path, file in group:
                with refusing(path):
                    results.append(typed(_combine(db, [file], scratch, spelling)))
        return results


def header(
    path: Location, expect: Sequence[str] = (), spelling: Spelling | None = None
) -> list[str]:
    """A file's column names. Only JSON files and workbooks have to be read to the end for them."""
    path, spelling = Path(path).absolute(), spelling or Spelling()
    names = formats.csv_names(path, label(path), expect, spelling)
    if names is not None:
        return names
    with tempfile.TemporaryDirectory() as scratch:
        return list(read(path, Path(scratch), expect, spelling).columns)


def label(path: Path) -> str:
    """A file's name in messages and in `_file`. It does not change when the data folder moves."""
    is_draft = ".tmp" in path.name and path.is_relative_to(data_dir())
    if is_draft:
        return "the new file"
    for root in (own_dir(), data_dir()):
        if path.is_relative_to(root):
            return str(path.relative_to(root))
    return str(path)


def _parse(
    db: duck.Connection, path: Location, scratch: Path, expect: Sequence[str], spelling: Spelling
) -> ParsedFile:
    path = Path(path).absolute()
    return formats.parse(db, path, label(path), scratch, expect, spelling)


def _schema(file: ParsedFile) -> object:
    """A value that is equal for files that one scan can read."""
    return file.format, *file.columns.items()


def _combine(
    db: duck.Connection, files: list[ParsedFile], scratch: Path, spelling: Spelling
) -> FileRows:
    if not files:
        return FileRows.as_read("The empty list of files", {}, 0, _NO_ROWS, scratch)
    names = _shared_names(files)
    scans = [_select(list(alike), names) for _, alike in itertools.groupby(files, _schema)]
    sql = "\nUNION ALL BY NAME\n".join(scans)
    first, *others = files
    if others:
        name, bounds = f"{first.file} and {len(others):,} more", {}
        types = {column: kind for column, kind, *_ in db.execute(f"DESCRIBE {sql}").fetchall()}
    else:
        name, bounds, types = first.file, _bounds(first), first.columns
    return FileRows.as_read(
        name,
        {column: kind for column, kind in types.items() if column not in columns.OWN},
        sum(file.count for file in files),
        sql,
        scratch,
        # Parquet is compressed to about a third.
        size=3 * sum(file.path.stat().st_size for file in files),
        is_json=all(file.format == "json" for file in files),
        has_native_numbers=all(file.format in ("json", "xlsx") for file in files),
        spelling=spelling,
        bounds=bounds,
    )


def _bounds(file: ParsedFile) -> dict[str, tuple[str | None, str | None]]:
    """The least and greatest value of each column, where Parquet's statistics have them."""
    names = list(file.columns)
    return {names[place - 1]: ends for place, ends in parquet_pages.bounds(file.path).items()}


def _shared_names(files: list[ParsedFile]) -> dict[str, str]:
    """For each `columns.key()`, the name that the column has in the first file that has it.

    A key is left out if one file has two columns with it, such as `id` and `_id`.
    """
    names: dict[str, str] = {}
    ambiguous: set[str] = set()
    for own in dict.fromkeys(tuple(file.columns) for file in files):
        keys = [columns.key(name) for name in own]
        ambiguous.update(key for key, count in Counter(keys).items() if count > 1)
        for key, name in zip(keys, own, strict=True):
            names.setdefault(key, name)
    return {key: name for key, name in names.items() if key not in ambiguous}


def _select(files: list[ParsedFile], shared_names: dict[str, str]) -> str:
    """One scan of files with the same schema, so that a thousand cost little more than one."""
    first = files[0]
    picks = [
        f"#{place} AS {duck.name(shared_names.get(columns.key(name), name))}"
        for place, name in enumerate(first.columns, 1)
    ]
    if len(files) == 1:
        picks.append(f"{duck.literal(first.file)} AS _file")
    else:
        labels = duck.literal([file.file for file in files])
        picks.append(f"{labels}[file_index::BIGINT + 1] AS _file")
    if first.format == "parquet":
        # A column of the file's own would hide DuckDB's `file_row_number`.
        is_hidden = "filerownumber" in map(columns.key, first.columns)
        row = "row_number() OVER ()" if is_hidden else "file_row_number + 1"
        picks += [f"{row} AS _row", "NULL::VARCHAR AS _fault", "NULL::VARCHAR AS _text"]
    else:
        picks += ["_row", "_fault", "_text"]
    return f"SELECT {', '.join(picks)} FROM {parquet.scan(*(file.path for file in files))}"
