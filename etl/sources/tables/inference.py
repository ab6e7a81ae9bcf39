"""Infers each text column's decimal mark or order of day and month, from all of its values."""

import itertools
from dataclasses import dataclass, field
from typing import Any, TypeVar

from etl.core import duck
from etl.core.errors import EtlError
from etl.sources.tables import text_sql
from etl.sources.tables.spelling import Mark, Order, Spelling
from etl.sources.tables.text_sql import matches

# Up to this share of values in another format count as typing errors. More make the file ambiguous.
_TYPO_SHARE = 0.05
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class _Tally:
    """How many values of some kind a column has, and the first of them."""

    count: int
    value: str | None
    row: int | None

    def __str__(self) -> str:
        return f"{self.value!r} in row {self.row:,}"


@dataclass(frozen=True)
class _Numbers:
    """A column's numbers, by what they show of its decimal mark."""

    # Those that fit only one mark, such as 1.5 or 1,5.
    points: _Tally
    commas: _Tally
    # Those that fit both, such as 1.234 and 1,234, and the ones among them that have a point.
    ambiguous: _Tally
    ambiguous_with_point: _Tally
    # Those with two or more marks, such as 1.234,5.
    grouped: _Tally

    @property
    def ambiguous_with_comma(self) -> int:
        return self.ambiguous.count - self.ambiguous_with_point.count

    def are_convincing(self, mark: Mark) -> bool:
        """Whether enough values show `mark`. One mistyped 1,46 must not make thousands of 1.459."""
        if mark == ".":
            showing, would_be_thousands = self.points.count, self.ambiguous_with_comma
        else:
            showing, would_be_thousands = self.commas.count, self.ambiguous_with_point.count
        return self.grouped.count > 0 or showing > _TYPO_SHARE * would_be_thousands


