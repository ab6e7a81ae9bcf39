"""Asks the portal what has changed, and adds it to the raw layer as one batch."""

import contextlib
import shutil
from datetime import date, datetime, time, timedelta
from pathlib import Path

import etl
from etl import duck
from etl.sfgov import batches, checks, columns
from etl.sfgov.ledger import Ledger, row_text
from etl.sfgov.pages import Pages
from etl.sfgov.portal import EVERYTHING, ROW_ID, UPDATED_AT, Changed, Description, Portal, literal
from etl.sfgov.settings import SfgovSettings
from etl.sfgov.state import Known, Position, State
from etl.stage import guard_shrinkage

FIRST_WINDOW = timedelta(days=30)
_ATTEMPTS = 4
_CROWD = 10_000
# Versions are stamped to the second, by a clock that is not ours.
_CLOCK_SLACK = timedelta(minutes=1)


def extract(task: etl.Task, name: str, workshop: Path) -> None:
    """`workshop` is a folder that outlasts the run, for the ledger and unfinished pages."""
    workshop.mkdir(parents=True, exist_ok=True)
    with duck.connect(task.scratch, workshop / "ledger.duckdb") as db:
        # It stays open while other connections check and write the batch, and holds only keys.
        db.execute("SET memory_limit = '350MB'")
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Changed):
                position = _Extract(task, name, db, workshop / "pages").run()
                task.record(position=position.model_dump(mode="json"))
                shutil.rmtree(workshop / "pages", ignore_errors=True)
                return
            etl.log.info(
                "          %s changed on the portal while it was read; starting over", name
            )
    raise etl.EtlError(
        f"{name} changed on the portal during each of {_ATTEMPTS} attempts to read it. "
        "Try again later, or with a later `since`."
    )


