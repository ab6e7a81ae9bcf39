"""The Tables page: any table's rows, columns, checks, neighbours, partitions and quarantine."""

import functools
import json
from pathlib import Path

import pandas as pd
import pyarrow
import streamlit as st

from etl.core import duck
from etl.core.settings import data_dir
from etl.dashboard import charts, choices, layout, partition_grid, run_parts
from etl.dashboard.reading import Frames, Reader, Shared, Tables
from etl.operate import checks, dependencies, partition_states, quarantined, stored, tables
from etl.operate.checks import CheckResult
from etl.operate.dependencies import Graph, Neighbours, Output, family
from etl.operate.partition_states import Partition
from etl.operate.quarantined import Quarantine
from etl.operate.status import ago
from etl.operate.tables import StoredTable
from etl.warehouse.base import Warehouse

MOST_ROWS = 100
MOST_QUARANTINED_ROWS = 1000
# How many of a table's quarantine files are read for one view.
MOST_FILES = 50
MOST_CELL_CHARS = 2000


def prepare() -> None:
    """Fill the caches before the first view. In a large data folder that takes seconds."""
    for warehouse in stored.warehouses().values():
        _tables(warehouse).prepare()
    quarantined.quarantine_among(_files(data_dir()).snapshot().value)


@functools.cache
def _tables(warehouse: Warehouse) -> Shared[list[StoredTable]]:
    return Shared(lambda: tables.tables_in(warehouse))


@functools.cache
def _files(folder: Path) -> Shared[list[Output]]:
    return Shared(dependencies.file_outputs)


def draw() -> None:
    layout.heading("Tables", "Times are in UTC.")
    found: dict[str, StoredTable] = {}
    # Notices come and go in here, so that what follows keeps its place.
    with st.container():
        for place, warehouse in stored.warehouses().items():
            with layout.section():
                for table in layout.frames(_tables(warehouse)):
                    found[f"{table.name} in {place}" if table.name in found else table.name] = table
    if not found:
        layout.no_data("etl run PIPELINE")
    elif name := choices.optional("Table", "table", found, "All tables"):
        loads = (output for table in found.values() for output in table.outputs)
        _table_page(found[name], Graph([*_files(data_dir()).snapshot().value, *loads]))
    else:
        with layout.panel("All tables", "Click one to open it."):
            _list(found)


def _list(found: dict[str, StoredTable]) -> None:
    def open_clicked() -> None:
        for row, _ in st.session_state["clicked table"].selection.cells:
            st.query_params["table"] = list(found)[row]

    rows = pd.DataFrame(
        {
            "table": name,
            "pipeline": table.pipeline,
            "rows": table.rows,
            "partitions": sum(map(bool, table.receipts)) or None,
            "loaded_at": table.loaded_at and table.loaded_at.replace(tzinfo=None),
            "note": _note(table),
        }
        for name, table in found.items()
    ).astype({"rows": "Int64", "partitions": "Int64"})
    columns = {
        "table": "Table",
        "pipeline": "Pipeline",
        "rows": layout.count("Rows"),
        "partitions": layout.count("Partitions"),
        "loaded_at": st.column_config.DatetimeColumn("Last load", format="YYYY-MM-DD HH:mm"),
        "note": "Note",
    }
    clicking = {"key": "clicked table", "on_select": open_clicked, "selection_mode": "single-cell"}
    layout.table(rows, columns, height=min(38 + 35 * len(rows), 740), placeholder="", **clicking)


def _note(table: StoredTable) -> str:
    if not table.pipeline:
        return "not made by etl"
    if not table.receipts:
        return "has to be loaded again" if table.exists else "lost from the warehouse"
    return ""


def _table_page(table: StoredTable, graph: Graph) -> None:
    upstream = graph.upstream(output.task for output in table.outputs)
    outputs = [graph.outputs[task] for task in upstream if task in graph.outputs]
    # The outputs of one task all have its checks.
    firsts = (own[0] for own in outputs)
    results = checks.summed(r for o in firsts for r in checks.results(family(o.task[1]), o.checks))
    quarantine = quarantined.quarantine_among(output for own in outputs for output in own)
    # Figures, neighbours and checks come from receipts, and a lost table has none.
    is_known = table.exists or bool(table.receipts)
    if is_known:
        _figures(table, results, quarantine)
    partitions: list[Partition] = []
    with st.container(), layout.section():
        if table.pipeline and not table.receipts:
            state = _note(table) if table.exists else f"is {_note(table)}"
            layout.warning(f"{table.name} {state}. Run:")
            layout.command("etl verify --repair")
        found = partition_states.partitions_of(
            table, partition_states.unresolved_failures(upstream)
        )
        partitions = found.each
        if any(each.name for each in partitions):
            with layout.panel("Partitions"):
                partition_grid.show(table, found)
        else:
            partition_grid.last_failure(partitions)
    if not is_known:
        return

    left, right = st.columns(2)
    with left, layout.panel("Before", "the tasks that make it, and the tables that they read"):
        before = graph.before(table.name, upstream)
        _neighbours(Neighbours(before.tasks[::-1], before.tables), "No load of it is on record.")
    with right, layout.panel("After", "the tasks that use it, and the tables that they make"):
        _neighbours(graph.after(table.name), "No task has used it.")
    rows = st.container()
    columns, right = st.columns(2)
    with right, layout.panel("Checks", "as of the last load"):
        if results:
            run_parts.checks(results)
        else:
            st.text("It has none.")
    if quarantine.rows or quarantine.problems:
        with layout.panel("Quarantined rows", f"up to {MOST_QUARANTINED_ROWS:,}"):
            _quarantined(quarantine)
    # These two come last, since they may have to wait for a load.
    if table.exists:
        with rows, layout.panel("Rows", f"up to {MOST_ROWS}, in no order"):
            _rows(table, [each for each in partitions if each.key is not None])
        with columns, layout.panel("Columns"):
            _columns(table)


