"""Decides what to read from an API, reads it, and stores what has changed as one batch."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta

from etl.core import duck, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.settings import data_dir
from etl.core.words import plural
from etl.sources import records, urls
from etl.sources.api.client import Client, ListRequest
from etl.sources.api.cursor import Since
from etl.sources.api.fetched_records import FetchedRecords
from etl.sources.api.page_reader import PageReader
from etl.sources.api.page_store import PageStore, Progress
from etl.sources.api.paging import Keyset, Paging
from etl.sources.api.replies import Path
from etl.sources.changes import Changes
from etl.sources.source import Source
from etl.sources.tables.columns import DELETED
from etl.storage.state import StateFile

FORMAT = 1
# Without a cursor, changes to the pages that an earlier run read would be missed. So a read is
# resumed only if it is long and recent.
_FEWEST_PAGES_TO_RESUME = 10
_LONGEST_PAUSE = timedelta(hours=12)
# A daily run that starts a minute early must not put a daily sweep off for a day.
_DUE_SHARE = 0.98


@dataclass(frozen=True)
class Plan:
    """What an `ApiFetch` declares, ready for use."""

    client: Client
    listings: Sequence[ListRequest]
    # A digest of what is asked.
    request: str
    # The key's fields: `key` includes those of the parent, and `own_key` does not.
    key: Sequence[str]
    own_key: Sequence[str]
    paging: Paging
    cursor: Since | None
    total: Path | None
    tombstone: str | None
    max_pages: int


@dataclass(frozen=True)
class Checkpoint:
    """How far the source has been read. Saved in each batch's cursor, and in state/."""

    request: str = ""
    # The next read starts from `mark`. `reached` is the highest value read so far. The mark stays
    # one read behind it when a read may have missed a change.
    mark: str | None = None
    reached: str | None = None
    # When the last complete read began, in Unix time.
    swept_at: float = 0
    # Of all records, if the source has no key. It tells whether anything has changed.
    checksum: str = ""


def capture_changes(task: Source, plan: Plan) -> dict[str, int]:
    """Read the API and store its changes. Returns the counts for the receipt."""
    with duck.connect(task.scratch, shared=True) as db:
        first = _Capture(db, task, plan, is_forced=task.is_forced)
        counts = first.run()
        if first.is_resumed and plan.cursor:
            # The resumed pages are from an earlier run, so ask for what has changed since.
            counts.update(_Capture(db, task, plan, is_forced=False).run())
    return dict(counts)