@dataclass(frozen=True)
class Inference:
    """Queries a file's text columns. `labels` map their names in `rows` to those for messages."""

    db: duck.Connection
    # A SELECT of the columns in question, and `_row`.
    rows: str
    file: str
    spelling: Spelling
    # Collects the columns whose format was inferred, and so could change with other rows.
    inferred: set[str] = field(default_factory=set)

    def text(self, column: str) -> str:
        """SQL for a column's tidied text, NULL if it stands for no value."""
        blanks = ", ".join(map(duck.literal, ("", *self.spelling.nulls)))
        return text_sql.let("t", text_sql.tidy(column), f"if(t IN ({blanks}), NULL, t)")

    def columns_where(self, conditions: dict[str, str]) -> set[str]:
        """The columns for which some row meets their condition, found in one pass."""
        if not conditions:
            return set()
        tests = [f"bool_or({condition})" for condition in conditions.values()]
        return set(itertools.compress(conditions, self._row(tests, f"({self.rows})")))

    def plain(self, patterns: dict[str, str]) -> set[str]:
        """The columns whose every value fits its pattern."""
        misfits = {column: f"NOT {self.fits(column, patterns[column])}" for column in patterns}
        return patterns.keys() - self.columns_where(misfits)

    def fits(self, column: str, pattern: str) -> str:
        """SQL for whether a value fits the pattern, and is not a word for NULL."""
        if not self.spelling.nulls:
            return matches(column, pattern)
        return (
            f"({matches(column, pattern)} AND {column} NOT IN {duck.literal(self.spelling.nulls)})"
        )

    def decimal_marks(
        self, labels: dict[str, str], plain: set[str], *, has_native_numbers: bool
    ) -> dict[str, Mark]:
        """The decimal mark of each column. One whose values do not show it follows the others.

        In JSON and xlsx, 1.234 may be a real number, even beside text with decimal commas.
        """
        if self.spelling.decimal:
            return dict.fromkeys(labels, self.spelling.decimal)
        shown: dict[str, Mark] = {}
        unsure: dict[str, _Tally] = {}
        may_have_native_point = False
        for column, label in labels.items():
            if column in plain and self._shows_point(column):
                shown[column] = "."
                continue
            numbers = self._tally_numbers(column)
            if numbers.commas.count or numbers.ambiguous_with_comma:
                self.inferred.add(column)
            votes: dict[Mark, _Tally] = {".": numbers.points, ",": numbers.commas}
            mark = self._winner(label, votes, "decimal marks")
            if has_native_numbers and numbers.ambiguous_with_point.count and mark != ".":
                may_have_native_point = True
                unsure[column] = numbers.ambiguous_with_point
                if mark:
                    shown[column] = mark
            elif mark and numbers.are_convincing(mark):
                shown[column] = mark
            elif numbers.ambiguous.count:
                unsure[column] = numbers.ambiguous
        in_file: set[Mark] = set(shown.values())
        if may_have_native_point or (has_native_numbers and not in_file):
            in_file.add(".")
        shown |= self._follow_other_columns(
            in_file,
            unsure,
            labels,
            "that has decimals or thousands. Write the numbers without a thousands separator and "
            'with 2 or 4 decimals, or state the spelling: decimal="." or ",".',
        )
        return {column: shown.get(column, ".") for column in labels}

    def _tally_numbers(self, column: str) -> _Numbers:
        point, comma = text_sql.is_number("v", "."), text_sql.is_number("v", ",")
        return _Numbers(
            *self._tally(
                column,
                f"{point} AND NOT {comma}",
                f"{comma} AND NOT {point}",
                f"{point} AND {comma} AND regexp_matches(v, '[.,]')",
                f"{point} AND {comma} AND contains(v, '.')",
                f"{point} <> {comma} AND regexp_matches(v, '[.,].*[.,]')",
            )
        )

    def require_one_currency(self, column: str, label: str) -> None:
        symbol = f"nullif(regexp_extract({column}, '{text_sql.CURRENCY}'), '')"
        low, high = self._row([f"min({symbol})", f"max({symbol})"], f"({self.rows})")
        if low != high:
            raise EtlError(
                f"In {self.file}, {label} mixes {low} and {high}. Give the currency its own column."
            )

    def date_orders(self, labels: dict[str, str], usually: dict[str, str]) -> dict[str, Order]:
        """The order of each column. One whose values do not show it follows the others."""
        shown: dict[str, Order] = {}
        unsure: dict[str, _Tally] = {}
        for column, label in labels.items():
            order, ambiguous = self._order(column, label, usually.get(column))
            if order:
                shown[column] = order
            elif ambiguous.count:
                unsure[column] = ambiguous
        shown |= self._follow_other_columns(
            {*shown.values()},
            unsure,
            labels,
            "the day or the month comes first. Write the dates as YYYY-MM-DD, or state "
            'the spelling: dates="dmy" or "mdy".',
        )
        # Where no value differs between the readings, as 01/01/2024 does not, either will do.
        return {column: shown.get(column, "mdy") for column in labels}

    def _follow_other_columns(
        self, in_file: set[_Choice], unsure: dict[str, _Tally], labels: dict[str, str], doubt: str
    ) -> dict[str, _Choice]:
        """Give the `unsure` columns the format of the others. Raises unless they show just one."""
        if not unsure:
            return {}
        if len(in_file) != 1:
            column, seen = next(iter(unsure.items()))
            raise EtlError(
                f"In {self.file}, {labels[column]} is {seen}, and no other value shows "
                f"whether {doubt}"
            )
        [choice] = in_file
        return dict.fromkeys(unsure, choice)

    def _order(self, column: str, label: str, usually: str | None) -> tuple[Order | None, _Tally]:
        """The order that a column's values show, if any, and the values that fit either order."""
        first_year = self.spelling.first_year
        # Without their times of day, millions of values are only a few hundred distinct ones.
        days = rf"regexp_replace({column}, '[T ,]+(at )?\d\d?:.*', '')"
        short, numeric, filled = self._tally(
            column, text_sql.needs_century("v"), text_sql.needs_order("v"), "v <> ''", by=days
        )
        if not first_year and short.count > _TYPO_SHARE * filled.count:
            raise EtlError(
                f"In {self.file}, {label} is {short}, and its century is not written. Write years "
                "with four digits, or state the earliest that they may be: first_year=1950."
            )
        if self.spelling.dates or not numeric.count:
            return self.spelling.dates, numeric
        self.inferred.add(column)
        readings = {
            "mdy": text_sql.timestamp("v", "mdy", first_year),
            "dmy": text_sql.timestamp("v", "dmy", first_year),
        }
        likely = {o: text_sql.let("value", o, usually or "false") for o in readings}
        by_month, by_day, ambiguous, likely_months, likely_days = self._tally(
            column,
            "mdy IS NOT NULL AND dmy IS NULL",
            "dmy IS NOT NULL AND mdy IS NULL",
            "mdy <> dmy",
            f"mdy <> dmy AND {likely['mdy']}",
            f"mdy <> dmy AND {likely['dmy']}",
            by=days,
            also="".join(f", {sql} AS {order}" for order, sql in readings.items()),
        )
        votes: dict[Order, _Tally] = {"mdy": by_month, "dmy": by_day}
        if order := self._winner(label, votes, "orders of day and month"):
            return order, ambiguous
        # The column's `usually` decides, if most values meet it in one order and not in the other.
        half = ambiguous.count / 2
        if likely_months.count > half > likely_days.count:
            return "mdy", ambiguous
        if likely_days.count > half > likely_months.count:
            return "dmy", ambiguous
        return None, ambiguous

    def example(self, column: str) -> str:
        """The column's first value."""
        found = self.db.execute(f"SELECT {column} FROM ({self.rows}) WHERE {column} <> '' LIMIT 1")
        return next((value for (value,) in found.fetchall()), "")

    def _winner(self, label: str, votes: dict[_Choice, _Tally], what: str) -> _Choice | None:
        """The format that most values show, if any do. Raises if too many show the other."""
        (_, few), (choice, many) = sorted(votes.items(), key=lambda vote: vote[1].count)
        if few.count > _TYPO_SHARE * many.count:
            raise EtlError(
                f"In {self.file}, {label} mixes {what}: it is {many} and {few}. "
                "Write them all one way."
            )
        return choice if many.count else None

    def _shows_point(self, column: str) -> bool:
        """Whether a value can only have a decimal point. This mostly stops after a few rows."""
        sure = matches(column, r"-?(0\.\d+|\d{4,}\.\d+|\d+\.(\d\d?|\d{4,}))")
        return bool(self.db.execute(f"FROM ({self.rows}) WHERE {sure} LIMIT 1").fetchall())

    def _tally(self, column: str, *kinds: str, by: str = "", also: str = "") -> list[_Tally]:
        """Count the values that meet each of `kinds`, which are conditions on a value `v`.

        Each distinct value is tested once. `by` is an expression to test instead of the whole
        value, and `also` adds columns that the conditions may use.
        """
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
        return [_Tally(found[at] or 0, *found[at + 1 : at + 3]) for at in range(0, len(found), 3)]

    def _row(self, measures: list[str], rows: str) -> Any:
        return self.db.execute(f"SELECT {', '.join(measures)} FROM {rows}").fetchone()
