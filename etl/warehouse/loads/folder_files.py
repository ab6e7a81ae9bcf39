"""Loads batches that are the files of a folder, and leaves out each file that is bad."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from etl.core import duck, memory, parquet_types
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows, new_file
from etl.sources.tables.columns import Declaration, unused
from etl.stage.checked import CheckedTask
from etl.storage.batches import Batch, Batches
from etl.warehouse.loads import changes
from etl.warehouse.loads.file_selection import BadFiles, Selection
from etl.warehouse.loads.history import History
from etl.warehouse.portable import portable
from etl.warehouse.table import Table

COLUMN = "source_file"
_MOST_TABLES = 8
_CORRECTED = (
    "%s has changed, which corrects the past in %s. To keep a file's earlier rows as past "
    "versions, deliver each under a new name."
)


@dataclass(frozen=True)
class Reading:
    """What a load says about its files. See `LoadTask`."""

    columns: Declaration
    spelling: tables.Spelling | None
    own_rows: Callable[[Sequence[Batch]], list[tables.FileRows] | None]
    combine_versions: Callable[..., Rows | None]
    keep_history: bool


def work_out(
    task: CheckedTask,
    table: Table,
    sources: Sequence[Batches],
    declared: Reading,
    rules: changes.Rules,
    follows: Receipt | None,
) -> changes.Change:
    """As `changes.work_out()`. Its facts have the bad files, under `refused`."""
    if follows and not follows.stored["rows"]:
        # Its columns may have been made up, for want of a file.
        raise changes.MustRebuild
    selection = Selection(sources, table.last_receipt(), is_whole=not follows)
    key = [name for name in rules.key if name not in table.values]
    # A row that comes again in another file is no new version.
    history = History(selection.first_received(), [COLUMN]) if declared.keep_history else None

    def attempt() -> changes.Change:
        chosen, checks = selection.chosen(), rules.checks
        typed = _read(chosen, declared, key, task.scratch)
        if not typed and follows:
            typed = [_no_rows({}, (), task.scratch)]
        elif not typed:
            named = [*key, *filter(None, [rules.newest_by])]
            typed = [_no_rows(declared.columns, named, task.scratch)]
            checks = [check for check in checks if check.judge]
        combine = functools.partial(declared.combine_versions, batches=list(chosen.values()))
        new = changes.NewRows(
            typed, list(chosen), combine_versions=combine, screen=selection.screen, history=history
        )
        return changes.work_out(task, table, new, replace(rules, checks=checks), follows)

    with selection.naming_bad_files():
        while True:
            try:
                change = attempt()
                for name in selection.new_corrections() if history else ():
                    log.warning(_CORRECTED, name, table)
                return replace(change, facts={**change.facts, "refused": selection.refusals()})
            except BadFiles as bad:
                selection.refuse(bad)


def _read(
    batches: Mapping[str, Batch], declared: Reading, key: Collection[str], scratch: Path
) -> list[tables.FileRows]:
    """Each file as it would be typed by itself, with its name in a column. Raises BadFiles."""
    columns = {name: column for name, column in declared.columns.items() if name != COLUMN}
    spelling = declared.spelling
    reasons: dict[str, str] = {}

    def refuse(path: Path, error: EtlError) -> None:
        if isinstance(error, memory.OutOfMemory):
            raise error
        reasons[tables.label(path)] = str(error)

    def typed(table: tables.FileRows) -> tables.FileRows:
        deletions = {tables.DELETED: "BOOLEAN"} if key and tables.DELETED in table.columns else {}
        table = table.typed({**columns, **deletions}, spelling)
        table.require([name for name in key if name != COLUMN and not table.find(name)])
        with duck.connect(scratch, shared=True) as db:
            # Some types, and some values of these two, fit no warehouse.
            converted = portable(Rows(table.traced), db, guard=False)
            if any(kind.endswith(("_NS", "HUGEINT")) for kind in table.columns.values()):
                db.execute(f"SELECT count(COLUMNS(*)) FROM {converted.subquery}")
        return table

    found, paths = [], []
    for batch in batches.values():
        try:
            own = declared.own_rows([batch])
        except EtlError as error:
            refuse(batch.path, error)
        else:
            found += own or []
            paths += [batch.path] if own is None else []
    found += tables.read_each(paths, scratch, tables.names(columns), typed, spelling, refuse)
    if reasons:
        raise BadFiles(reasons)
    names = _names(batches, scratch)
    return [_named(table, names) for table in _fewer(found, scratch)]


def _fewer(found: list[tables.FileRows], scratch: Path) -> list[tables.FileRows]:
    """Files whose spelling was inferred are typed apart, and no query can hold a thousand."""
    if len(found) <= _MOST_TABLES:
        return found
    layouts: dict[object, list[tables.FileRows]] = defaultdict(list)
    for table in found:
        layouts[table.source_columns, *table.columns.items()].append(table)
    with duck.connect(scratch, shared=True) as db:

        def one_scan(selects: Iterable[str]) -> str:
            paths = []
            for sql in selects:
                paths.append(path := new_file(scratch))
                db.execute(
                    f"COPY (\n{parquet_types.exact(db, sql)}\n) TO {duck.literal(str(path))}"
                )
            return f"SELECT * FROM {duck.parquet(*paths)}"

        return [
            replace(
                alike[0],
                count=sum(table.count for table in alike),
                size=sum(table.size for table in alike),
                relation=one_scan(table.traced for table in alike),
                source=one_scan(table.source for table in alike),
            )
            for alike in layouts.values()
        ]


def _no_rows(columns: Declaration, more: Collection[str], scratch: Path) -> tables.FileRows:
    """Until a file comes, the table has the declared columns, and `more` as text."""
    text = {name: "VARCHAR" for name in (*more, COLUMN) if name not in columns}
    return tables.read([], scratch).typed({**columns, **text})


def _names(batches: Mapping[str, Batch], scratch: Path) -> Rows:
    import pyarrow

    names = [batch.source_file for batch in batches.values()]
    schema = pyarrow.schema({"_file": pyarrow.string(), COLUMN: pyarrow.string()})
    return Rows.arrow(pyarrow.table([list(batches), names], schema=schema), scratch)


def _named(table: tables.FileRows, names: Rows) -> tables.FileRows:
    """A file's own column of that name stays, under another."""
    own = {name: unused(name, [*table.columns, COLUMN]) for name in table.columns if name == COLUMN}
    rename = "".join(f" RENAME ({COLUMN} AS {new})" for new in own.values())
    relation = f"""
        SELECT r.*{rename}, n.{COLUMN} FROM (\n{table.relation}\n) r
        JOIN {names.subquery} n ON n._file = r._file"""
    columns = {own.get(name, name): kind for name, kind in table.columns.items()}
    return replace(table, columns={**columns, COLUMN: "VARCHAR"}, relation=relation)
