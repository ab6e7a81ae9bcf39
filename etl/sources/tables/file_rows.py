"""Rows that were read from files. Each knows its file, its row number and its fault, if any."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.rows import Rows
from etl.sources.tables import casts
from etl.sources.tables.columns import Declaration, declared, key, snake_names
from etl.sources.tables.spelling import READING_OPTIONS, Spelling


@dataclass(frozen=True, kw_only=True)
class FileRows(Rows):
    """What `tables.read()` gives. Used as plain rows, they raise at the first row with a fault."""

    sql: str = field(init=False)
    # The file, for messages.
    name: str
    count: int
    # A SELECT of the rows with their present types, and with `_file`, `_row` and `_fault`.
    relation: str
    # The same as they were read, for the quarantine.
    source: str
    source_columns: tuple[str, ...]
    scratch: Path
    is_json: bool = False
    # Roughly, the bytes of its values.
    size: int = 0
    # Whether a decimal mark or an order of day and month was inferred from the values.
    is_spelling_inferred: bool = False
    # Whether the format has real numbers, as JSON and xlsx do. Their text has a decimal point.
    has_native_numbers: bool = False
    # The options that the files were read with.
    spelling: Spelling | None = None
    # A lower and an upper bound of a column's values, as text, where the file has statistics.
    bounds: Mapping[str, tuple[str | None, str | None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        fault = "'In ' || _file || ', row ' || _row || ': ' || _fault"
        names = self._names.removesuffix(", ") or "NULL"
        sql = f"""
            SELECT {names} FROM (\n{self.relation}\n)
            WHERE CASE WHEN _fault IS NULL THEN true ELSE error({fault}) END"""
        object.__setattr__(self, "sql", sql)

    @classmethod
    def as_read(
        cls,
        name: str,
        columns: Mapping[str, str],
        count: int,
        sql: str,
        scratch: Path,
        **more: Any,
    ) -> Self:
        """Rows that are not typed yet. `sql` gives the columns and the reader's own."""
        return cls(
            name=name,
            columns=dict(columns),
            count=count,
            relation=sql,
            source=sql,
            source_columns=tuple(columns),
            scratch=scratch,
            **more,
        )

    @property
    def traced(self) -> str:
        """A SELECT of the columns, `_file`, `_row` and `_fault`. It reads only files."""
        return f"SELECT {self._names}_file, _row, _fault FROM (\n{self.relation}\n)"

    @property
    def good(self) -> str:
        """A SELECT of the rows with no fault."""
        return f"SELECT {self._names}_file, _row FROM (\n{self.relation}\n) WHERE _fault IS NULL"

    def originals(self, places: str) -> str:
        """A SELECT of the rows at the `_file` and `_row` of `places`, as JSON in `original`."""
        return f"""
            SELECT _file, _row, CASE
                WHEN _text IS NULL THEN {as_json(self.source_columns)}
                ELSE {as_json(("_text",))}
            END AS original
            FROM (\n{self.source}\n) t SEMI JOIN {places} USING (_file, _row)
        """

    def find(self, *names: str) -> str | None:
        """This table's name for the first of these columns that it has, however it is written."""
        for name in names:
            if name in self.columns:
                return name
            found = [column for column in self.columns if key(column) == key(name)]
            found = [column for column in found if column.lower() == name.lower()] or found
            if len(found) > 1:
                raise EtlError(
                    f"Both {found[0]!r} and {found[1]!r} in {self.name} could be the column "
                    f"{name}. Rename one."
                )
            if found:
                return found[0]
        return None

    def typed(
        self, columns: Declaration, spelling: Spelling | None = None, *, others: bool = True
    ) -> Self:
        """The rows with the declared names and types. A value that does not fit gives a fault.

        With `others`, the undeclared columns follow, under snake_case names.
        """
        wanted = declared(columns)
        found = {name: self.find(name, *column.aliases) for name, column in wanted.items()}
        self.require([name for name in wanted if wanted[name].required and not found[name]])
        places = enumerate(self.columns if others else (), 1)
        rest = {column: place for place, column in places if column not in found.values()}
        kept = {name: column for column, name in snake_names(rest, wanted).items()}
        types, relation, inferred = casts.apply(
            self, wanted, found, kept, self._spelling_for_types(spelling)
        )
        types |= {name: self.columns[column] for name, column in kept.items()}
        return replace(
            self, columns=types, relation=relation, is_spelling_inferred=inferred, bounds={}
        )

    def require(self, missing: list[str]) -> None:
        """Raise if there are `missing` columns, and list the ones that the file has."""
        # JSON with no rows has no names either.
        if missing and (self.columns or self.count):
            has = ", ".join(list(self.columns)[:40]) or "none"
            found = f"Its columns are: {has[:800]}."
            if len(self.columns) == 1 and "," in has:
                found += " Each row is one quoted field: split it (in Excel, Text to Columns)."
            elif self.spelling and self.spelling.header is False:
                found += " To name them, list their names: etl.Spelling(header=[...])."
            raise EtlError(f"{self.name} has no column {', '.join(missing)}. {found}")

    def _spelling_for_types(self, spelling: Spelling | None) -> Spelling:
        """The given spelling, or else the one used for reading. Raises if the two conflict."""
        if not (spelling and self.spelling):
            return spelling or self.spelling or Spelling()
        for option in READING_OPTIONS:
            default = Spelling.model_fields[option].default
            if getattr(spelling, option) not in (default, getattr(self.spelling, option)):
                raise EtlError(
                    f"{self.name} has been read already, without the option {option}. "
                    "Give the spelling to tables.read()."
                )
        return spelling

    @property
    def _names(self) -> str:
        return "".join(f"{duck.name(column)}, " for column in self.columns)


def as_json(columns: tuple[str, ...], table: str = "t") -> str:
    """SQL for a JSON object of these columns. All are text, as JSON has no NaN or dates."""
    members = (f"{duck.literal(name)}, {table}.{duck.name(name)}::VARCHAR" for name in columns)
    return f"json_object({', '.join(members)})::VARCHAR"
