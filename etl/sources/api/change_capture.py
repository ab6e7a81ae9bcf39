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
from etl.sources import records, urls
from etl.sources.api.client import Client, Listing
from etl.sources.api.cursor import Since
from etl.sources.api.fetched_records import Received
from etl.sources.api.page_reader import Reader
from etl.sources.api.page_store import Progress, Spool
from etl.sources.api.paging import Keyset, Paging
from etl.sources.api.replies import Path
from etl.sources.changes import Changes
from etl.sources.source import Source
from etl.sources.tables.columns import DELETED
from etl.storage.state import StateFile

FORMAT = 1
# With no cursor, nothing tells what has changed on the pages that an earlier run read. So a short
# or an old read starts again.
_FEWEST_PAGES_TO_RESUME = 10
_LONGEST_PAUSE = timedelta(hours=12)
# A daily run that starts a minute early must not put a daily sweep off for a day.
_DUE_SHARE = 0.98


@dataclass(frozen=True)
class Plan:
    client: Client
    listings: Sequence[Listing]
    # A digest of what is asked.
    request: str
    # The fields of the key, with and without those of a parent.
    key: Sequence[str]
    own_key: Sequence[str]
    paging: Paging
    cursor: Since | None
    total: Path | None
    tombstone: str | None
    max_pages: int


@dataclass(frozen=True)
class Checkpoint:
    """Where the reads have got to. It is in each batch's cursor, and in state/ between batches."""

    request: str = ""
    # The next read starts from `mark`. `reached` is the same, or waits for that read to confirm it.
    mark: str | None = None
    reached: str | None = None
    # When the last complete read began, in Unix time.
    swept_at: float = 0
    # With no key: of all the records.
    checksum: str = ""


def sync(task: Source, plan: Plan) -> dict[str, int]:
    """Returns the counts for the receipt."""
    with duck.connect(task.scratch, shared=True) as db:
        first = _Read(db, task, plan, is_forced=task.is_forced)
        counts = first.run()
        if first.is_resumed and plan.cursor:
            # Its first pages are as old as the run that read them.
            counts.update(_Read(db, task, plan, is_forced=False).run())
    return dict(counts)


