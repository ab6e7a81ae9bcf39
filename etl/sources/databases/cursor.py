"""A declared cursor column: how far it has got, and from where the next run reads."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta

from etl.core import duck, run
from etl.core.errors import EtlError
from etl.sources.databases.snapshot import SourceColumn

_NUMBERS = ("SMALLINT", "INTEGER", "BIGINT", "DECIMAL(20,0)")
_TIMES = ("DATE", "TIMESTAMP")
_DEFAULT_NUMBER_OVERLAP = 1000
_DEFAULT_TIME_OVERLAP = timedelta(minutes=15)


@dataclass(frozen=True)
class Cursor:
    column: SourceColumn
    overlap: timedelta | int

    @classmethod
    def of(
        cls, column: SourceColumn, overlap: timedelta | int | None, *, times_are_text: bool
    ) -> "Cursor":
        is_time = column.type in _TIMES or (times_are_text and column.type == "VARCHAR")
        if not (is_time or column.type in _NUMBERS):
            raise EtlError(
                f"The cursor {column.name} has to be a time, a date or a whole number, and it is "
                f"read as {column.type}. Choose another column, or none."
            )
        default = _DEFAULT_TIME_OVERLAP if is_time else _DEFAULT_NUMBER_OVERLAP
        overlap = default if overlap is None else overlap
        if type(overlap) is not type(default) or overlap != abs(overlap):
            kind = "a timedelta" if is_time else "a whole number"
            raise EtlError(f"The overlap for {column.name} has to be {kind}, and not negative.")
        return cls(column, overlap)

    def reached(self, db: duck.Connection, rows: str, name: str) -> int | str | None:
        """Return the greatest value in the column `name` of the rows."""
        if isinstance(self.overlap, int):
            greatest = f"max(TRY_CAST({duck.name(name)} AS HUGEINT))"
        else:
            # One row that is dated in the future must not hide all changes until then.
            value, now = f"TRY_CAST({duck.name(name)} AS TIMESTAMP)", run.started()
            is_past = f"{value} BETWEEN '1000-01-01' AND {duck.literal(now)}::TIMESTAMP"
            greatest = f"(max({value}) FILTER ({is_past}))::TEXT"
        found: int | str | None = db.execute(f"SELECT {greatest} FROM ({rows})").fetchall()[0][0]
        return found

    def start(self, reached: int | str) -> int | date:
        """Return the least value that the next run asks for."""
        if isinstance(self.overlap, int):
            return int(reached) - self.overlap
        start = datetime.fromisoformat(str(reached)) - self.overlap
        return start.date() if self.column.type == "DATE" else start
