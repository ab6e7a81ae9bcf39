"""Reads all the pages of a query into files, so that an interrupted extract goes on from there."""

import itertools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import etl
from etl import disk, duck
from etl.sfgov.portal import ROW_ID, Description, Portal
from etl.sfgov.state import FORMAT


@dataclass(frozen=True)
class Pages:
    """The pages of one version of a dataset."""

    db: duck.Connection
    portal: Portal
    description: Description
    folder: Path
    progress: Callable[[int], None]

    def read(self, select: str, fields: Sequence[str], conditions: Sequence[str]) -> str:
        """A SELECT of every matching row, as text, numbered in `_nth`."""
        # Pages of unknown version are not mixed with another run's.
        version = self.description.version if any(self.description.version) else etl.started()
        source = [self.portal.url, self.portal.dataset_id, self.description.served.is_stale]
        current = self.folder / etl.digest([FORMAT, source, version])
        # Or an extract that is refused day after day would leave a copy of the dataset each time.
        for outdated in set(self.folder.glob("*")) - {current}:
            shutil.rmtree(outdated)
        folder = current / etl.digest([fields, conditions])
        folder.mkdir(parents=True, exist_ok=True)
        # A kill while the pages were being cleared leaves gaps, and nothing after one counts.
        numbered = (folder / f"{number:08}.parquet" for number in itertools.count())
        pages = list(itertools.takewhile(Path.exists, numbered))
        count, after = self._end_of(pages[-1]) if pages else (0, None)
        # Only an empty page ends it: a portal may serve fewer rows than were asked for.
        while not pages or after:
            page = folder / f"{len(pages):08}.parquet"
            self._fetch(page, select, fields, conditions, after, count)
            pages.append(page)
            before, (count, after) = after, self._end_of(page)
            if after and after == before:
                raise etl.EtlError(f"{self.portal} serves the same page again and again.")
            self.progress(count)
        return f"SELECT * FROM {duck.parquet(*pages)}"

    def _fetch(
        self,
        page: Path,
        select: str,
        fields: Sequence[str],
        conditions: Sequence[str],
        after: str | None,
        count: int,
    ) -> None:
        import duckdb

        body_path, draft = page.with_name("page.json"), disk.draft_of(page)
        # Never from the rows themselves, which leave out their nulls.
        columns = ", ".join(f"{duck.literal(field)}: 'VARCHAR'" for field in [ROW_ID, *fields])
        rows = f"""
            SELECT *, {count} + row_number() OVER () AS _nth
            FROM read_json({duck.files(body_path)}, format = 'array', records = true,
                           columns = {{{columns}}}, hive_partitioning = false)"""

        def convert(body: bytes) -> None:
            body_path.write_bytes(body)
            try:
                self.db.execute(f"COPY ({rows}) TO {duck.literal(str(draft))} (FORMAT parquet)")
            except duckdb.InvalidInputException as error:
                raise ValueError("not rows in JSON") from error

        self.portal.page(self.description, select, conditions, after, convert)
        unnamed = f"SELECT 1 FROM {duck.parquet(draft)} WHERE {duck.name(ROW_ID)} IS NULL LIMIT 1"
        if self.db.execute(unnamed).fetchall():
            raise etl.EtlError(
                f"{self.portal} serves rows without {ROW_ID}, which paging needs. "
                "If the id is of a filtered or grouped view, use its dataset's."
            )
        disk.flush(draft)
        draft.replace(page)

    def _end_of(self, page: Path) -> tuple[int, str | None]:
        # The last row's id, not the largest: ids do not sort as text.
        last = f"SELECT max(_nth), arg_max({duck.name(ROW_ID)}, _nth) FROM {duck.parquet(page)}"
        [(count, row_id)] = self.db.execute(last).fetchall()
        return count or 0, row_id