class _Extract:
    """One attempt, at one version of the dataset."""

    def __init__(self, task: etl.Task, name: str, db: duck.Connection, folder: Path) -> None:
        self.task, self.name, self.db, self.folder = task, name, db, folder
        self.settings = SfgovSettings.load()
        self.dataset = self.settings.dataset(name)
        self.overlap = timedelta(minutes=self.settings.overlap_minutes)
        self.portal = Portal(name, self.settings)
        self.raw: etl.Batches = task.output()
        self.last = State.latest(self.raw, self.dataset)
        self.state = self.last.following()
        self.forced = task.is_forced

    def run(self) -> Position:
        before = self.last.position
        if self.last.imported and not (self.last.shape.key(self.dataset) or self.forced):
            stays = "kept      %s as imported from %s. ETL_FORCE=FetchDataset fetches it instead."
            etl.log.info(stays, self.name, self.last.imported)
            return before
        same_portal = before.portal == etl.digest(self.portal.url) and not self.forced
        description = self.portal.describe(before.version[1] if same_portal else None)
        self._adopt(description)
        self.fields = [*description.types]
        self.plan = columns.plan(self.name, self.dataset, self.state.shape)
        self.pages = Pages(self.db, self.portal, description, self.folder, self._progress)
        now = self.state.position = self._position(description)

        widened = bool(before.since and now.since and now.since < before.since)
        continues = now.scope == before.scope and not widened and not self.forced
        unchanged = continues and before.settled and now.version == before.version
        if continues and self.plan.key and self.dataset.cursor and before.cursor:
            self._read_changes(before.cursor, unchanged)
        elif not unchanged or self._comparison_is_due():
            self._read_window()
        return now

    def _read_changes(self, cursor: datetime, unchanged: bool) -> None:
        before = self.last.position
        # A publisher stamps a whole upload alike, so the overlap may hold millions of rows. If they
        # had settled when they were read, the portal cannot stamp any more among them.
        is_closed = before.settled and before.crowded and self.dataset.cursor == UPDATED_AT
        start = f">= {literal(cursor - self.overlap)}"
        if unchanged or is_closed:
            start = f"> {literal(cursor)}"
        rows = self._rows(f"{self.dataset.cursor} {start}")
        ledger, keys = self._ledger(), None
        if self._comparison_is_due():
            key = self.state.shape.key(self.dataset)
            keys = self.pages.read(", ".join([ROW_ID, *key]), key, self._window())
            if ledger.lacks_any(keys, rows):
                # They were published late, behind the cursor, or a file has overwritten them.
                rows = keys = self._rows()
        self._add_changes(ledger, rows, keys)

    def _read_window(self) -> None:
        rows = self._rows()
        if self.plan.key:
            self._add_changes(self._ledger(), rows, keys=rows)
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

    def _add_changes(self, ledger: Ledger, rows: str, keys: str | None) -> None:
        self.portal.confirm(self.pages.description)
        position, gone, held = self.state.position, None, ledger.held(self.state.position.since)
        if self.dataset.cursor:
            self._advance(rows)
        if keys:
            gone, position.compared_at = ledger.gone(keys, position.since), etl.started()
            self.state.deletions = self._count(gone)
            left = held - self.state.deletions
            guard_shrinkage(self.task, held, left, at_most=self.dataset.max_shrink)
        changed = ledger.changed(rows, self.fields)
        if self.state.deletions or self._reshaped() or self._count(changed):
            self._add(changed, gone, held)
            # Now, so that the next run does not pay for this one's rows.
            self._ledger()

    def _advance(self, rows: str) -> None:
        position = self.state.position
        stamp = f"TRY_CAST({duck.name(self.dataset.cursor)} AS TIMESTAMP)"
        [(newest,)] = self.db.execute(f"SELECT max({stamp}) FROM ({rows})").fetchall()
        if newest:
            # One row dated in the future must not hide all the changes until then.
            newest = min(newest, etl.started().replace(tzinfo=None))
            position.cursor = max(position.cursor or newest, newest)
            behind = duck.literal(position.cursor - self.overlap)
            position.crowded = self._count(f"{rows} WHERE {stamp} >= {behind}") > _CROWD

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
        text = batches.Text.of(
            "the extract", f"FROM {duck.parquet(file)}", state, self.task.scratch
        )
        columns.learn(self.db, text.sql, self.fields, state.shape, self.dataset)
        # The new rows may have widened a column.
        self.plan = columns.plan(self.name, self.dataset, state.shape)
        checks.admit(self.task, text, self.plan, self.dataset, held)
        batches.add(self.raw, text)
        self.task.record(rows_read=state.rows, rows_deleted=state.deletions)

    def _adopt(self, description: Description) -> None:
        """Take the portal's columns into the shape, and hold the settings against them."""
        shape, dataset = self.state.shape, self.dataset
        if taken := sorted(batches.RESERVED & description.types.keys()):
            raise etl.EtlError(
                f"{self.name} has a field named {taken[0]}, which is a name that the loader needs "
                "for itself. Download the dataset and import it with --source, which renames it."
            )
        shape.declared_key = description.key
        for field, portal_type in description.types.items():
            known, kind = shape.fields.setdefault(field, Known()), columns.kind_of(portal_type)
            first = known.declared_before or known.declared
            known.declared, known.declared_before = kind, None if first == kind else first
            known.label = description.labels.get(field, known.label)
        named = {"key": shape.key(dataset)} | {
            role: [field]
            for role in ("cursor", "updated", "window")
            if (field := getattr(dataset, role)) and field != UPDATED_AT
        }
        for role, fields in named.items():
            for field in fields:
                setting = f"sfgov.datasets.{self.name}.{role} names {field}"
                if field not in description.types:
                    raise etl.EtlError(
                        f"{setting}, and the portal has only {', '.join(description.types)}."
                    )
                if role in ("cursor", "window") and shape.fields[field].declared != "timestamp":
                    raise etl.EtlError(f"{setting}, which does not hold dates on the portal.")

    def _position(self, description: Description) -> Position:
        before, dataset, started = self.last.position, self.dataset, etl.started()
        since = dataset.since or self.settings.since or before.since
        asked = [sorted(self.fields), self.plan.key, dataset.cursor, dataset.window]
        scope = etl.digest([self.portal.url, asked])
        stamps = [stamp for stamp in description.version if stamp]
        return Position(
            portal=etl.digest(self.portal.url),
            scope=scope,
            since=(since or started.date() - FIRST_WINDOW) if dataset.window else None,
            cursor=before.cursor if scope == before.scope else None,
            version=description.version,
            settled=bool(stamps)
            and max(stamps) < (started - self.overlap - _CLOCK_SLACK).timestamp(),
            crowded=before.crowded,
            compared_at=before.compared_at,
        )

    def _comparison_is_due(self) -> bool:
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

    def _ledger(self) -> Ledger:
        ledger = Ledger(self.db, self.plan, self.dataset)
        ledger.catch_up(self.raw, self.task.scratch)
        return ledger

    def _count(self, rows: str) -> int:
        [(count,)] = self.db.execute(f"SELECT count(*) FROM ({rows})").fetchall()
        return int(count)

    def _progress(self, rows: int) -> None:
        self.task.progress(rows, message=f"{rows:,} rows")
