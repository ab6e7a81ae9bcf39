"""Loads batches that are the files of a folder, and leaves out each file that is bad."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from etl.core import duck, memory, parquet_types
from etl.core.errors import EtlError, one_line
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows, new_file
from etl.sources.tables.columns import Declaration, unused
from etl.stage.checked import CheckedTask
from etl.storage import disk
from etl.storage.batches import Batch, Batches
from etl.warehouse.loads import changes, reading
from etl.warehouse.loads.file_selection import BadFiles, Selection
from etl.warehouse.loads.history import History
from etl.warehouse.loads.rules import Change, MustRebuild, NewRows, Rules
from etl.warehouse.portable import portable
from etl.warehouse.table import Table

COLUMN = "source_file"
_MOST_PARTS = 8
_CORRECTED = (
    "%s has changed, which corrects the past in %s. To keep a file's earlier rows as past "
    "versions, deliver each under a new name."
)
_WITHDRAWN = (
    "left out  %s, which was refused and then removed. To try it again, put it back in the "
    "folder. The raw layer has it as %s"
)


def work_out(
    task: CheckedTask,
    table: Table,
    sources: Sequence[Batches],
    rules: Rules,
    follows: Receipt | None,
) -> Change:
    """As `changes.work_out()`. Its facts have the bad files, under `refused`."""
    if follows and not follows.stored["rows"]:
        # An empty table's columns may be placeholders, from before any file had come.
        raise MustRebuild
    selection = Selection(sources, table, is_whole=not follows)
    key = [name for name in rules.key if name not in table.values]
    # A row that comes again in another file is no new version.
    history = History(selection.first_received(), [COLUMN]) if rules.keep_history else None

    def attempt() -> Change:
        chosen, checks = selection.chosen(), rules.checks
        typed = _read(chosen, rules, key, task.scratch)
        if not typed and follows:
            typed = [_no_rows({}, (), task.scratch)]
        elif not typed:
            named = [*key, *filter(None, [rules.newest_by])]
            typed = [_no_rows(rules.columns, named, task.scratch)]
            checks = [check for check in checks if check.test_counts]
        batches = list(chosen.values())
        new = NewRows(typed, list(chosen), batches, check_files=selection.check, history=history)
        return changes.work_out(task, table, new, replace(rules, checks=checks), follows)

    for batch in [] if follows else selection.withdrawn:
        log.info(_WITHDRAWN, one_line(batch.source_file or ""), disk.shown(batch.path))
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
    batches: Mapping[str, Batch], rules: Rules, key: Collection[str], scratch: Path
) -> list[tables.FileRows]:
    """Each file as it would be typed by itself, with its name in a column. Raises BadFiles."""
    columns = {name: column for name, column in rules.columns.items() if name != COLUMN}
    spelling = rules.spelling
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
            # Raises for a type, or a value of these two types, that no warehouse can store.
            converted = portable(Rows(table.traced), db, guard=False)
            if any(kind.endswith(("_NS", "HUGEINT")) for kind in table.columns.values()):
                db.execute(f"SELECT count(COLUMNS(*)) FROM {converted.subquery}")
        return table

    found, paths = [], []
    for batch in batches.values():
        try:
            own = reading.through_hook([batch], rules, scratch)
        except EtlError as error:
            refuse(batch.path, error)
        else:
            found += own or []
            paths += [batch.path] if own is None else []
    found += tables.read_each(paths, scratch, tables.names(columns), typed, spelling, refuse)
    if reasons:
        raise BadFiles(reasons)
    names = _file_names(batches, scratch)
    return [_with_file_names(table, names) for table in _combined(found, scratch)]


def _combined(found: list[tables.FileRows], scratch: Path) -> list[tables.FileRows]:
    """Joins parts of the same layout, since no query can name a thousand files typed apart."""
    if len(found) <= _MOST_PARTS:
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


def _file_names(batches: Mapping[str, Batch], scratch: Path) -> Rows:
    import pyarrow

    names = [batch.source_file for batch in batches.values()]
    schema = pyarrow.schema({"_file": pyarrow.string(), COLUMN: pyarrow.string()})
    return Rows.arrow(pyarrow.table([list(batches), names], schema=schema), scratch)


def _with_file_names(table: tables.FileRows, names: Rows) -> tables.FileRows:
    """Adds the column `source_file`. A file's own column of that name gets another."""
    own = {name: unused(name, [*table.columns, COLUMN]) for name in table.columns if name == COLUMN}
    rename = "".join(f" RENAME ({COLUMN} AS {new})" for new in own.values())
    relation = f"""
        SELECT r.*{rename}, n.{COLUMN} FROM (\n{table.relation}\n) r
        JOIN {names.subquery} n ON n._file = r._file"""
    columns = {own.get(name, name): kind for name, kind in table.columns.items()}
    return replace(table, columns={**columns, COLUMN: "VARCHAR"}, relation=relation)