class _Read:
    def __init__(self, db: duck.Connection, task: Source, plan: Plan, *, is_forced: bool) -> None:
        self._db, self._task, self._plan, self._batches = db, task, plan, task.output()
        folder = data_dir() / "state/api" / digest(self._batches.key)
        self._state = StateFile(folder / "checkpoint.json", FORMAT)
        self._changes = Changes(db, self._batches, [*map(records.column_name, plan.key)])
        known = Checkpoint(plan.request) if is_forced else self._checkpoint()
        self._last = Checkpoint(plan.request) if self._changes.is_first else known
        self._parameters = self._since()
        self._scope = digest([plan.request, self._batches.digest, self._parameters])
        self._spool = Spool(folder / "pages", self._fresh())
        if is_forced or not self._is_worth_resuming(self._spool.progress):
            self._spool.progress = self._fresh()
        self.is_resumed = bool(self._spool.progress.pages)

    def run(self) -> Counter[str]:
        progress = self._spool.progress
        if self.is_resumed:
            began = datetime.fromtimestamp(progress.began_at, UTC)
            log.info("resuming  after %d pages, read from %s UTC on", progress.pages, f"{began:%c}")
        received = self._read()
        if self._lacks_records(received):
            # A deletion and an insertion during the read leave the total as it was.
            self._spool.progress = self._fresh()
            received = self._read()
        try:
            self._require_whole(received)
        except EtlError:
            self._spool.discard()
            raise
        if self._may_have_skipped(received):
            progress = self._spool.progress
            progress.is_confirming, progress.done, progress.advertised = True, None, 0
            received = self._read()
        try:
            return self._store(received)
        finally:
            self._spool.discard()

    # What to read

    def _checkpoint(self) -> Checkpoint:
        last, state = self._batches.last(), self._state.read()
        if last and not records.are_records([last]):
            family = self._task.task_family
            raise EtlError(
                f"The batches in {self._batches} were not stored by an etl.ApiFetch. Run once with "
                f"--start-over {family}, which keeps them and their table under dated names."
            )
        stored = last and (state if state.get("after") == last.digest else last.cursor)
        known = Checkpoint(**stored["checkpoint"]) if stored else Checkpoint()
        return known if known.request == self._plan.request else Checkpoint(self._plan.request)

    def _since(self) -> dict[str, str | int]:
        """The cursor's parameter, or nothing for a complete read."""
        cursor, last = self._plan.cursor, self._last
        age = run.started().timestamp() - last.swept_at
        if not (
            cursor and last.mark and 0 <= age < _DUE_SHARE * cursor.sweep_every.total_seconds()
        ):
            return {}
        return {cursor.parameter: cursor.start(last.mark)}

    def _fresh(self) -> Progress:
        return Progress(self._scope, time.time())

    def _is_worth_resuming(self, progress: Progress) -> bool:
        is_recent = time.time() - progress.paused_at < _LONGEST_PAUSE.total_seconds()
        is_long = progress.pages >= _FEWEST_PAGES_TO_RESUME
        is_needed = self._plan.cursor or progress.was_throttled or (is_long and is_recent)
        return bool(progress.pages and is_needed)

    # Reading

    def _read(self) -> Received:
        plan, spool = self._plan, self._spool
        # A record that is sorted by its time, and edited, is elsewhere from then on.
        identity = [*plan.own_key, *([plan.cursor.field] if plan.cursor else [])]
        reader = Reader(
            *(plan.client, spool, plan.paging, identity, plan.total, plan.max_pages),
            self._task.progress,
            # A feed with tombstones may list each change of a record.
            key=() if plan.tombstone else plan.own_key,
        )
        reader.read(replace(listing, parameters=self._parameters) for listing in plan.listings)
        try:
            scratch = self._task.scratch
            return Received(self._db, spool, plan.key, plan.cursor, plan.tombstone, scratch)
        except EtlError:
            spool.discard()
            raise

    def _lacks_records(self, received: Received) -> bool:
        advertised = self._spool.progress.advertised
        return bool(advertised) and received.count() < advertised

    def _require_whole(self, received: Received) -> None:
        progress = self._spool.progress
        url = urls.masked(self._task._address())
        if progress.not_found and not progress.found:
            raise EtlError(f"{url} answered 404 for every parent. Check address().")
        if progress.has_errors and not self._plan.key:
            raise EtlError(
                f"{url} sent errors, so records may be missing. With no primary_key they would "
                "leave the table, so nothing was stored. Run again, or declare the primary_key."
            )
        if self._lacks_records(received):
            raise EtlError(
                f"{url} advertises {progress.advertised:,} records, and two reads found only "
                f"{received.count():,} different ones. Nothing was stored. Check the `paging` and "
                "the primary_key, and have the server sort the records by their key."
            )

    def _may_have_skipped(self, received: Received) -> bool:
        """A record that a deletion has moved to an earlier page looks deleted too."""
        progress, plan = self._spool.progress, self._plan
        if self._parameters or not plan.key or plan.paging.is_stable or progress.is_confirming:
            return False
        if self._changes.is_first or progress.has_errors or not progress.has_several_pages:
            return False
        return bool(self._db.execute(f"{self._changes.deleted(received.rows)} LIMIT 1").fetchall())

    # Storing

    def _store(self, received: Received) -> Counter[str]:
        plan, batches, before = self._plan, self._batches, self._batches.count()
        checkpoint = self._next_checkpoint(received)
        cursor = {records.KEY_FIELDS: list(plan.key), "checkpoint": asdict(checkpoint)}
        rows, counts = received.rows, Counter(rows_read=received.count())
        if plan.key:
            present = None if self._parameters or self._spool.progress.has_errors else rows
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

    def _next_checkpoint(self, received: Received) -> Checkpoint:
        plan, last, progress = self._plan, self._last, self._spool.progress
        if not plan.key:
            return replace(last, checksum=received.checksum())
        if not (cursor := plan.cursor) or progress.has_errors:
            return last
        newest = received.newest()
        if newest and cursor.unit != "counter":
            took = timedelta(seconds=max(progress.paused_at - progress.began_at, 0))
            began = datetime.fromtimestamp(progress.began_on_server_at or progress.began_at, UTC)
            newest = cursor.mark(newest, took, began)
        # After a restore from a backup, a complete read has to take the cursor back.
        reached = cursor.latest(last.reached, newest) if self._parameters else newest
        is_lower = not reached or cursor.latest(last.reached, reached) != reached
        swept_at = min(progress.began_at, run.started().timestamp())
        return replace(
            last,
            mark=last.reached if self._is_doubtful(cursor, received) and not is_lower else reached,
            reached=reached,
            swept_at=last.swept_at if self._parameters else swept_at,
        )

    def _is_doubtful(self, cursor: Since, received: Received) -> bool:
        """Whether it may have missed a change, so that the next read should cover it once more."""
        paging, progress = self._plan.paging, self._spool.progress
        if not progress.has_several_pages:
            return False
        # Unlike a time, a counter cannot be held to the start of the read.
        is_in_order = isinstance(paging, Keyset) and paging.field == cursor.field
        if cursor.unit == "counter" and not is_in_order:
            return True
        # Pages may have shifted. To repeat the whole first read, it takes a sign that they did.
        has_repeats = received.count() < progress.extent.records
        return not paging.is_stable and (self._last.reached is not None or has_repeats)
