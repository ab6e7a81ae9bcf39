"""Adds a user's file to the raw layer: API JSON, API CSV, or the portal's export."""

import re
from pathlib import Path

import etl
from etl import duck
from etl.sfgov import batches, checks, columns
from etl.sfgov.portal import ROW_ID, UPDATED_AT
from etl.sfgov.settings import Dataset, SfgovSettings
from etl.sfgov.state import Shape, State
from etl.sources import tables
from etl.sources.tables.columns import key as folded
from etl.sources.tables.columns import unused
from etl.stage import guard_shrinkage

# The export's own spelling, which settles 01/02/2024 in a file too small to show it.
_US_TIME = r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d [AP]M"
# What a spreadsheet saves in place of a number of twelve digits or more.
_ROUNDED = r"\d[.,]\d+E\+\d\d"


def add(task: etl.Task, name: str, path: Path) -> None:
    dataset, raw = SfgovSettings.load().dataset(name), task.output()
    last = State.latest(raw, dataset)
    state, content = last.following(), etl.file_digest(path)
    task.record(position=state.position.model_dump(mode="json"))
    key = state.shape.key(dataset)
    is_known = content in last.imported_digests if key else content == last.whole
    if is_known and not task.is_forced:
        etl.log.info("          %s has been imported before", path.name)
        return

    labels = _labels(dataset, state.shape, key)
    table = tables.read(path, task.scratch, [name for pair in labels.items() for name in pair])
    headers = _headers(table, labels)
    _require_kinship(table, headers, labels, name, key)
    state.fields = [field for field in headers if not field.startswith(":")]
    state.imported, state.from_json, state.rows = path.name, table.is_json, table.rows
    if sorted(state.fields) not in state.shape.layouts:
        state.shape.layouts.append(sorted(state.fields))
    if key:
        state.imported_digests.append(content)
    else:
        state.whole = content
        if last.whole:
            guard_shrinkage(task, last.rows, state.rows, at_most=dataset.max_shrink)

    values = "".join(f"{duck.name(h)}::VARCHAR AS {duck.name(f)}, " for f, h in headers.items())
    rows = f"SELECT {values}_row, {_fault(table)} AS _fault, _text FROM ({table.source})"
    text = batches.Text.of(path.name, rows, state, task.scratch)
    with duck.connect(task.scratch) as db:
        _require_whole_keys(db, text, key)
        columns.learn(db, text.sql, state.fields, state.shape, dataset)
        plan = columns.plan(name, dataset, state.shape)
        dates = (text.field(p.field) for p in plan.columns.values() if p.type == "TIMESTAMP")
        spelled = " OR ".join(f"regexp_full_match({date}, '{_US_TIME}')" for date in dates)
        found = db.execute(f"SELECT 1 FROM ({text.sql}) WHERE {spelled or 'false'} LIMIT 1")
        state.us_dates = bool(found.fetchall())
    checks.admit(task, text, plan, dataset)
    batches.add(raw, text)
    task.record(rows_read=state.rows, imported=path.name)


def _fault(table: tables.Table) -> str:
    """SQL for a row's fault. A count of the rows, in a row of its own, would pass for a key."""
    if table.is_json or len(table.columns) < 3:
        return "_fault"
    first, *rest = (f"{duck.name(column)}::VARCHAR" for column in table.columns)
    is_count = f"{first} = '{table.rows - 1}' AND coalesce({', '.join(rest)}) IS NULL"
    return f"if({is_count}, 'it is a count of the rows', _fault)"


def _require_whole_keys(db: duck.Connection, text: batches.Text, key: list[str]) -> None:
    """Rounded keys would merge rows that have nothing to do with each other."""
    for field in key:
        value = text.field(field)
        rounded = f"SELECT _row, {value} FROM ({text.sql}) WHERE {value} SIMILAR TO '{_ROUNDED}'"
        if found := db.execute(f"{rounded} LIMIT 1").fetchone():
            raise etl.EtlError(
                f"In {text.name}, the key {field} is {found[1]} in row {found[0]:,}: a spreadsheet "
                "has rounded it. Import the file as it was downloaded, or open that column as text."
            )


def _labels(dataset: Dataset, shape: Shape, key: list[str]) -> dict[str, str]:
    """Every field that is known, with its display name."""
    named = filter(None, [*key, dataset.updated, dataset.window, *dataset.types])
    from_portal = {field: known.label or field for field, known in shape.fields.items()}
    labels = {field: field for field in named} | from_portal
    return labels | dataset.labels


def _headers(table: tables.Table, labels: dict[str, str]) -> dict[str, str]:
    """Each field with its name in the file. A column of no known field becomes a new one."""
    ours = [h for h in table.columns if not h.startswith(":")]
    fields: dict[str, str] = {h: h for h in (ROW_ID, UPDATED_AT) if h in table.columns}
    # Field names come before display names: one field's label may be another's name.
    for names in ({f: f for f in labels}, labels):
        for field, wanted in names.items():
            free = [h for h in ours if h not in fields and folded(h) == folded(wanted)]
            if free and field not in fields.values():
                fields[wanted if wanted in free else free[0]] = field
    for place, header in enumerate(ours, 1):
        if header not in fields:
            plain = header if re.fullmatch(r"[a-z0-9_]+", header) else tables.snake_case(header)
            fields[header] = unused(
                plain or f"column_{place}", [*fields.values(), *batches.RESERVED]
            )
    return {fields[header]: header for header in table.columns if header in fields}


def _require_kinship(
    table: tables.Table, headers: dict[str, str], labels: dict[str, str], name: str, key: list[str]
) -> None:
    if not table.rows:
        raise etl.EtlError(f"{table.name} has no rows, so nothing was imported.")
    has = f"Its columns are: {', '.join(table.columns)[:600]}."
    for field in key:
        if field not in headers:
            label = f" (or {labels[field]})" if labels[field] != field else ""
            raise etl.EtlError(
                f"{table.name} has no column {field}{label}, the key of {name}. {has}"
            )
    is_error_reply = "message" in headers and bool({"error", "error_code"} & headers.keys())
    is_stranger = labels and 2 * len(labels.keys() & headers) < min(len(labels), len(headers))
    if not key and (is_stranger or (is_error_reply and table.rows == 1)):
        raise etl.EtlError(f"{table.name} does not look like {name}, which it would replace. {has}")
