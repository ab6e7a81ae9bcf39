"""JSON documents whose rows are a list somewhere within them, as in `{"data": [...]}`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import columns, json_numbers

# Such a document is parsed whole.
MAX_DOCUMENT_BYTES = 128 << 20


def unwrap(db: duck.Connection, data: Path, records: str, file: str, *, every: bool) -> None:
    """Replace each document in the file with the items of its list, one to a line."""
    import duckdb

    steps = (f"[{step}]" if step.isdigit() else f".{json.dumps(step, ensure_ascii=False)}"
             for step in records.split("."))  # fmt: skip
    path = "$" + "".join(steps)
    size = min(data.stat().st_size + 1, MAX_DOCUMENT_BYTES)
    lines = data.with_suffix(".lines")
    try:
        db.execute(f"""
            COPY (
                SELECT unnest(
                    CASE WHEN json_type(json, {duck.literal(path)}) = 'ARRAY' THEN json_extract(
                        {json_numbers.quoted("json", every=every)}, {duck.literal(f"{path}[*]")}
                    ) ELSE error('no such list') END
                )
                FROM read_json_objects({duck.files(data)}, hive_partitioning = false,
                    format = 'unstructured', maximum_object_size = {size})
            ) TO {duck.literal(str(lines))} (FORMAT csv, HEADER false, QUOTE '', ESCAPE '')
        """)
    except duckdb.InvalidInputException as error:
        if "no such list" in str(error):
            with data.open(encoding="utf-8") as content:
                raise EtlError(
                    f'{file} has a document with no list at records="{records}". '
                    f"The file begins: {' '.join(content.read(200).split())}"
                ) from None
        if "maximum_object_size" in str(error):
            raise EtlError(
                f"{file} has a JSON document of more than {MAX_DOCUMENT_BYTES >> 20} MiB, which "
                "is the limit. Save its rows as an array, or one to a line."
            ) from None
        raise
    lines.replace(data)


def require_rows(start: str, expect: Sequence[str], file: str) -> None:
    """Raise if the text is one document that would load as a single row and may hold many."""
    try:
        document = json.loads(start)
    except (ValueError, RecursionError):
        return
    if isinstance(document, list):
        # The World Bank's replies are a page's description followed by its rows.
        if len(document) != 2 or list(map(type, document)) != [dict, list]:
            return
        document = {"1": document[1]}
    wanted = set(map(columns.key, expect))

    def matches(row: object) -> int:
        return len(wanted.intersection(map(columns.key, row))) if isinstance(row, dict) else 0

    own = matches(document)
    lists = [
        (matches(items and items[0]), len(items), path)
        for path, items in _lists(document, "")
        if not items or isinstance(items[0], dict | list)
    ]
    one_row = 'If the document is one row, state etl.Spelling(records="").'
    if lists and (best := max(lists))[0] >= own:
        raise EtlError(
            f"{file} is one JSON document, with a list at {best[2]}. If that list has the rows, "
            f'state etl.Spelling(records="{best[2]}"). {one_row}'
        )
    if len(document) > 1 and all(isinstance(value, dict | list) for value in document.values()):
        raise EtlError(
            f"{file} is one JSON document, whose members may be columns or rows. Save it as a "
            f'list of objects (in pandas, orient="records"). {one_row}'
        )


def _lists(document: dict[str, Any], above: str) -> Iterator[tuple[str, list[Any]]]:
    for name, value in document.items():
        if isinstance(value, list):
            yield above + name, value
        elif isinstance(value, dict) and above.count(".") < 64:
            yield from _lists(value, f"{above}{name}.")
