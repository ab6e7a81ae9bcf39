"""Works out what new rows do to a table, from a load's checks, key and `newest_by`.

Applying batches in several steps gives the same table as applying them all at once. Where the rows
that a table holds are not enough to make sure of that, `MustRebuild` is raised.

Within this module, rows are passed as SELECTs. The table's rows are those that it *holds*.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows
from etl.sources.tables import DELETED
from etl.stage.checked import CheckedTask
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.loads import history, versions
from etl.warehouse.loads.change_checks import ChangeChecks
from etl.warehouse.loads.rules import Change, MustRebuild, NewRows, Rules
from etl.warehouse.portable import portable
from etl.warehouse.schema import Schema, match_columns
from etl.warehouse.table import Table

_TIMES = ("DATE", "TIMESTAMP")


def work_out(
    task: CheckedTask, table: Table, new: NewRows, rules: Rules, follows: Receipt | None
) -> Change:
    """Check the rows and write the quarantine. The table keeps its rows if this load `follows`."""
    with duck.connect(task.scratch, shared=True) as db:
        return _Calculation(db, task, table, new, rules, follows).change()


class _Calculation:
    def __init__(
        self,
        db: duck.Connection,
        task: CheckedTask,
        table: Table,
        new: NewRows,
        rules: Rules,
        follows: Receipt | None,
    ) -> None:
        self._db, self._task, self._table = db, task, table
        self._new, self._rules, self._follows = new, rules, follows
        self._history_columns = history.COLUMNS if new.history else {}
        self._held_columns = self._columns_held()
        self._columns = self._columns_afterwards()
        self._key, self._newest_by = self._key_and_version_column()
        parts = map(self._without_deletions, new.parts)
        self._checks = ChangeChecks(
            db, task, table, new, rules, follows, parts, self._columns, self._key
        )

    def change(self) -> Change:
        good, read = self._good_versions()
        held = deletions = None
        if self._key:
            held = self._held_rows(good)
            deletions = self._deletions(good, held)
        # Checks are about the current rows, whether or not the table keeps the others.
        newest, losers = self._newest_versions(good, held and self._current(held), deletions)
        winners = self._checks.without_repeats(newest, losers, self._has_current_rows)
        facts = self._checks.run(good, winners, losers, read=read, deleted=self._count_deletions())

        rows, removed, table_key, current = winners, losers, list(self._rules.key), None
        if self._new.history:
            timeline = history.Timeline(
                self._db,
                self._new.history,
                self._new.files,
                self._columns,
                self._key,
                self._newest_by,
            )
            rows = timeline.rows(self._copy(timeline.periods(good, deletions, held)), good, held)
            if winners != newest:
                rows = timeline.without_current_rows(rows, newest, winners)
            removed, current = held, self._current_contents(winners, losers)
            table_key.append(history.VALID_FROM)
        written, taken_out = self._difference(rows, removed)
        files = self._new.files
        return Change(
            table=self._table,
            follows=self._follows,
            rows=written,
            removed=taken_out,
            facts=facts,
            key=self._key,
            table_key=table_key,
            winners=Rows(winners),
            losers=Rows(losers) if losers else None,
            is_snapshot=not self._key and bool(files) and files[-1] in self._new.complete,
            current=current,
        )

    def _difference(self, rows: str, removed: str | None) -> tuple[Rows, Rows | None]:
        """The rows to write and those to take out, in the table's columns."""
        names = duck.names(self._columns | self._history_columns)
        rows = f"SELECT {names} FROM ({rows})"
        if not removed:
            # They are picked from files that this load has written, so a copy would save little.
            return Rows(rows, is_stored=True), None
        if self._held_columns == self._columns:
            # A row that comes again unchanged leaves the table, and so its digest, as they are.
            removed = f"SELECT {names} FROM ({removed})"
            rows, removed = f"({rows}) EXCEPT ({removed})", f"({removed}) EXCEPT ({rows})"
        return Rows(rows), Rows(removed)

    # The columns

    def _columns_held(self) -> Schema:
        """The table's columns, without those of its partition and of its history."""
        columns: Schema = self._follows.stored["columns"] if self._follows else {}
        others = {*self._table.values, *self._history_columns}
        return {name: kind for name, kind in columns.items() if name not in others}

    def _columns_afterwards(self) -> Schema:
        """The table's columns, then any that are new."""
        held = self._held_columns
        _require_comparable([held, *(part.columns for part in self._new.parts)], self._table)
        found = portable(Rows(self._union(lambda part: part.traced, held)), self._db).columns
        if any(found.get(name) != kind for name, kind in held.items()):
            raise MustRebuild
        others = {"_file", "_row", "_fault", DELETED, *self._table.values}
        if not (columns := {name: kind for name, kind in found.items() if name not in others}):
            raise EtlError(
                f"There is no row for {self._table} yet, and so no columns. Declare them."
            )
        return columns

    def _key_and_version_column(self) -> tuple[list[str], str | None]:
        """The key and `newest_by`, in the letter case of the rows' columns."""
        rules, subject = self._rules, f"the rows for {self._table.name}"
        # A partition's own columns are the same in each of its rows.
        own_key = [name for name in rules.key if name not in self._table.values]
        key = match_columns(own_key, self._columns, subject)
        newest_by = rules.newest_by and match_columns([rules.newest_by], self._columns, subject)[0]
        if rules.key and not key:
            raise EtlError(
                f"The primary_key of {self._table} needs a column that is not the partition's."
            )
        return key, newest_by

    def _union(self, select: Callable[[tables.FileRows], str], columns: Schema) -> str:
        """What `select` gives of each part of the new rows, in types that a warehouse stores."""
        blank = "".join(f"NULL::{kind} AS {duck.name(name)}, " for name, kind in columns.items())
        parts = (portable(Rows(select(part)), self._db, guard=False) for part in self._new.parts)
        first = f"SELECT {blank}'' AS _file, 0::BIGINT AS _row WHERE false"
        return " UNION ALL BY NAME ".join([first, *(part.subquery for part in parts)])

    # Deletions

    def _is_deletion(self, part: tables.FileRows) -> str:
        """SQL that is true for a row that deletes its key."""
        if DELETED not in part.columns:
            return "false"
        if not self._key:
            raise EtlError(
                f"{part.name} marks rows as {DELETED}, and {self._task.task_family} has no "
                "primary_key to find them by. Give it one."
            )
        # A deletion with no key is left among the rows, to be quarantined.
        known = (f"{duck.name(name)} IS NOT NULL" for name in self._key)
        has_key = set(map(str.lower, self._key)) <= set(map(str.lower, part.columns))
        return " AND ".join([f"{DELETED} IS TRUE", *known]) if has_key else "false"

    def _without_deletions(self, part: tables.FileRows) -> tables.FileRows:
        rows = f"SELECT * FROM (\n{part.relation}\n) WHERE NOT ({self._is_deletion(part)})"
        return replace(part, relation=rows)

    def _marked_deletions(self, columns: str) -> list[str]:
        """For each part that can have deletions, a SELECT of these columns of them."""
        return [
            f"SELECT {columns} FROM ({part.traced}) WHERE {self._is_deletion(part)}"
            for part in self._new.parts
            if DELETED in part.columns
        ]

    def _count_deletions(self) -> int:
        counts = self._marked_deletions("count(*)")
        return sum(self._db.execute(count).fetchall()[0][0] for count in counts)

    def _deletions(self, good: str, held: str | None) -> str | None:
        """The keys that are marked as deleted, or that a complete batch lacks."""
        files = self._new.files
        # A complete batch can only delete versions that came before it.
        complete = [
            arrival
            for arrival, file in enumerate(files, 1)
            if file in self._new.complete and (self._follows or arrival > 1)
        ]
        if not (complete or self._marked_deletions("1")):
            return None
        version = duck.name(self._newest_by) if self._newest_by else "0"
        every_row = f"""
            SELECT {duck.names(self._key)}, {version} AS _version, _file, _row, _is_deletion
            FROM ({self._with_deletions_marked()})"""
        mentions = self._copy(versions.with_arrival(every_row, files))
        return versions.deletions(good, held, mentions, complete, self._key)

    def _with_deletions_marked(self) -> str:
        """Every new row, good or bad, with `_is_deletion`."""

        def marked(part: tables.FileRows) -> str:
            return f"SELECT *, {self._is_deletion(part)} AS _is_deletion FROM ({part.traced})"

        return self._union(marked, self._columns)

    # Each key's newest version

    def _good_versions(self) -> tuple[str, int]:
        """The rows that pass the quarantining checks of single rows, and how many were read."""
        checker = self._checks.checker
        unreadable = checker.quarantine_faults()
        rows = self._union(lambda part: self._without_deletions(part).good, self._columns)
        good = f"SELECT {duck.names(self._columns)}, _file, _row FROM ({rows})"
        if self._new.are_stored:
            good = f"SELECT *, _row AS _n FROM ({good})"
        else:
            good = checker.numbered(good)
        good, count = self._checks.without_bad_rows(good)
        return versions.with_arrival(good, self._new.files), count + unreadable

    def _held_rows(self, good: str) -> str | None:
        """The table's rows whose keys the new rows may change, in the columns it will have."""
        if not self._follows:
            return None
        wanted = None
        if not self._new.complete:
            keys = duck.names(self._key)
            wanted = f"SELECT {keys} FROM ({good})"
            if self._marked_deletions("1"):
                deleted = f"SELECT {keys} FROM ({self._with_deletions_marked()}) WHERE _is_deletion"
                wanted += f" UNION ALL {deleted}"
        has = self._held_columns | self._history_columns
        picks = (
            f"{duck.name(name) if name in has else 'NULL'}::{kind} AS {duck.name(name)}"
            for name, kind in (self._columns | self._history_columns).items()
        )
        return f"SELECT {', '.join(picks)} FROM ({self._matching(wanted)})"

    def _newest_versions(
        self, good: str, held: str | None, deletions: str | None
    ) -> tuple[str, str | None]:
        """The new rows that are their key's newest, and the table's rows that no longer are."""
        if not self._key:
            return good, None
        live = versions.not_deleted(good, held, deletions, self._key, self._newest_by)
        if self._new.batches is not None:
            every_version = Rows(versions.with_values(live, good, held, self._key))
            if combined := self._rules.combine_versions(every_version, self._new.batches):
                return self._copy(combined.sql), held
        if not (held or deletions or self._has_rows(versions.repeated(good, self._key))):
            return good, None
        newest = self._copy(versions.newest(live, self._key))
        keys = duck.names(self._key)
        winners = f"FROM ({good}) SEMI JOIN (FROM ({newest}) WHERE _arrival > 0) USING (_n)"
        losers = f"FROM ({held}) ANTI JOIN (FROM ({newest}) WHERE _arrival = 0) USING ({keys})"
        return winners, held and losers

    def _current(self, held: str) -> str:
        """Of a table that keeps history, only the rows that are valid now."""
        if not self._new.history:
            return held
        return f"SELECT * EXCLUDE (valid_from, valid_to) FROM ({held}) WHERE valid_to IS NULL"

    def _current_contents(self, rows: str, removed: str | None) -> ContentSummary:
        """The counts of the current rows afterwards, for the shrink guard. It needs no checksum."""
        before = ContentSummary.current_in(self._follows.stored) if self._follows else None
        after = (before or ContentSummary()).plus(
            ContentSummary.of(self._db, f"({rows})", self._columns)
        )
        if removed:
            after = after.plus(ContentSummary.of(self._db, f"({removed})", self._columns), -1)
        return ContentSummary(after.rows, filled=after.filled)

    # Reading and copying

    def _matching(self, keys: str | None) -> str:
        """The table's rows that have these values, or all of them."""
        table, scratch = self._table, self._task.scratch
        wanted = Rows(keys).stored(self._db, scratch) if keys else None
        if wanted and not set(self._db.sql(wanted.sql).columns) <= self._held_columns.keys():
            raise MustRebuild
        return table.warehouse.matching(table.name, wanted, scratch, table.values).sql

    def _has_current_rows(self, values: str, removed: str | None) -> bool:
        """Whether a current row of the table has one of these values, and is not `removed`."""
        rows = self._current(self._matching(values))
        if removed:
            rows = f"FROM ({rows}) ANTI JOIN ({removed}) USING ({duck.names(self._key)})"
        return self._has_rows(f"{rows} LIMIT 1")

    def _has_rows(self, select: str) -> bool:
        return bool(self._db.execute(select).fetchall())

    def _copy(self, rows: str) -> str:
        return Rows(rows).stored(self._db, self._task.scratch).sql


def _require_comparable(layouts: Sequence[Mapping[str, str]], table: Table) -> None:
    """Raise if a column has both times and numbers, since no type but text holds both."""
    seen: dict[str, str] = {}
    for name, kind in (column for layout in layouts for column in layout.items()):
        other = kind if kind == "VARCHAR" else seen.setdefault(name.lower(), kind)
        if kind.startswith(_TIMES) != other.startswith(_TIMES):
            raise EtlError(
                f"The column {name} of {table} is {other} in some batches and {kind} in others. "
                f'Declare its type, as in columns = {{"{name}": "VARCHAR"}}.'
            )
