"""The layout of an API's batches, which its fetch writes and its load reads.

Each is a Parquet file with a record's JSON in `_record`. If the source has a key, its columns are
there too, as text, and so is `_deleted`. A deletion has no record.
"""

import itertools
from collections.abc import Sequence

from etl.core import duck
from etl.sources.tables.columns import DELETED, snake_case
from etl.sources.tables.reading import label
from etl.storage.batches import Batch

RECORD = "_record"
# In a batch's cursor: the records' fields that make up the key.
KEY_FIELDS = "record_key"
PARENT = "_parent_"


def are_records(batches: Sequence[Batch]) -> bool:
    """Whether these batches were stored by an `ApiFetch`."""
    return bool(batches) and all(KEY_FIELDS in batch.cursor for batch in batches)


def key_fields(batch: Batch) -> list[str]:
    return list(batch.cursor[KEY_FIELDS])


def column_name(field: str) -> str:
    """Return a field's column name. Only a parent's key keeps its leading underscore."""
    return field if field.startswith(PARENT) else snake_case(field)


def parent_column(column: str) -> str:
    """Return the name of a parent's key column in its child table."""
    return PARENT + column.lstrip("_")


def pointer(field: str, *, nested: bool = False) -> str:
    """Return a SQL literal of the JSON pointer to a field, or to a dotted path if `nested`."""
    escaped = field.replace("~", "~0").replace("/", "~1")
    return duck.literal("/" + (escaped.replace(".", "/") if nested else escaped))


def rows(batches: Sequence[Batch]) -> str:
    """A SELECT of `_record`, `_deleted`, `_file` and `_row`. A deletion's record is its key."""
    nothing = (
        f"SELECT NULL::TEXT AS {RECORD}, false AS {DELETED}, '' AS _file, 0::BIGINT AS _row "
        "WHERE false"
    )
    selects = [_rows(list(alike)) for _, alike in itertools.groupby(batches, key_fields)]
    return " UNION ALL ".join(selects or [nothing])


def _rows(batches: list[Batch]) -> str:
    record, is_deleted = RECORD, "false"
    if key := key_fields(batches[0]):
        members = (f"{duck.literal(field)}, {duck.name(column_name(field))}" for field in key)
        record = f"coalesce({RECORD}, json_object({', '.join(members)})::TEXT)"
        is_deleted = DELETED
    files = duck.literal([label(batch.path) for batch in batches])
    return f"""
        SELECT {record} AS {RECORD}, {is_deleted} AS {DELETED},
            {files}[file_index::BIGINT + 1] AS _file, file_row_number + 1 AS _row
        FROM {duck.parquet(*(batch.path for batch in batches), by_name=False)}"""
