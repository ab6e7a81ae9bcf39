"""The mark: a text stored with each table that etl creates, by which etl recognises it.

Each database keeps it in a comment or a constraint, so that it survives a dump and restore.
"""

import json
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from etl.core.errors import EtlError
from etl.core.receipt import require_format

FORMAT = 1

_MARK = re.compile(r"etl:([0-9a-f]{32}) (\{.*?\})")


@dataclass(frozen=True)
class TableMark:
    """A table that is dropped and created again has a new id, which voids the old receipts."""

    table: str
    partitioned_by: list[str]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        about = {"format": FORMAT, "table": self.table, "partitioned_by": self.partitioned_by}
        return f"etl:{self.id} {json.dumps(about)}"

    @classmethod
    def read(cls, table: str, text: str) -> Self | None:
        """The mark in `text`. None for a user's table, including a copy of one of etl's."""
        try:
            table_id, details = _MARK.findall(text)[0]
            about = json.loads(details)
            require_format(about["format"], FORMAT, f"The table {table}")
            if about["table"] != table:
                return None
            return cls(table, about["partitioned_by"], table_id)
        except (LookupError, ValueError, TypeError):
            return None

    @staticmethod
    def removed_from(comment: str) -> str:
        """A table's comment without the mark, which release 0.1.0 kept there."""
        return _MARK.sub("", comment).strip()

    @classmethod
    def claim(cls, table: str, texts: Mapping[str, str]) -> Self | None:
        """The mark of a table that is about to change, or None if the table does not exist.

        Raises if the table is not etl's. `texts` is the result of `Session.marks()`.
        """
        if table not in texts:
            return None
        if mark := cls.read(table, texts[table]):
            return mark
        raise EtlError(
            f"The warehouse has a table {table} that etl did not create, or whose mark was "
            "removed. It was left alone. Rename or drop it, or use another database."
        )

    def require_partitioning(self, columns: Collection[str]) -> None:
        """Raise unless the table is partitioned by these columns.

        Partitions by different columns could overlap, and so overwrite each other's rows.
        """
        if set(columns) != set(self.partitioned_by):
            raise EtlError(
                f"{self.table} is partitioned by {', '.join(self.partitioned_by) or 'nothing'}, "
                f"and this load by {', '.join(columns) or 'nothing'}. Load another table, or drop "
                f"{self.table} and load all that it should hold again."
            )