class _Capture:
    """One read of the API, which adds at most one batch."""

    def __init__(self, db: duck.Connection, task: Source, plan: Plan, *, is_forced: bool) -> None:
        self._db, self._task, self._plan, self._batches = db, task, plan, task.output()
        folder = data_dir() / "state/api" / digest(self._batches.key)
        self._state = StateFile(folder / "checkpoint.json", FORMAT)
        self._changes = Changes(db, self._batches, [*map(records.column_name, plan.key)])
        known = Checkpoint(plan.request) if is_forced else self._checkpoint()
        self._last = Checkpoint(plan.request) if self._changes.is_first else known
        self._parameters = self._cursor_parameters()
        self._scope = digest([plan.request, self._batches.digest, self._parameters])
        self._page_store = PageStore(folder / "pages", self._new_progress())
        if is_forced or not self._is_worth_resuming(self._page_store.progress):
            self._page_store.progress = self._new_progress()
        self.is_resumed = bool(self._page_store.progress.pages)

    def run(self) -> Counter[str]:
        progress = self._page_store.progress
        if self.is_resumed:
            began = datetime.fromtimestamp(progress.began_at, UTC)
            pages = plural(progress.pages, "page")
            log.info("resuming  after %s, read from %s UTC on", pages, f"{began:%c}")
        fetched = self._read()
        if self._lacks_records(fetched):
            # A deletion and an insertion during the read leave the total as it was.
            self._page_store.progress = self._new_progress()
            fetched = self._read()
        try:
            self._require_complete(fetched)
        except EtlError:
            self._page_store.discard()
            raise
        if self._may_have_skipped(fetched):
            progress = self._page_store.progress
            progress.is_confirming, progress.done, progress.advertised = True, None, 0
            fetched = self._read()
        try:
            return self._store(fetched)
        finally:
            self._page_store.discard()

    # What to read

    def _checkpoint(self) -> Checkpoint:
        last, state = self._batches.last(), self._state.read()
        if last and not records.are_records([last]):
            family = self._task.task_family
            raise EtlError(
                f"The batches in {self._batches} were not stored by an etl.ApiFetch. Run once with "
                f"--start-over {family}, which keeps them and their table under dated names."
            )
        if last is None:
            return Checkpoint(self._plan.request)
        # A run that finds no change adds no batch, and saves its checkpoint only in state/.
        stored = state if state.get("after") == last.digest else last.cursor
        known = Checkpoint(**stored["checkpoint"])
        return known if known.request == self._plan.request else Checkpoint(self._plan.request)

    def _cursor_parameters(self) -> dict[str, str | int]:
        """Return the cursor's parameter, or nothing if all records are to be read."""
        cursor, last = self._plan.cursor, self._last
        if not (cursor and last.mark):
            return {}
        age = run.started().timestamp() - last.swept_at
        is_sweep_due = not 0 <= age < _DUE_SHARE * cursor.sweep_every.total_seconds()
        return {} if is_sweep_due else {cursor.parameter: cursor.start(last.mark)}

    def _new_progress(self) -> Progress:
        return Progress(self._scope, time.time())

    def _is_worth_resuming(self, progress: Progress) -> bool:
        is_recent = time.time() - progress.paused_at < _LONGEST_PAUSE.total_seconds()
        is_long = progress.pages >= _FEWEST_PAGES_TO_RESUME
        is_needed = self._plan.cursor or progress.was_throttled or (is_long and is_recent)
        return bool(progress.pages and is_needed)

    # Reading

    def _read(self) -> FetchedRecords:
        plan, store = self._plan, self._page_store
        # If records are sorted by time, an edited one moves. It then counts as another record.
        identity = [*plan.own_key, *([plan.cursor.field] if plan.cursor else [])]
        reader = PageReader(
            client=plan.client,
            store=store,
            paging=plan.paging,
            identity=identity,
            total=plan.total,
            max_pages=plan.max_pages,
            show_progress=self._task.progress,
            # A feed with tombstones may list each change of a record.
            key=() if plan.tombstone else plan.own_key,
        )
        reader.read(replace(listing, parameters=self._parameters) for listing in plan.listings)
        try:
            scratch = self._task.scratch
            return FetchedRecords(self._db, store, plan.key, plan.cursor, plan.tombstone, scratch)
        except EtlError:
            store.discard()
            raise

    def _lacks_records(self, fetched: FetchedRecords) -> bool:
        advertised = self._page_store.progress.advertised
        return bool(advertised) and fetched.count() < advertised

    def _require_complete(self, fetched: FetchedRecords) -> None:
        progress = self._page_store.progress
        url = urls.masked(self._task._address())
        if progress.not_found and not progress.found:
            raise EtlError(f"{url} answered 404 for every parent. Check address().")
        if progress.has_errors and not self._plan.key:
            raise EtlError(
                f"{url} sent errors, so records may be missing. With no primary_key they would "
                "leave the table, so nothing was stored. Run again, or declare the primary_key."
            )
        if self._lacks_records(fetched):
            raise EtlError(
                f"{url} advertises {progress.advertised:,} records, and two reads found only "
                f"{fetched.count():,} different ones. Nothing was stored. Check the `paging` and "
                "the primary_key, and have the server sort the records by their key."
            )

    def _may_have_skipped(self, fetched: FetchedRecords) -> bool:
        """Whether a record that seems deleted may only have shifted to a page already read."""
        progress, plan = self._page_store.progress, self._plan
        if self._parameters or not plan.key or plan.paging.is_stable or progress.is_confirming:
            return False
        if self._changes.is_first or progress.has_errors or not progress.has_several_pages:
            return False
        return bool(self._db.execute(f"{self._changes.deleted(fetched.rows)} LIMIT 1").fetchall())

    # Storing

    def _store(self, fetched: FetchedRecords) -> Counter[str]:
        plan, batches, before = self._plan, self._batches, self._batches.count()
        checkpoint = self._next_checkpoint(fetched)
        cursor = {records.KEY_FIELDS: list(plan.key), "checkpoint": asdict(checkpoint)}
        rows, counts = fetched.rows, Counter(rows_read=fetched.count())
        if plan.key:
            present = None if self._parameters or self._page_store.progress.has_errors else rows
            if plan.tombstone:
                # A server may send a tombstone again, or one for a record that we never had.
                unknown = self._changes.unknown(f"FROM ({rows}) WHERE {DELETED}")
                rows = f"({rows}) EXCEPT ALL ({unknown})"
            self._changes.store(rows, cursor, present)
        elif checkpoint.checksum != self._last.checksum:
            draft = duck.literal(str(batches.draft))
            self._db.execute(f"COPY ({rows}) TO {draft} (FORMAT parquet, USE_TMP_FILE false)")
            batches.add(cursor, complete=True)
        self._state.write(after=batches.digest, checkpoint=asdict(checkpoint))
        tally = f"count(*) FILTER (NOT {DELETED}), count(*) FILTER ({DELETED})"
        added = records.rows(batches.after(before))
        [(changed, deleted)] = self._db.execute(f"SELECT {tally} FROM ({added})").fetchall()
        return counts + Counter(rows_changed=changed, rows_deleted=deleted)

    def _next_checkpoint(self, fetched: FetchedRecords) -> Checkpoint:
        plan, last, progress = self._plan, self._last, self._page_store.progress
        if not plan.key:
            return replace(last, checksum=fetched.checksum())
        if not (cursor := plan.cursor) or progress.has_errors:
            return last
        newest = fetched.newest()
        if newest and cursor.unit != "counter":
            took = timedelta(seconds=max(progress.paused_at - progress.began_at, 0))
            began = datetime.fromtimestamp(progress.began_on_server_at or progress.began_at, UTC)
            newest = cursor.mark(newest, took, began)
        # After a restore from a backup, a complete read has to take the cursor back.
        reached = cursor.latest(last.reached, newest) if self._parameters else newest
        is_lower = not reached or cursor.latest(last.reached, reached) != reached
        must_repeat = self._may_have_missed_a_change(cursor, fetched) and not is_lower
        swept_at = min(progress.began_at, run.started().timestamp())
        return replace(
            last,
            mark=last.reached if must_repeat else reached,
            reached=reached,
            swept_at=last.swept_at if self._parameters else swept_at,
        )

    def _may_have_missed_a_change(self, cursor: Since, fetched: FetchedRecords) -> bool:
        """Whether the next read should cover this read's period once more."""
        paging, progress = self._plan.paging, self._page_store.progress
        if not progress.has_several_pages:
            return False
        # Unlike a time, a counter cannot be capped at the start of the read.
        is_in_order = isinstance(paging, Keyset) and paging.field == cursor.field
        if cursor.unit == "counter" and not is_in_order:
            return True
        # Pages may have shifted. The first read is large, so only repeat it if records repeated.
        has_repeats = fetched.count() < progress.extent.records
        return not paging.is_stable and (self._last.reached is not None or has_repeats)
