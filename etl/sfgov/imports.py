"""Adds a user's file to the raw layer: API JSON, API CSV, or the portal's export."""

import re
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.sfgov import batches, checks, columns, inference, pandas_csv
from etl.sfgov.batches import TextRows
from etl.sfgov.portal import ROW_ID, UPDATED_AT
from etl.sfgov.settings import Dataset, SfgovSettings
from etl.sfgov.state import Shape, State
from etl.sources import tables
from etl.stage import guard_shrinkage

# How the portal's export writes a time. It shows that 01/02/2024 has the month first.
_US_TIME = r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d [AP]M"
# What a spreadsheet saves in place of a number of twelve digits or more.
_ROUNDED = r"\d[.,]\d+E\+\d\d"


def import_file(task: etl.Task, name: str, path: Path) -> dict[str, Any]:
    """Add the file as a batch, unless it was imported before. Return the facts for the receipt."""
    dataset, raw = SfgovSettings.load().dataset(name), task.output()
    last = State.latest(raw)
    state, content = last.for_next_batch(), etl.file_digest(path)
    facts = {"position": state.position.model_dump(mode="json")}
    key = state.shape.key(dataset)
    is_known = content in last.imported_digests if key else content == last.whole
    if is_known and not task.is_forced:
        etl.log.info("          %s has been imported before", path.name)
        return facts

    labels = _labels(dataset, state.shape, key)
    expected = [name for pair in labels.items() for name in pair]
    table = tables.read(path, task.scratch, expected, dataset.spelling)
    with duck.connect(task.scratch) as db:
        index = [name for name in pandas_csv.index_columns(db, table) if name not in labels]
        headers = _headers([name for name in table.columns if name not in index], labels)
        _require_same_dataset(table, headers, labels, name, key)
        state.fields = [field for field in headers if not field.startswith(":")]
        state.imported, state.rows = path.name, table.count
        state.from_json, state.has_native_numbers = table.is_json, table.has_native_numbers
        if sorted(state.fields) not in state.shape.layouts:
            state.shape.layouts.append(sorted(state.fields))
        if key:
            state.imported_digests.append(content)
        else:
            state.whole = content
            if last.whole:
                guard_shrinkage(task, last.rows, state.rows, at_most=dataset.max_shrink)

        text = TextRows.of(path.name, _as_text(db, table, headers), state, task.scratch)
        _require_unrounded_keys(db, text, key)
        state.shape = inference.shape_after(db, text, raw, dataset)
        schema = columns.schema_of(name, dataset, state.shape)
        state.us_dates = _has_us_dates(db, text, schema)
    checks.require_good_batch(task, text, schema, dataset)
    batches.add(raw, text)
    return {**facts, "rows_read": state.rows, "imported": path.name}


def _as_text(db: duck.Connection, table: tables.FileRows, headers: dict[str, str]) -> str:
    """Return a SELECT of the file's values under their field names, with nested values as JSON."""
    nested, values = pandas_csv.nested_columns(db, table), ""
    for field, header in headers.items():
        value = f"file.{duck.name(header)}::VARCHAR"
        value = pandas_csv.as_json(value) if header in nested else value
        values += f"{value} AS {duck.name(field)}, "
    rows = etl.Rows(f"SELECT {values}_row, _fault, _text FROM ({table.source}) file")
    # Several passes follow, and each would convert the values again.
    return (rows.stored(db, table.scratch) if nested else rows).sql


def _has_us_dates(db: duck.Connection, text: TextRows, schema: columns.Schema) -> bool:
    dates = (text.field(c.field) for c in schema.columns.values() if c.type == "TIMESTAMP")
    spelled = " OR ".join(f"regexp_full_match({date}, '{_US_TIME}')" for date in dates)
    found = db.execute(f"SELECT 1 FROM ({text.sql}) WHERE {spelled or 'false'} LIMIT 1")
    return bool(found.fetchall())


def _require_unrounded_keys(db: duck.Connection, text: TextRows, key: list[str]) -> None:
    """Refuse keys that a spreadsheet has rounded, since they would merge unrelated rows."""
    for field in key:
        value = text.field(field)
        rounded = f"SELECT _row, {value} FROM ({text.sql}) WHERE {value} SIMILAR TO '{_ROUNDED}'"
        if found := db.execute(f"{rounded} LIMIT 1").fetchone():
            raise etl.EtlError(
                f"In {text.name}, the key {field} is {found[1]} in row {found[0]:,}: a spreadsheet "
                "has rounded it. Import the file as it was downloaded, or open that column as text."
            )


def _labels(dataset: Dataset, shape: Shape, key: list[str]) -> dict[str, str]:
    """Return the display name of every known field."""
    named = filter(None, [*key, dataset.updated, dataset.window, *dataset.types])
    from_portal = {field: known.label or field for field, known in shape.fields.items()}
    labels = {field: field for field in named} | from_portal
    return labels | dataset.labels


def _headers(in_file: list[str], labels: dict[str, str]) -> dict[str, str]:
    """Return each field's header in the file. An unknown header becomes a new field."""
    ours = [h for h in in_file if not h.startswith(":")]
    fields: dict[str, str] = {h: h for h in (ROW_ID, UPDATED_AT) if h in in_file}
    # Field names come before display names: one field's label may be another's name.
    for names in ({f: f for f in labels}, labels):
        for field, wanted in names.items():
            free = [h for h in ours if h not in fields and tables.key(h) == tables.key(wanted)]
            if free and field not in fields.values():
                fields[wanted if wanted in free else free[0]] = field
    for place, header in enumerate(ours, 1):
        if header not in fields:
            plain = header if re.fullmatch(r"[a-z0-9_]+", header) else tables.snake_case(header)
            fields[header] = tables.unused(
                plain or f"column_{place}", [*fields.values(), *batches.RESERVED]
            )
    return {fields[header]: header for header in in_file if header in fields}


def _require_same_dataset(
    table: tables.FileRows,
    headers: dict[str, str],
    labels: dict[str, str],
    name: str,
    key: list[str],
) -> None:
    """Refuse a file that is empty, lacks the key, or would replace an unrelated table."""
    if not table.count:
        raise etl.EtlError(f"{table.name} has no rows, so nothing was imported.")
    has = f"Its columns are: {', '.join(table.columns)[:600]}."
    for field in key:
        if field not in headers:
            label = f" (or {labels[field]})" if labels[field] != field else ""
            raise etl.EtlError(
                f"{table.name} has no column {field}{label}, the key of {name}. {has}"
            )
    is_error_reply = "message" in headers and bool({"error", "error_code"} & headers.keys())
    is_unrelated = labels and 2 * len(labels.keys() & headers) < min(len(labels), len(headers))
    if not key and (is_unrelated or (is_error_reply and table.count == 1)):
        raise etl.EtlError(f"{table.name} does not look like {name}, which it would replace. {has}")
