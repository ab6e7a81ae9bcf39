"""The text by which etl knows its own tables.

Each database keeps it in a place that goes with the table, into a dump too.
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
        """None for a user's table, also a copy of one of ours that took the mark along."""
        try:
            table_id, spelled = _MARK.findall(text)[0]
            about = json.loads(spelled)
            require_format(about["format"], FORMAT, f"The table {table}")
            return (
                cls(table, about["partitioned_by"], table_id) if about["table"] == table else None
            )
        except (LookupError, ValueError, TypeError):
            return None

    @staticmethod
    def removed_from(comment: str) -> str:
        """What a user has written in a table's comment, where release 0.1.0 kept the mark."""
        return _MARK.sub("", comment).strip()

    @classmethod
    def claim(cls, table: str, texts: Mapping[str, str]) -> Self | None:
        """The mark of a table that is about to change. None if there is no such table."""
        if table not in texts:
            return None
        if mark := cls.read(table, texts[table]):
            return mark
        raise EtlError(
            f"The warehouse has a table {table} that etl did not create, or whose mark was "
            "removed. It was left alone. Rename or drop it, or use another database."
        )

    def require_partitioning(self, columns: Collection[str]) -> None:
        """Partitions by different columns could overlap, and void each other's receipts unseen."""
        if set(columns) != set(self.partitioned_by):
            raise EtlError(
                f"{self.table} is partitioned by {', '.join(self.partitioned_by) or 'nothing'}, "
                f"and this load by {', '.join(columns) or 'nothing'}. Load another table, or drop "
                f"{self.table} and load all that it should hold again."
            )
