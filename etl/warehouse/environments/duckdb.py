"""In DuckDB an environment has a file of its own, and production's is only ever opened to read."""

import contextlib
import functools
from collections.abc import Iterator

from etl.core import duck
from etl.core.digests import digest
from etl.core.settings import data_dir
from etl.warehouse.base import Chunks
from etl.warehouse.duckdb import DuckDB
from etl.warehouse.environments.overlay import Overlay, notes_folder
from etl.warehouse.session import Session


class DuckDBOverlay(Overlay):
    dialect = DuckDB.dialect
    catalog = DuckDB.catalog
    is_on_server = False
    production: DuckDB

    @functools.cached_property
    def own(self) -> DuckDB:
        # The name stays the same when the data folder moves.
        mark = digest(str(self.production.path).removeprefix(str(data_dir())))[:8]
        return DuckDB(f"duckdb:///{notes_folder(self.environment)}/environment_{mark}.duckdb")

    def _exists(self) -> bool:
        return self.own.path.exists()

    def _create(self) -> None:
        """The first load creates the file."""

    def drop(self) -> list[str]:
        """The file goes with the environment's folder."""
        return []

    def own_name(self, table: str) -> str:
        return f"{self.own.path.stem}.main.{duck.name(table)}"

    def production_name(self, table: str) -> str:
        return f"{duck.name(self._database)}.main.{duck.name(table)}"

    @property
    def _database(self) -> str:
        """What DuckDB itself calls production's file."""
        name = self.production.path.name.lstrip(".").partition(".")[0].lower()
        return f"{name}_db" if name in ("main", "temp", "system") else name

    def _qualifiers(self) -> list[tuple[str, ...]]:
        return [("main",), (self._database,), (self._database, "main")]

    def select_across(self, statement: str) -> Chunks:
        with self.own._session() as session, self._attached(session) as is_attached:
            if is_attached:
                session.run(f"USE {duck.name(self._database)}")
            session.forbid_writes()
            yield from session.select(statement)

    @contextlib.contextmanager
    def _attached(self, session: Session) -> Iterator[bool]:
        """Production's file, if there is one. It is always locked after the environment's own."""
        if not self.production.path.exists():
            yield False
            return
        path, name = duck.literal(str(self.production.path)), duck.name(self._database)
        with self.production._locked("a query"):
            session.run(f"ATTACH {path} AS {name} (READ_ONLY)")
            yield True
