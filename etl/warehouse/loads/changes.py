"""Works out what new rows do to a table, from a load's checks, key and `newest_by`.

Applying batches in several steps gives the same table as applying them all at once. Where the rows
that a table holds are not enough to make sure of that, `MustRebuild` is raised.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etl.core import duck
from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.sources import tables
from etl.sources.rows import Rows
from etl.stage import quarantine
from etl.stage.checked import CheckedTask
from etl.stage.checker import Checker
from etl.stage.checks import Check, Counts, not_null, satisfies
from etl.warehouse import table_checks
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.loads import history, versions
from etl.warehouse.loads.history import History
from etl.warehouse.portable import MAX_KEY_BYTES, portable, storable
from etl.warehouse.schema import Schema, match_columns
from etl.warehouse.table import Table

DELETED = tables.DELETED
_TIMES = ("DATE", "TIMESTAMP")


class MustRebuild(Exception):
    """The new rows cannot be applied to the table as it is. Apply all batches again."""


@dataclass(frozen=True)
class NewRows:
    tables: Sequence[tables.FileRows]
    # Their `_file`s, oldest first.
    files: Sequence[str]
    # Those of them that hold the whole source.
    complete: Collection[str] = ()
    are_batches: bool = False
    # See `LoadTask.combine_versions()`.
    combine_versions: Callable[[Rows], Rows | None] = lambda versions: None
    # Sees the good versions, the rows to load and their columns, in place of the check of batches.
    screen: Callable[[Checker, str, str, Schema], None] | None = None
    # Whether they are one Parquet file with nothing to cast, which is as quick to read as a copy.
    are_stored: bool = False
    # Given if the table keeps a row for each version.
    history: History | None = None


@dataclass(frozen=True)
class Rules:
    checks: Sequence[Check]
    key: Sequence[str] = ()
    newest_by: str | None = None


@dataclass(frozen=True)
class Change:
    rows: Rows
    # The table's rows that they replace, and those that were deleted.
    removed: Rows | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    key: Sequence[str] = ()
    # With the rows that came again as they were: the new rows that win, with their `_file` and
    # `_row`, and the table's rows that lose.
    winners: Rows | None = None
    losers: Rows | None = None
    # If the table keeps history: a summary of its current rows afterwards.
    current: ContentSummary | None = None


def work_out(
    task: CheckedTask, table: Table, new: NewRows, rules: Rules, follows: Receipt | None
) -> Change:
    """Check the rows and write the quarantine. The table keeps its rows if this load `follows`."""
    with duck.connect(task.scratch, shared=True) as db:
        return _Load(db, task, table, new, rules, follows).change()


class _Load:
    def __init__(
        self,
        db: duck.Connection,
        task: CheckedTask,
        table: Table,
        new: NewRows,
        rules: Rules,
        follows: Receipt | None,
    ) -> None:
        self._db, self._task, self._table, self._new, self._follows = db, task, table, new, follows
        self._schema = self._new_schema()
        columns = f"the rows for {table.name}"
        # A partition's own columns are the same in each of its rows.
        own_key = [name for name in rules.key if name not in table.values]
        self._key = match_columns(own_key, self._schema, columns)
        self._newest_by = (
            rules.newest_by and match_columns([rules.newest_by], self._schema, columns)[0]
        )
        if rules.key and not own_key:
            raise EtlError(
                f"The primary_key of {table} needs a column that is not the partition's."
            )
        room = MAX_KEY_BYTES - history.KEY_BYTES * bool(new.history)
        checks = [*_key_checks(self._key, self._schema, room), *rules.checks]
        if new.history:
            history.require_free_names(table.name, self._schema)
            # No later version takes the place of one that a warehouse cannot store.
            checks += [check.quarantine() for check in storable(self._schema)]
        self._checker = Checker(db, task, map(self._without_deletions, new.tables), checks)
        self._checker.require_columns(list(self._schema))
        earlier = follows.facts.get("checks", []) if follows else []
        failed_before = {result["check"]: result["failed"] for result in earlier}
        self._failed = Counter({c: failed_before.get(c.name, 0) for c in self._checker.checks})
        # The tables that `references` checks name may have changed since the last load.
        for check in filter(self._is_recounted, self._checker.checks):
            where = "valid_to IS NULL" if new.history else "TRUE"
            self._failed[check] = table_checks.orphans(check, table, db, task.scratch, where)

    def _is_recounted(self, check: Check) -> bool:
        is_held = any(name.lower() in map(str.lower, self._held_schema()) for name in check.columns)
        return bool(check.parent) and check.action != "quarantine" and is_held

    def change(self) -> Change:
        checker = self._checker
        good, read = self._good_versions()
        held, ends = self._held_and_ends(good) if self._key else (None, None)
        # Checks are about the current rows, whether or not the table keeps the others.
        newest, removed = self._newest_versions(good, held and self._current(held), ends)
        rows = self._unique(newest, removed)
        quarantined = checker.gather()
        if self._new.screen:
            self._new.screen(checker, good, rows, self._schema)
        elif quarantined and self._new.are_batches:
            checker.require_mostly_good_files(good)

        whole = [check for check in checker.checks if check.action != "quarantine"]
        added, failed = checker.audit(rows, whole)
        taken_out, no_longer_failed = checker.audit(removed, whole) if removed else (0, {})
        self._failed.update(failed)
        self._failed.subtract(no_longer_failed)
        if any(c.parent and c.action == "fail" and self._failed[c] > failed[c] for c in whole):
            # Only the batches can tell which file and row those came from.
            raise MustRebuild
        totals: Counter[str] = Counter(self._follows.facts.get("totals") if self._follows else None)
        totals.update(rows_read=read, rows_quarantined=quarantined, rows_deleted=self._deletions())
        published = self._follows or self._table.last_receipt()
        counts = Counts(
            self._task,
            staged=(_current_count(self._follows) if self._follows else 0) + added - taken_out,
            quarantined=totals["rows_quarantined"],
            read=totals["rows_read"],
            before=_current_count(published) if published else None,
        )
        results = checker.judge(counts, +self._failed, lambda: rows)
        accumulate = self._follows is not None
        quarantine.write(
            self._db, self._task.quarantine, checker.quarantined, accumulate=accumulate
        )
        facts = {"rows_read": read, "rows_quarantined": quarantined, "checks": results}
        if self._new.history:
            every_version = self._history(self._new.history, good, held, ends)
            change = self._change(self._without_repeats(every_version, newest, rows), held)
            change = replace(change, current=self._current_contents(rows, removed))
        else:
            change = self._change(rows, removed)
        facts["totals"], losers = dict(totals), Rows(removed) if removed else None
        return replace(change, facts=facts, key=self._key, winners=Rows(rows), losers=losers)

    def _change(self, rows: str, removed: str | None) -> Change:
        names = versions.listed(self._schema | self._history_columns())
        rows = f"SELECT {names} FROM ({rows})"
        if removed and self._held_schema() == self._schema:
            # A row that comes again as it is leaves the table, and so its digest, as they are.
            removed = f"SELECT {names} FROM ({removed})"
            rows, removed = f"({rows}) EXCEPT ({removed})", f"({removed}) EXCEPT ({rows})"
        if removed:
            return Change(Rows(rows), Rows(removed))
        # They are picked from files that this load has written, so a copy would save little.
        return Change(Rows(rows, is_stored=True))

    # The columns

    def _held_schema(self) -> Schema:
        columns: Schema = self._follows.stored["columns"] if self._follows else {}
        apart = {*self._table.values, *self._history_columns()}
        return {name: kind for name, kind in columns.items() if name not in apart}

    def _history_columns(self) -> Schema:
        return history.COLUMNS if self._new.history else {}

    def _new_schema(self) -> Schema:
        """The table's columns, then any that are new."""
        held = self._held_schema()
        _require_comparable([held, *(table.columns for table in self._new.tables)], self._table)
        found = portable(Rows(self._all(lambda table: table.traced, held)), self._db).columns
        if any(found.get(name) != kind for name, kind in held.items()):
            raise MustRebuild
        apart = {"_file", "_row", "_fault", DELETED, *self._table.values}
        if not (schema := {name: kind for name, kind in found.items() if name not in apart}):
            raise EtlError(
                f"There is no row for {self._table} yet, and so no columns. Declare them."
            )
        return schema

    def _all(self, select: Callable[[tables.FileRows], str], schema: Schema) -> str:
        """What `select` gives of each table, in the types that a warehouse stores."""
        blank = "".join(f"NULL::{kind} AS {duck.name(name)}, " for name, kind in schema.items())
        parts = (portable(Rows(select(t)), self._db, guard=False) for t in self._new.tables)
        first = f"SELECT {blank}'' AS _file, 0::BIGINT AS _row WHERE false"
        return " UNION ALL BY NAME ".join([first, *(part.subquery for part in parts)])

    # Deletions

    def _is_deletion(self, table: tables.FileRows) -> str:
        if DELETED not in table.columns:
            return "false"
        if not self._key:
            raise EtlError(
                f"{table.name} marks rows as {DELETED}, and {self._task.task_family} has no "
                "primary_key to find them by. Give it one."
            )
        # One with no key is left among the rows, to be quarantined.
        known = (f"{duck.name(name)} IS NOT NULL" for name in self._key)
        has_key = set(map(str.lower, self._key)) <= set(map(str.lower, table.columns))
        return " AND ".join([f"{DELETED} IS TRUE", *known]) if has_key else "false"

    def _deletions(self) -> int:
        counts = (
            f"SELECT count(*) FROM ({table.traced}) WHERE {self._is_deletion(table)}"
            for table in self._new.tables
            if DELETED in table.columns
        )
        return sum(self._db.execute(count).fetchall()[0][0] for count in counts)

    def _without_deletions(self, table: tables.FileRows) -> tables.FileRows:
        rows = f"SELECT * FROM (\n{table.relation}\n) WHERE NOT ({self._is_deletion(table)})"
        return replace(table, relation=rows)

    # The steps

    def _good_versions(self) -> tuple[str, int]:
        """The rows that pass the quarantining checks of single rows, and how many were read."""
        checker = self._checker
        checker.set_aside_faults()
        rows = self._all(lambda table: self._without_deletions(table).good, self._schema)
        good = f"SELECT {versions.listed(self._schema)}, _file, _row FROM ({rows})"
        good = (
            f"SELECT *, _row AS _n FROM ({good})"
            if self._new.are_stored
            else checker.numbered(good)
        )
        checks = [c for c in checker.checks if c.action == "quarantine" and not c.is_key]
        count, failed = checker.audit(good, checks)
        if any(failed.values()):
            good, failed = checker.sift(good, list(self._schema), checks)
            self._failed.update(failed)
        [(faults,)] = self._db.execute("SELECT count(*) FROM faults").fetchall()
        return versions.with_arrival(good, self._new.files), count + faults

    def _held_and_ends(self, good: str) -> tuple[str | None, str | None]:
        """The table's rows whose keys the new rows may change, and the deletions."""
        keys, files = versions.listed(self._key), self._new.files

        def marked(table: tables.FileRows) -> str:
            return f"SELECT *, {self._is_deletion(table)} AS _is_deletion FROM ({table.traced})"

        # A complete batch can only end versions that came before it.
        complete = [
            arrival
            for arrival, file in enumerate(files, 1)
            if file in self._new.complete and (self._follows or arrival > 1)
        ]
        mentions = None
        if complete or any(DELETED in table.columns for table in self._new.tables):
            version = duck.name(self._newest_by) if self._newest_by else "0"
            rows = f"""
                SELECT {keys}, {version} AS _version, _file, _row, _is_deletion
                FROM ({self._all(marked, self._schema)})"""
            mentions = self._stored(versions.with_arrival(rows, files))
        held = None
        if self._follows and self._new.complete:
            held = self._matching(None)
        elif self._follows:
            wanted = [good, f"FROM ({mentions}) WHERE _is_deletion"] if mentions else [good]
            held = self._matching(" UNION ALL ".join(f"SELECT {keys} FROM ({w})" for w in wanted))
        held = held and self._in_schema(held)
        return held, mentions and versions.ends(good, held, mentions, complete, self._key)

    def _newest_versions(
        self, good: str, held: str | None, ends: str | None
    ) -> tuple[str, str | None]:
        """The new rows that win, and the table's rows that lose."""
        if not self._key:
            return good, None
        keys = versions.listed(self._key)
        live = versions.not_deleted(good, held, ends, self._key, self._newest_by)
        every_version = Rows(versions.with_values(live, good, held, self._key))
        if combined := self._new.combine_versions(every_version):
            return self._stored(combined.sql), held
        if not (held or ends or self._db.execute(versions.repeated(good, self._key)).fetchall()):
            return good, None
        winners = self._stored(versions.winners(live, self._key))
        rows = f"FROM ({good}) SEMI JOIN (FROM ({winners}) WHERE _arrival > 0) USING (_n)"
        lost = f"FROM ({held}) ANTI JOIN (FROM ({winners}) WHERE _arrival = 0) USING ({keys})"
        return rows, held and lost

    def _unique(self, rows: str, removed: str | None) -> str:
        """Set aside the rows that break a quarantining `unique` check, which spans the table."""
        checks = [c for c in self._checker.checks if c.is_key and not self._is_implied(c)]
        for check in checks if self._follows else ():
            values = f"SELECT {versions.listed(check.columns)} FROM ({rows})"
            others = self._current(self._matching(values))
            if removed:
                others = (
                    f"FROM ({others}) ANTI JOIN ({removed}) USING ({versions.listed(self._key)})"
                )
            if self._failed[check] or self._db.execute(f"{others} LIMIT 1").fetchall():
                raise MustRebuild
        checks = [check for check in checks if check.action == "quarantine"]
        if checks and any(self._checker.audit(rows, checks)[1].values()):
            ordered = f"SELECT * EXCLUDE (_n) FROM ({rows}) ORDER BY _arrival, _row, _n"
            numbered = self._checker.numbered(ordered)
            rows, failed = self._checker.sift(numbered, list(self._schema), checks)
            self._failed.update(failed)
        return rows

    def _is_implied(self, unique: Check) -> bool:
        columns = set(map(str.lower, unique.columns))
        return bool(self._key) and columns >= set(map(str.lower, self._key))

    def _matching(self, keys: str | None) -> str:
        """The table's rows that have these values, or all of them."""
        table, scratch = self._table, self._task.scratch
        wanted = Rows(keys).stored(self._db, scratch) if keys else None
        if wanted and not set(self._db.sql(wanted.sql).columns) <= self._held_schema().keys():
            raise MustRebuild
        return table.warehouse.matching(table.name, wanted, scratch, table.values).sql

    def _in_schema(self, held: str) -> str:
        has = self._held_schema() | self._history_columns()
        picks = (
            f"{duck.name(name) if name in has else 'NULL'}::{kind} AS {duck.name(name)}"
            for name, kind in (self._schema | self._history_columns()).items()
        )
        return f"SELECT {', '.join(picks)} FROM ({held})"

    def _stored(self, rows: str) -> str:
        return Rows(rows).stored(self._db, self._task.scratch).sql

    # History

    def _current(self, held: str) -> str:
        if not self._new.history:
            return held
        return f"SELECT * EXCLUDE (valid_from, valid_to) FROM ({held}) WHERE valid_to IS NULL"

    def _history(self, kept: History, good: str, held: str | None, ends: str | None) -> str:
        """All versions of the keys that the new rows may change."""
        timeline = history.Timeline(
            self._db, kept, self._new.files, self._schema, self._key, self._newest_by
        )
        return timeline.rows(self._stored(timeline.periods(good, ends, held)), good, held)

    def _without_repeats(self, every_version: str, newest: str, unique: str) -> str:
        """A key whose newest version was set aside by a `unique` check has no current row."""
        if unique == newest:
            return every_version
        keys = versions.listed(self._key)
        repeats = (
            f"SELECT {keys}, true AS _is_repeat FROM ({newest}) ANTI JOIN ({unique}) USING ({keys})"
        )
        return f"""
            FROM ({every_version}) LEFT JOIN ({repeats}) USING ({keys})
            WHERE valid_to IS NOT NULL OR _is_repeat IS NULL"""

    def _current_contents(self, rows: str, removed: str | None) -> ContentSummary:
        """Without a checksum. The shrink guard needs only the counts."""
        before = ContentSummary.current_in(self._follows.stored) if self._follows else None
        after = (before or ContentSummary()).plus(
            ContentSummary.of(self._db, f"({rows})", self._schema)
        )
        if removed:
            after = after.plus(ContentSummary.of(self._db, f"({removed})", self._schema), -1)
        return ContentSummary(after.rows, filled=after.filled)


def _require_comparable(layouts: Sequence[Mapping[str, str]], table: Table) -> None:
    """No type but text holds both times and numbers."""
    seen: dict[str, str] = {}
    for name, kind in (column for layout in layouts for column in layout.items()):
        other = kind if kind == "VARCHAR" else seen.setdefault(name.lower(), kind)
        if kind.startswith(_TIMES) != other.startswith(_TIMES):
            raise EtlError(
                f"The column {name} of {table} is {other} in some batches and {kind} in others. "
                f'Declare its type, as in columns = {{"{name}": "VARCHAR"}}.'
            )


def _current_count(receipt: Receipt) -> int:
    return int(receipt.stored.get("current", receipt.stored)["rows"])


def _key_checks(key: Sequence[str], schema: Schema, room: int) -> list[Check]:
    """A batch is for ever, so a row whose key no warehouse takes must not block its table."""
    checks = [not_null(*key).quarantine()] if key else []
    if any(schema[name] == "VARCHAR" for name in key):
        fits = f"strlen(concat({versions.listed(key)})) <= {room}"
        checks.append(satisfies(fits, "key_fits_an_index").quarantine())
    return checks
