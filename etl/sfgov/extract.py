"""Asks the portal what has changed, and adds it to the raw layer as one batch."""

import shutil
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import etl
from etl import duck
from etl.sfgov import batches, checks, columns, inference
from etl.sfgov.fields import require_usable_fields, with_portal_columns
from etl.sfgov.key_index import KeyIndex, row_text
from etl.sfgov.pages import Pages
from etl.sfgov.portal import (
    EVERYTHING,
    ROW_ID,
    UPDATED_AT,
    Changed,
    Description,
    Portal,
    Version,
    literal,
)
from etl.sfgov.settings import SfgovSettings
from etl.sfgov.state import Position, State
from etl.stage import guard_shrinkage

FIRST_WINDOW = timedelta(days=30)
_ATTEMPTS = 4
_BULK_UPLOAD_ROWS = 10_000
# Versions are stamped to the second, by a clock that is not ours.
_CLOCK_SLACK = timedelta(minutes=1)


def extract(task: etl.Task, name: str, state_folder: Path) -> dict[str, Any]:
    """Add a batch if there is anything new. Returns the facts for the receipt.

    `state_folder` outlasts the run, and holds the index of keys and unfinished pages.
    """
    state_folder.mkdir(parents=True, exist_ok=True)
    pages, seen = state_folder / "pages", None
    with duck.connect(task.scratch, state_folder / "ledger.duckdb") as db:
        # It stays open while other connections check and write the batch, and holds only keys.
        db.execute("SET memory_limit = '350MB'")
        for _ in range(_ATTEMPTS):
            try:
                facts = _Extract(task, name, db, pages).run(seen)
            except Changed as change:
                seen = change.served
                etl.log.info("          %s changed while it was read; starting over", name)
            else:
                shutil.rmtree(pages, ignore_errors=True)
                return facts
    raise etl.EtlError(
        f"{name} changed on the portal during each of {_ATTEMPTS} attempts to read it. "
        "Try again later, or with a later `since`."
    )


class _NothingNewer(Exception):
    """A stale replica may be behind the raw layer, so its rows could undo newer ones."""


