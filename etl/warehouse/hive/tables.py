"""What the metastore and the upload folder together say of one of etl's Hive tables."""

import re
from collections.abc import Callable, Mapping, Sequence

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.warehouse.base import parse_receipt
from etl.warehouse.hive.session import HiveSession
from etl.warehouse.hive.table_folder import TableFolder
from etl.warehouse.prepared_load import columns_of, list_their_columns
from etl.warehouse.schema import Schema
from etl.warehouse.table_mark import TableMark

# A location that ends in a table's name and a version.
_VERSION = re.compile(r".*/(\w+)/([0-9a-f]{12}-[0-9a-f]{16})/?")

Partition = Mapping[str, object]
# Returns the folder of a table.
Folders = Callable[[str], TableFolder]


def version(session: HiveSession, table: str, partition: Partition) -> str | None:
    """The version that a table or partition points to. None if it points elsewhere."""
    found = session.describe(table, partition)
    match = found and _VERSION.fullmatch(found.location)
    return match[2] if match and match[1] == table else None


def receipt(
    session: HiveSession, folders: Folders, table: str, partition: Partition
) -> Receipt | None:
    current = version(session, table, partition)
    text = folders(table).receipt(current) if current else None
    return parse_receipt(text, table) if text else None


def last_receipts(
    session: HiveSession, folders: Folders, table: str, wanted: Sequence[Partition]
) -> list[Receipt]:
    """The receipts of the `wanted` partitions, including voided ones."""
    versions = [version(session, table, partition) for partition in wanted]
    texts = [folders(table).last_receipt(each) for each in versions if each]
    parsed = (parse_receipt(text, table) for text in texts if text)
    return [each for each in parsed if each]


def partitions(session: HiveSession, table: str) -> Sequence[Partition]:
    """The partitions of one of etl's tables. An unpartitioned table has one, with no values."""
    # A query may name a table of another database, with a dot.
    found = session.describe(table, {}) if re.fullmatch(r"[a-z]\w*", table) else None
    mark = TableMark.read(table, found.comment) if found else None
    if not mark:
        return []
    return session.partitions(table) if mark.partitioned_by else [{}]


def claim(session: HiveSession, table: str) -> tuple[TableMark | None, Schema]:
    """The mark and columns of a table that is about to change. Raises if it is not etl's."""
    found = session.describe(table, {})
    return (TableMark.claim(table, {table: found.comment}), found.columns) if found else (None, {})


def schedule_removal(
    session: HiveSession, folders: Folders, table: str, replaced: Sequence[Partition]
) -> None:
    """Note that the present versions of the `replaced` partitions can be removed later."""
    for partition in replaced:
        if current := version(session, table, partition):
            folders(table).schedule_removal(current, partition)


def needs_new_table(session: HiveSession, folders: Folders, table: str, schema: Schema) -> bool:
    """Whether an unpartitioned load of these columns has to replace the table with a new one.

    Adding columns at the end is all that can be done in place: Spark cannot drop or retype one.
    Raises if the new table would lose a column that a user added.
    """
    mark, columns = claim(session, table)
    if not mark:
        return False
    if not mark.partitioned_by and _starts_with(schema, columns):
        return False
    theirs = user_columns(session, folders, table, schema)
    ours = {column: kind for column, kind in columns.items() if column not in theirs}
    if not mark.partitioned_by and _starts_with(schema, ours):
        return False
    refuse_losing(table, theirs)
    return True


def user_columns(session: HiveSession, folders: Folders, table: str, incoming: Schema) -> list[str]:
    """The table's columns that no load of etl's wrote, and that the new rows lack too."""
    receipts = last_receipts(session, folders, table, partitions(session, table))
    if not list_their_columns(receipts):
        return []
    ours = columns_of(receipts) | {column.lower() for column in incoming}
    _, columns = claim(session, table)
    return [column for column in columns if column.lower() not in ours]


def refuse_losing(table: str, theirs: Sequence[str]) -> None:
    if theirs:
        raise EtlError(
            f"The columns of {table} have changed, so Hive needs a new table, which would lose "
            f"the column {theirs[0]} that etl did not load. Nothing was changed. Add that column "
            f"to the new rows, or drop {table} and fill it again with `etl verify --repair`."
        )


def _starts_with(schema: Schema, columns: Schema) -> bool:
    return list(schema.items())[: len(columns)] == list(columns.items())
