"""Asks the portal what has changed, and adds that to the raw layer as one batch.

Rows are passed around as DuckDB SELECTs. The *window* is the rows from the date `since` on.
"""

from datetime import datetime, time, timedelta
from typing import Any

import etl
from etl import duck
from etl.sfgov import batches, checks, columns, inference
from etl.sfgov.comparison import Comparison, checksum
from etl.sfgov.portal import (
    EVERYTHING,
    ROW_ID,
    UPDATED_AT,
    DatasetChanged,
    Description,
    PortalFetch,
    Version,
    soql_literal,
)
from etl.sfgov.settings import Dataset, SfgovSettings
from etl.sfgov.state import FieldInfo, Position, Shape, State
from etl.stage import guard_shrinkage

FIRST_WINDOW = timedelta(days=30)
_ATTEMPTS = 4
_BULK_UPLOAD_ROWS = 10_000
# Versions are stamped to the second, by a clock that is not ours.
_CLOCK_SLACK = timedelta(minutes=1)


def extract(task: PortalFetch) -> dict[str, Any]:
    """Add a batch if there is anything new. Return the facts for the receipt."""
    name, seen = task.dataset, Version()
    with duck.connect(task.scratch) as db:
        # This connection stays open while others check and write the batch. It holds only keys.
        db.execute("SET memory_limit = '350MB'")
        for _ in range(_ATTEMPTS):
            try:
                return _Attempt(task, db).run(seen)
            except DatasetChanged as change:
                seen = change.served
                etl.log.info("          %s changed while it was read; starting over", name)
    raise etl.EtlError(
        f"{name} changed on the portal during each of {_ATTEMPTS} attempts to read it. "
        "Try again later, or with a later `since`."
    )


class _NothingNewer(Exception):
    """The replica that answers is behind the raw layer, so its rows could undo newer ones."""


