"""Decides how each column of text is spelled, from all of its values."""

from dataclasses import dataclass
from typing import Any, TypeVar

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import spelling
from etl.sources.tables.spelling import Mark, Order, Spelling, matches

# Values against the rest of their column are typing errors up to this share. More is a mixture.
_STRAYS = 0.05
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class _Seen:
    """How many values of some kind a column has, and the first of them."""

    count: int
    value: str | None
    row: int | None

    def __str__(self) -> str:
        return f"{self.value!r} in row {self.row:,}"


@dataclass(frozen=True)
class Survey:
    db: duck.Connection
    # A SELECT of the columns in question, and `_row`.
    rows: str
    file: str
    stated: Spelling
    # Gets the columns that might be read in another way beside other rows.
    inferred: set[str]

    def text(self, column: str) -> str:
        """SQL for a column's tidied text, NULL if it stands for no value."""
        blanks = ", ".join(map(duck.literal, ("", *self.stated.nulls)))
        return spelling.let("t", spelling.tidy(column), f"if(t IN ({blanks}), NULL, t)")

    def any(self, conditions: list[str]) -> list[bool]:
        """Whether some row meets each condition, found in one pass."""
        tests = [f"bool_or({condition})" for condition in conditions]
        return [*map(bool, self._row(tests, f"({self.rows})"))] if tests else []

    def plain(self, patterns: dict[str, str]) -> set[str]:
        """The columns whose every value fits its pattern."""
        odd = self.any([f"NOT {self.fits(column, p)}" for column, p in patterns.items()])
        return {column for column, is_odd in zip(patterns, odd, strict=True) if not is_odd}

    def fits(self, column: str, pattern: str) -> str:
        if not self.stated.nulls:
            return matches(column, pattern)
        return f"({matches(column, pattern)} AND {column} NOT IN {duck.literal(self.stated.nulls)})"

    def marks(
        self, labels: dict[str, str], plain: set[str], *, are_native: bool
    ) -> dict[str, Mark]:
        """The decimal mark of each column. One that does not show it follows the others.

        If some numbers `are_native` to the format, 1.234 may be one, whatever the text shows.
        """
        if self.stated.decimal:
            return dict.fromkeys(labels, self.stated.decimal)
        shown: dict[str, Mark] = {}
        unsure: dict[str, _Seen] = {}
        has_native_point = False
        for column, label in labels.items():
            if column in plain and self._shows_point(column):
                shown[column] = "."
                continue
            point, comma = spelling.is_number("v", "."), spelling.is_number("v", ",")
            points, commas, either, either_with_point, grouped = self._count(
                column,
                f"{point} AND NOT {comma}",
                f"{comma} AND NOT {point}",
                f"{point} AND {comma} AND regexp_matches(v, '[.,]')",
                f"{point} AND {comma} AND contains(v, '.')",
                f"{point} <> {comma} AND regexp_matches(v, '[.,].*[.,]')",
            )
            votes: dict[Mark, _Seen] = {".": points, ",": commas}
            if commas.count or either.count > either_with_point.count:
                self.inferred.add(column)
            mark = self._winner(label, votes, "decimal marks")
            # One mistyped 1,46 must not turn a column of 1.459 into thousands.
            thousands = either_with_point.count
            thousands = either.count - thousands if mark == "." else thousands
            if are_native and either_with_point.count and mark != ".":
                has_native_point = True
                unsure[column] = either_with_point
                if mark:
                    shown[column] = mark
            elif mark and (grouped.count or votes[mark].count > _STRAYS * thousands):
                shown[column] = mark
            elif either.count:
                unsure[column] = either
        of_file: set[Mark] = {*shown.values()}
        if has_native_point or (are_native and not of_file):
            of_file.add(".")
        shown |= self._following(
            of_file,
            unsure,
            labels,
            "that has decimals or thousands. Write the numbers without a thousands separator and "
            'with 2 or 4 decimals, or state the spelling: decimal="." or ",".',
        )
        return {column: shown.get(column, ".") for column in labels}

    def require_one_currency(self, column: str, label: str) -> None:
        symbol = f"nullif(regexp_extract({column}, '{spelling.CURRENCY}'), '')"
        low, high = self._row([f"min({symbol})", f"max({symbol})"], f"({self.rows})")
        if low != high:
            raise EtlError(
                f"In {self.file}, {label} mixes {low} and {high}. Give the currency its own column."
            )

    def orders(self, labels: dict[str, str], usually: dict[str, str]) -> dict[str, Order | None]:
        """Whether each column has the day or the month first. One that does not show it follows."""
        shown: dict[str, Order] = {}
        unsure: dict[str, _Seen] = {}
        for column, label in labels.items():
            order, either = self._order(column, label, usually.get(column))
            if order:
                shown[column] = order
            elif either.count:
                unsure[column] = either
        shown |= self._following(
            {*shown.values()},
            unsure,
            labels,
            "the day or the month comes first. Write the dates as YYYY-MM-DD, or state "
            'the spelling: dates="dmy" or "mdy".',
        )
        # Where no value differs between the readings, as 01/01/2024 does not, either will do.
        return {column: shown.get(column, "mdy") for column in labels}

    def _following(
        self, of_file: set[_Choice], unsure: dict[str, _Seen], labels: dict[str, str], doubt: str
    ) -> dict[str, _Choice]:
        """The file's spelling for the columns that show none. Raises unless it has just one."""
        if not unsure:
            return {}
        if len(of_file) != 1:
            column, seen = next(iter(unsure.items()))
            raise EtlError(
                f"In {self.file}, {labels[column]} is {seen}, and no other value shows "
                f"whether {doubt}"
            )
        [choice] = of_file
        return dict.fromkeys(unsure, choice)

    def _order(self, column: str, label: str, usually: str | None) -> tuple[Order | None, _Seen]:
        first_year = self.stated.first_year
        # Without their times, millions of values are a few hundred.
        days = rf"regexp_replace({column}, '[T ,]+(at )?\d\d?:.*', '')"
        short, numeric, filled = self._count(
            column, spelling.needs_century("v"), spelling.needs_order("v"), "v <> ''", by=days
        )
        if not first_year and short.count > _STRAYS * filled.count:
            raise EtlError(
                f"In {self.file}, {label} is {short}, and its century is not written. Write years "
                "with four digits, or state the earliest that they may be: first_year=1950."
            )
        if self.stated.dates or not numeric.count:
            return self.stated.dates, numeric
        self.inferred.add(column)
        readings = {order: spelling.moment("v", order, first_year) for order in ("mdy", "dmy")}
        likely = {o: spelling.let("value", o, usually or "false") for o in readings}
        by_month, by_day, either, likely_months, likely_days = self._count(
            column,
            "mdy IS NOT NULL AND dmy IS NULL",
            "dmy IS NOT NULL AND mdy IS NULL",
            "mdy <> dmy",
            f"mdy <> dmy AND {likely['mdy']}",
            f"mdy <> dmy AND {likely['dmy']}",
            by=days,
            also="".join(f", {sql} AS {order}" for order, sql in readings.items()),
        )
        votes: dict[Order, _Seen] = {"mdy": by_month, "dmy": by_day}
        if order := self._winner(label, votes, "orders of day and month"):
            return order, either
        if (
            max(likely_months.count, likely_days.count)
            > either.count / 2
            > min(likely_months.count, likely_days.count)
        ):
            return "mdy" if likely_months.count > likely_days.count else "dmy", either
        return None, either

    def first(self, column: str) -> str:
        found = self.db.execute(f"SELECT {column} FROM ({self.rows}) WHERE {column} <> '' LIMIT 1")
        return next((value for (value,) in found.fetchall()), "")

    def _winner(self, label: str, votes: dict[_Choice, _Seen], what: str) -> _Choice | None:
        (_, few), (choice, many) = sorted(votes.items(), key=lambda vote: vote[1].count)
        if few.count > _STRAYS * many.count:
            raise EtlError(
                f"In {self.file}, {label} mixes {what}: it is {many} and {few}. "
                "Write them all one way."
            )
        return choice if many.count else None

    def _shows_point(self, column: str) -> bool:
        """A plain column mostly shows its point within a few rows."""
        sure = matches(column, r"-?(0\.\d+|\d{4,}\.\d+|\d+\.(\d\d?|\d{4,}))")
        return bool(self.db.execute(f"FROM ({self.rows}) WHERE {sure} LIMIT 1").fetchall())

    def _count(self, column: str, *kinds: str, by: str = "", also: str = "") -> list[_Seen]:
        """The values `v` of each kind. Each distinct value, or part of one, is looked at once."""
        distinct = f"""
            SELECT {self.text("part")} AS v, * FROM (
                SELECT {by or column} AS part, count(*) AS n, min(_row) AS first
                FROM ({self.rows}) GROUP BY part
            )"""
        flags = ", ".join(f"{kind} AS is_{number}" for number, kind in enumerate(kinds))
        measures = [
            f"{measure} FILTER (is_{number})"
            for number in range(len(kinds))
            for measure in ("sum(n)", "arg_min(v, first)", "min(first)")
        ]
        found = self._row(measures, f"(SELECT *, {flags} FROM (SELECT *{also} FROM ({distinct})))")
        return [_Seen(found[at] or 0, *found[at + 1 : at + 3]) for at in range(0, len(found), 3)]

    def _row(self, measures: list[str], rows: str) -> Any:
        return self.db.execute(f"SELECT {', '.join(measures)} FROM {rows}").fetchone()
