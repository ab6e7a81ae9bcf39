"""In DuckDB an environment has a file of its own. Production's file is opened read-only."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from etl.core import duck
from etl.core.digests import digest
from etl.core.settings import data_dir
from etl.warehouse.base import Chunks
from etl.warehouse.duckdb.warehouse import DuckDB
from etl.warehouse.environments.overlay import Overlay, notes_folder
from etl.warehouse.session import Session

_SYSTEM_SCHEMAS = ("information_schema", "pg_catalog")


class DuckDBOverlay(Overlay):
    dialect = DuckDB.dialect
    catalog = DuckDB.catalog
    is_on_server = False
    production: DuckDB

    @functools.cached_property
    def own(self) -> DuckDB:
        # The name stays the same when the data folder moves.
        suffix = digest(str(self.production.path).removeprefix(str(data_dir())))[:8]
        return DuckDB(f"duckdb:///{notes_folder(self.environment)}/environment_{suffix}.duckdb")

    def _exists(self) -> bool:
        return self.own.path.exists()

    def _create(self) -> None:
        """Do nothing: the first load creates the file."""

    def drop(self) -> list[str]:
        """Do nothing: the file is removed with the environment's folder."""
        return []

    @property
    def own_schema(self) -> str:
        return f"{self.own.path.stem}.main"

    @property
    def production_schema(self) -> str:
        return f"{duck.name(self.production.database_name)}.main"

    def _qualifiers(self) -> list[tuple[str, ...]]:
        database = self.production.database_name
        return [("main",), (database,), (database, "main")]

    def _production_source(
        self, qualifier: tuple[str, ...], table: str, spelled: str
    ) -> str | None:
        # Another schema of production's file.
        database = self.production.database_name
        if len(qualifier) == 1 and qualifier[0] not in (database, *_SYSTEM_SCHEMAS):
            return f"{duck.name(database)}.{spelled}"
        return super()._production_source(qualifier, table, spelled)

    def select_across(self, statement: str) -> Chunks:
        with self._with_production(self.own._session(), self.production_schema) as session:
            session.forbid_writes()
            yield from session.select(statement)

    @contextlib.contextmanager
    def writing(self, scratch: Path) -> Iterator[Session]:
        # A model may call production's macros.
        search_path = f"{self.own_schema},{self.production_schema}"
        with self._with_production(super().writing(scratch), search_path) as session:
            yield session
            # The engine is kept for later work, and must not keep production's file open.
            detach = f"DETACH DATABASE IF EXISTS {duck.name(self.production.database_name)}"
            session.run(f"COMMIT; USE {self.own_schema}; {detach}; BEGIN")

    @contextlib.contextmanager
    def _with_production(
        self, own: contextlib.AbstractContextManager[Session], search_path: str
    ) -> Iterator[Session]:
        """Attach production's file to the environment's session.

        Production's lock is taken after the environment's, and held until the session has closed.
        """
        with contextlib.ExitStack() as held, own as session:
            if self.production.path.exists():
                held.enter_context(self.production._locked("a query"))
                path = duck.literal(str(self.production.path))
                name = duck.name(self.production.database_name)
                session.run(f"ATTACH {path} AS {name} (READ_ONLY)")
                session.run(f"SET search_path = {duck.literal(search_path)}")
            yield session