class _Attempt:
    """One attempt to read one version of the dataset."""

    def __init__(self, task: PortalFetch, db: duck.Connection) -> None:
        self.task, self.name, self.db = task, task.dataset, db
        self.settings = SfgovSettings.load()
        self.dataset = self.settings.dataset(self.name)
        self.overlap = timedelta(minutes=self.settings.overlap_minutes)
        self.url, _ = self.settings.portal_of(self.name)
        self.raw: etl.Batches = task.output()
        self.last = State.latest(self.raw)
        self.state = self.last.for_next_batch()
        self.forced = task.is_forced
        self.is_stale = False
        self.facts: dict[str, Any] = {}

    def run(self, seen: Version) -> dict[str, Any]:
        try:
            position = self._read(seen)
            outcome = "That older version is used, and no key is deleted by it."
        except _NothingNewer:
            position, outcome = self.last.position, "It has nothing newer, so nothing was fetched."
        if self.is_stale:
            self.facts["stale"] = True
            warning = "%s serves %s only from an out-of-date replica. %s"
            etl.log.warning(warning, etl.printable(self.url), self.name, outcome)
        return {"position": position.model_dump(mode="json"), **self.facts}

    def _read(self, seen: Version) -> Position:
        """Read the changes, the whole window or nothing, as needed. Return the new position."""
        before = self.last.position
        if self.last.imported and not (self.last.shape.key(self.dataset) or self.forced):
            message = "kept      %s as imported from %s. ETL_FORCE=FetchDataset fetches it instead."
            etl.log.info(message, self.name, self.last.imported)
            return before
        held_version = before.version[1] if before.portal == etl.digest(self.url) else None
        description = self.task.describe(None if self.forced else held_version, seen)
        self.description, self.is_stale = description, description.served.is_stale
        self.state.shape = _with_portal_fields(self.state.shape, description)
        _require_usable_fields(self.name, self.dataset, self.state.shape, description)
        self.fields = self.state.fields = [*description.types]
        self.schema = columns.schema_of(self.name, self.dataset, self.state.shape)
        now = self.state.position = self._position(description)

        has_cursor = bool(self.schema.key and self.dataset.cursor)
        if self.is_stale and held_version:
            # With a cursor, the rows themselves show whether the replica has got far enough.
            needed = held_version if has_cursor else held_version + 1
            if description.served.is_before(needed):
                raise _NothingNewer
        widened = bool(before.since and now.since and now.since < before.since)
        continues = now.scope == before.scope and not widened and not self.forced
        unchanged = continues and before.settled and now.version == before.version
        if continues and has_cursor and before.cursor:
            self._read_changes(before.cursor, unchanged)
        elif not unchanged or self._comparison_is_due():
            self._read_window()
        return now

    def _read_changes(self, cursor: datetime, unchanged: bool) -> None:
        """Download the rows since the cursor, and the keys if a comparison is due."""
        before = self.last.position
        # All rows of an upload get the same stamp, so the overlap may hold millions. If that upload
        # had settled when it was read, no more rows can appear among them.
        can_skip_overlap = (
            before.settled and before.has_bulk_upload and self.dataset.cursor == UPDATED_AT
        )
        start = f">= {soql_literal(cursor - self.overlap)}"
        if unchanged or can_skip_overlap:
            start = f"> {soql_literal(cursor)}"
        rows = self._download(f"{self.dataset.cursor} {start}")
        keys = None
        if self._comparison_is_due():
            key = self.state.shape.key(self.dataset)
            keys = self.task.rows(self.description, ", ".join([ROW_ID, *key]), key, self._window())
            if self._comparison().lacks_any(keys, rows):
                # Those rows were published late, behind the cursor, or an import overwrote them.
                rows = keys = self._download()
        self._add_changes(rows, keys)

    def _read_window(self) -> None:
        rows = self._download()
        if self.schema.key:
            self._add_changes(rows, keys=None if self.is_stale else rows)
            return
        self.state.position.compared_at = etl.started()
        count, total = self._select(f"count(*), {checksum(self.fields)}", rows)
        self.state.whole = etl.digest([count, total])
        if self.last.whole:
            guard_shrinkage(self.task, self.last.rows, count, at_most=self.dataset.max_shrink)
        if self.state.whole != self.last.whole or self._fields_changed():
            self._add(rows)

    def _add_changes(self, rows: str, keys: str | None) -> None:
        """Add the rows that have changed and, if the portal's `keys` are given, the deletions."""
        state, since, comparison = self.state, self.state.position.since, self._comparison()
        if self.dataset.cursor:
            self._advance_cursor(rows)
        if keys:
            state.position.compared_at = etl.started()
        held = 0
        if not comparison.is_first:
            held = self._count(comparison.held(since))
            rows = comparison.changed_rows(self._text(rows))
            if keys:
                gone = comparison.gone(keys, since)
                rows, state.deletions = f"{rows} UNION ALL BY NAME {gone}", self._count(gone)
                left = held - state.deletions
                guard_shrinkage(self.task, held, left, at_most=self.dataset.max_shrink)
            numbered = etl.Rows(f"SELECT * REPLACE (row_number() OVER () AS _row) FROM ({rows})")
            rows = numbered.stored(self.db, self.task.scratch).sql
        if self._fields_changed() or self._count(rows):
            added = self._add(rows, held)
            # Update the index of keys now, so that the next run does not pay for this one's rows.
            comparison = self._comparison()
            comparison.just_added[self.raw.count()] = added
            comparison.count()

    def _advance_cursor(self, rows: str) -> None:
        position = self.state.position
        stamp = f"TRY_CAST({duck.name(self.dataset.cursor)} AS TIMESTAMP)"
        [newest] = self._select(f"max({stamp})", rows)
        held = self.last.position.cursor
        if self.is_stale and held and (not newest or newest < held):
            raise _NothingNewer
        if newest:
            # One row dated in the future must not hide all the changes until then.
            newest = min(newest, etl.started().replace(tzinfo=None))
            position.cursor = max(position.cursor or newest, newest)
            behind = duck.literal(position.cursor - self.overlap)
            position.has_bulk_upload = (
                self._count(f"{rows} WHERE {stamp} >= {behind}") > _BULK_UPLOAD_ROWS
            )

    def _add(self, rows: str, held: int = 0) -> batches.TextRows:
        """Check the rows, and add them as a batch."""
        state = self.state
        state.rows = self._count(rows) - state.deletions
        text = self._text(rows)
        state.shape = inference.shape_after(self.db, text, self.raw, self.dataset)
        # The new rows may have widened a column.
        self.schema = columns.schema_of(self.name, self.dataset, state.shape)
        checks.require_good_batch(self.task, text, self.schema, self.dataset, held)
        batches.add(self.raw, text)
        self.facts |= {"rows_read": state.rows, "rows_deleted": state.deletions}
        return text

    def _position(self, description: Description) -> Position:
        before, dataset, started = self.last.position, self.dataset, etl.started()
        since = dataset.since or self.settings.since or before.since
        asked = [sorted(self.fields), self.schema.key, dataset.cursor, dataset.window]
        scope = etl.digest([self.url, asked])
        stamps = [stamp for stamp in description.version if stamp]
        is_old = bool(stamps) and max(stamps) < (started - self.overlap - _CLOCK_SLACK).timestamp()
        return Position(
            portal=etl.digest(self.url),
            scope=scope,
            since=(since or started.date() - FIRST_WINDOW) if dataset.window else None,
            cursor=before.cursor if scope == before.scope else None,
            version=description.version,
            settled=is_old and not self.is_stale,
            has_bulk_upload=before.has_bulk_upload,
            compared_at=before.compared_at,
        )

    def _comparison_is_due(self) -> bool:
        if self.is_stale:
            # A key that a replica lacks may just not have reached it yet.
            return False
        last, period = self.last.position.compared_at, timedelta(hours=self.settings.compare_hours)
        return last is None or not last <= etl.started() < last + period

    def _fields_changed(self) -> bool:
        """Whether the fields have changed. That needs a batch even if there are no rows."""
        return self.state.shape != self.last.shape

    def _download(self, *conditions: str) -> str:
        fields = [UPDATED_AT, *self.fields]
        return self.task.rows(self.description, EVERYTHING, fields, [*self._window(), *conditions])

    def _window(self) -> list[str]:
        since = self.state.position.since
        if not since:
            return []
        return [f"{self.dataset.window} >= {soql_literal(datetime.combine(since, time()))}"]

    def _text(self, rows: str) -> batches.TextRows:
        return batches.TextRows.of("the extract", rows, self.state, self.task.scratch)

    def _comparison(self) -> Comparison:
        return Comparison(self.db, self.raw, self.schema, self.dataset, self.task.scratch)

    def _count(self, rows: str) -> int:
        return int(self._select("count(*)", rows)[0])

    def _select(self, aggregates: str, rows: str) -> tuple[Any, ...]:
        return self.db.execute(f"SELECT {aggregates} FROM ({rows})").fetchall()[0]