def _figures(table: StoredTable, results: list[CheckResult], quarantine: Quarantine) -> None:
    passed = sum(result.passed for result in results)
    at = table.loaded_at
    loaded = (f"{at:%F}", f"at {at:%R}, {ago(at)}") if at else ("n/a", "")
    layout.tiles(
        layout.tile("Rows", "n/a" if table.rows is None else f"{table.rows:,}", _note(table)),
        layout.tile("Last load", *loaded),
        layout.tile(
            "Checks passed",
            f"{passed} of {len(results)}" if results else "n/a",
            color=charts.AMBER if passed < len(results) else "inherit",
        ),
        layout.tile(
            "Quarantined",
            f"{quarantine.rows:,}",
            "without the damaged files" if quarantine.problems else "",
        ),
    )


def _neighbours(found: Neighbours, if_none: str) -> None:
    st.text(", ".join(found.tasks) or if_none)
    with layout.row():
        for name in found.tables:
            layout.link(name, "tables", table=name)


def _quarantined(quarantine: Quarantine) -> None:
    for problem in quarantine.problems[:10]:
        layout.fault(problem)
    if files := quarantine.files:
        with layout.row():
            if len(files) > 1:
                by_task = {file.task: file for file in files}
                latest = "All" if len(files) <= MOST_FILES else f"The latest {MOST_FILES}"
                task = choices.optional("Task", "task", by_task, latest)
                files = [by_task[task]] if task else files[:MOST_FILES]
            counts = quarantined.reasons(files, MOST_QUARANTINED_ROWS)
            names = {reason: f"{reason} ({count:,})" for reason, count in counts.items()}
            reason = choices.optional("Reason", "reason", names, name=names.__getitem__)
        layout.table(_as_text(quarantined.first_rows(files, MOST_QUARANTINED_ROWS, reason)))
    layout.command("etl sql --quarantine")


def _rows(table: StoredTable, held: list[Partition]) -> None:
    if not held:
        # It may be a view that takes minutes, for which a load would have to wait.
        st.text("Rows are shown only for what etl has loaded. To see some, run:")
        select = f"SELECT * FROM {duck.name(table.name)} LIMIT {MOST_ROWS}"
        layout.command(["etl", "sql", select, "--pipeline", table.warehouse.pipeline or ""])
        return
    keys = {each.name: each.key for each in sorted(held, key=lambda p: p.period, reverse=True)}
    key = keys[choices.one("Partition", "partition", keys) if held[0].name else ""]
    layout.table(layout.frames(_reader(table.warehouse, table.name, key))["rows"])


def _columns(table: StoredTable) -> None:
    rows = layout.frames(_reader(table.warehouse, table.name, None))["columns"]
    rows = rows.assign(nulls=rows["column"].map(table.nulls()).astype("Int64"))
    columns = {"column": "Column", "type": "Type", "nulls": layout.count("Nulls")}
    layout.table(rows, columns, placeholder="")


@functools.lru_cache(maxsize=32)
def _reader(warehouse: Warehouse, name: str, partition_key: str | None) -> Reader:
    """Return a reader of a partition's first rows, or with no key of the table's columns."""

    def read(_: Tables) -> Frames:
        if partition_key is None:
            types = warehouse.columns(name).items()
            return {"columns": pd.DataFrame(types, columns=["column", "type"])}
        partition = json.loads(partition_key or "{}")
        return {"rows": _as_text(tables.first_rows(warehouse, name, partition, MOST_ROWS))}

    return Reader(warehouse.pipeline or "", read)


def _as_text(rows: pyarrow.Table) -> pd.DataFrame:
    """Convert every cell to text. A browser would round long numbers, and shift times."""

    def texts(column: pyarrow.ChunkedArray) -> list[str | None]:
        try:
            values = column.cast(pyarrow.string()).to_pylist()
        # Bytes that are not text.
        except pyarrow.ArrowException:
            values = [None if value is None else str(value) for value in column.to_pylist()]
        if pyarrow.types.is_temporal(column.type):
            values = [text and text.replace(".000000", "") for text in values]
        return [text and _shortened(text) for text in values]

    rows = tables.readable(rows)
    return pd.DataFrame({name: texts(rows[name]) for name in rows.column_names}, dtype="string")


def _shortened(text: str) -> str:
    return text if len(text) <= MOST_CELL_CHARS else f"{text[:MOST_CELL_CHARS]}…"