class _Extract:
    """One attempt, at one version of the dataset."""

    def __init__(self, task: etl.Task, name: str, db: duck.Connection, folder: Path) -> None:
        self.task, self.name, self.db, self.folder = task, name, db, folder
        self.settings = SfgovSettings.load()
        self.dataset = self.settings.dataset(name)
        self.overlap = timedelta(minutes=self.settings.overlap_minutes)
        self.portal = Portal(name, self.settings)
        self.raw: etl.Batches = task.output()
        self.last = State.latest(self.raw)
        self.state = self.last.following()
        self.forced = task.is_forced
        self.is_stale = False
        self.facts: dict[str, Any] = {}

    def run(self, seen: Version | None) -> dict[str, Any]:
        try:
            position = self._read(seen)
            outcome = "That older version is used, and no key is deleted by it."
        except _NothingNewer:
            position, outcome = self.last.position, "It has nothing newer, so nothing was fetched."
        if self.is_stale:
            self.facts["stale"] = True
            warning = "%s serves %s only from an out-of-date replica. %s"
            etl.log.warning(warning, self.portal, self.name, outcome)
        return {"position": position.model_dump(mode="json"), **self.facts}

    def _read(self, seen: Version | None) -> Position:
        before = self.last.position
        if self.last.imported and not (self.last.shape.key(self.dataset) or self.forced):
            stays = "kept      %s as imported from %s. ETL_FORCE=FetchDataset fetches it instead."
            etl.log.info(stays, self.name, self.last.imported)
            return before
        held_version = before.version[1] if before.portal == etl.digest(self.portal.url) else None
        description = self.portal.describe(None if self.forced else held_version, seen)
        self.is_stale = description.served.is_stale
        self.state.shape = with_portal_columns(self.state.shape, description)
        require_usable_fields(self.name, self.dataset, self.state.shape, description)
        self.fields = [*description.types]
        self.plan = columns.plan(self.name, self.dataset, self.state.shape)
        self.pages = Pages(self.db, self.portal, description, self.folder, self._progress)
        now = self.state.position = self._position(description)

        has_cursor = bool(self.plan.key and self.dataset.cursor)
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
        before = self.last.position
        # A publisher stamps a whole upload alike, so the overlap may hold millions of rows. If they
        # had settled when they were read, the portal cannot stamp any more among them.
        is_closed = before.settled and before.has_bulk_upload and self.dataset.cursor == UPDATED_AT
        start = f">= {literal(cursor - self.overlap)}"
        if unchanged or is_closed:
            start = f"> {literal(cursor)}"
        rows = self._rows(f"{self.dataset.cursor} {start}")
        index, keys = self._key_index(), None
        if self._comparison_is_due():
            key = self.state.shape.key(self.dataset)
            keys = self.pages.read(", ".join([ROW_ID, *key]), key, self._window())
            if index.lacks_any(keys, rows):
                # They were published late, behind the cursor, or a file has overwritten them.
                rows = keys = self._rows()
        self._add_changes(index, rows, keys)

    def _read_window(self) -> None:
        rows = self._rows()
        if self.plan.key:
            self._add_changes(self._key_index(), rows, keys=None if self.is_stale else rows)
            return
        self.portal.confirm(self.pages.description)
        self.state.position.compared_at = etl.started()
        [(count, total)] = self.db.execute(
            f"SELECT count(*), sum(md5_number_lower({row_text(self.fields)})) FROM ({rows})"
        ).fetchall()
        self.state.whole = etl.digest([count, total])
        if self.last.whole:
            guard_shrinkage(self.task, self.last.rows, count, at_most=self.dataset.max_shrink)
        if self.state.whole != self.last.whole or self._reshaped():
            self._add(rows)

    def _add_changes(self, index: KeyIndex, rows: str, keys: str | None) -> None:
        self.portal.confirm(self.pages.description)
        position, gone, held = self.state.position, None, index.held(self.state.position.since)
        if self.dataset.cursor:
            self._advance_cursor(rows)
        if keys:
            gone, position.compared_at = index.gone(keys, position.since), etl.started()
            self.state.deletions = self._count(gone)
            left = held - self.state.deletions
            guard_shrinkage(self.task, held, left, at_most=self.dataset.max_shrink)
        changed = index.changed(rows, self.fields)
        if self.state.deletions or self._reshaped() or self._count(changed):
            self._add(changed, gone, held)
            # Now, so that the next run does not pay for this one's rows.
            self._key_index()

    def _advance_cursor(self, rows: str) -> None:
        position = self.state.position
        stamp = f"TRY_CAST({duck.name(self.dataset.cursor)} AS TIMESTAMP)"
        [(newest,)] = self.db.execute(f"SELECT max({stamp}) FROM ({rows})").fetchall()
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

    def _add(self, rows: str, gone: str | None = None, held: int = 0) -> None:
        state, file = self.state, self.task.scratch / "extract.parquet"
        rows = f"SELECT * EXCLUDE _nth FROM ({rows})"
        if gone:
            rows += f" UNION ALL BY NAME SELECT *, true AS _deleted FROM ({gone})"
        [(count,)] = self.db.execute(
            f"COPY (SELECT *, row_number() OVER () AS _row FROM ({rows})) "
            f"TO {duck.literal(str(file))} (ROW_GROUP_SIZE 30720)"
        ).fetchall()
        state.fields, state.rows = self.fields, count - state.deletions
        text = batches.TextRows.of(
            "the extract", f"FROM {duck.parquet(file)}", state, self.task.scratch
        )
        state.shape = inference.shape_after(self.db, text, self.raw, self.dataset)
        # The new rows may have widened a column.
        self.plan = columns.plan(self.name, self.dataset, state.shape)
        checks.require_good_batch(self.task, text, self.plan, self.dataset, held)
        batches.add(self.raw, text)
        self.facts |= {"rows_read": state.rows, "rows_deleted": state.deletions}

    def _position(self, description: Description) -> Position:
        before, dataset, started = self.last.position, self.dataset, etl.started()
        since = dataset.since or self.settings.since or before.since
        asked = [sorted(self.fields), self.plan.key, dataset.cursor, dataset.window]
        scope = etl.digest([self.portal.url, asked])
        stamps = [stamp for stamp in description.version if stamp]
        is_old = bool(stamps) and max(stamps) < (started - self.overlap - _CLOCK_SLACK).timestamp()
        return Position(
            portal=etl.digest(self.portal.url),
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

    def _reshaped(self) -> bool:
        """Even an extract with no rows is a batch if it brings news of the columns."""
        return self.state.shape != self.last.shape

    def _rows(self, *conditions: str) -> str:
        fields = [UPDATED_AT, *self.fields]
        return self.pages.read(EVERYTHING, fields, [*self._window(), *conditions])

    def _window(self) -> list[str]:
        since: date | None = self.state.position.since
        return (
            [f"{self.dataset.window} >= {literal(datetime.combine(since, time()))}"]
            if since
            else []
        )

    def _key_index(self) -> KeyIndex:
        index = KeyIndex(self.db, self.plan, self.dataset)
        index.catch_up(self.raw, self.task.scratch)
        return index

    def _count(self, rows: str) -> int:
        [(count,)] = self.db.execute(f"SELECT count(*) FROM ({rows})").fetchall()
        return int(count)

    def _progress(self, rows: int) -> None:
        self.task.progress(rows, message=f"{rows:,} rows")