def _with_portal_fields(shape: Shape, description: Description) -> Shape:
    """Return the shape, updated with the fields that the portal has now."""
    shape = shape.model_copy(update={"declared_key": description.key}, deep=True)
    for field, portal_type in description.types.items():
        info, kind = shape.fields.setdefault(field, FieldInfo()), columns.kind_of(portal_type)
        first = info.declared_before or info.declared
        info.declared, info.declared_before = kind, None if first == kind else first
        info.label = description.labels.get(field, info.label)
    return shape


def _require_usable_fields(
    name: str, dataset: Dataset, shape: Shape, description: Description
) -> None:
    """Raise EtlError if a field has a reserved name, or the settings name a wrong field."""
    if taken := sorted(batches.RESERVED & description.types.keys()):
        raise etl.EtlError(
            f"{name} has a field named {taken[0]}, which is a name that the loader needs "
            "for itself. Download the dataset and import it with --source, which renames it."
        )
    named = {"key": shape.key(dataset)} | {
        role: [field]
        for role in ("cursor", "updated", "window")
        if (field := getattr(dataset, role)) and field != UPDATED_AT
    }
    for role, fields in named.items():
        for field in fields:
            setting = f"sfgov.datasets.{name}.{role} names {field}"
            if field not in description.types:
                raise etl.EtlError(
                    f"{setting}, and the portal has only {', '.join(description.types)}."
                )
            if role in ("cursor", "window") and shape.fields[field].declared != "timestamp":
                raise etl.EtlError(f"{setting}, which does not hold dates on the portal.")
