"""On a server an environment has a schema of its own, named after production's."""

import abc
import functools
from typing import ClassVar

from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.warehouse.base import Chunks
from etl.warehouse.database import Database
from etl.warehouse.environments.overlay import Overlay
from etl.warehouse.schema import MAX_NAME_BYTES
from etl.warehouse.session import Session
from etl.warehouse.table_mark import TableMark

# A table that marks a schema as an environment's. Its row says whether etl created the schema.
MARKER = "_etl_environment"


class ServerOverlay(Overlay):
    # The views of the information schema that list what a schema holds, and their columns' prefix.
    contents: ClassVar[dict[str, str]] = {"tables": "table", "routines": "routine"}

    def __init__(self, production: Database, name: str) -> None:
        super().__init__(production, name)
        self._is_known_to_exist = False

    @property
    @abc.abstractmethod
    def home(self) -> str:
        """The schema of production's tables."""

    @functools.cached_property
    def schema(self) -> str:
        suffix = f"_env_{self.environment}"
        fits = len(f"{self.home}{suffix}".encode()) <= MAX_NAME_BYTES
        return f"{self.home if fits else f'etl_{digest(self.home)[:16]}'}{suffix}"

    @property
    def own_schema(self) -> str:
        return self.dialect.name(self.schema)

    @property
    def production_schema(self) -> str:
        return self.dialect.name(self.home)

    def select_across(self, statement: str) -> Chunks:
        return self.production._select(statement)

    def _exists(self) -> bool:
        if not self._is_known_to_exist:
            schema = self.dialect.literal(self.schema)
            with self.production._session() as session:
                self._is_known_to_exist = bool(
                    session.run(
                        "SELECT 1 FROM information_schema.tables "
                        f"WHERE table_schema = {schema} AND table_name = '{MARKER}'"
                    )
                )
        return self._is_known_to_exist

    def _object_names(self, session: Session) -> list[str]:
        """The names of all tables, routines and the like in the environment's schema."""
        schema = self.dialect.literal(self.schema)
        queries = (
            f"SELECT {kind}_name FROM information_schema.{view} WHERE {kind}_schema = {schema}"
            for view, kind in self.contents.items()
        )
        return sorted(name for query in queries for (name,) in session.run(query))

    def _create(self) -> None:
        schema, marker = self.schema, self.own_name(MARKER)
        with self.production._session(write=True) as session, session.transaction():
            session.lock(MARKER, self.environment)
            if MARKER in (held := self._object_names(session)):
                return
            if held:
                raise EtlError(
                    f"{self.production} has a schema {schema} that no environment made, with "
                    f"{held[0]} in it. It was left alone. Give the environment another name."
                )
            # An administrator may have created the schema, for a user who is not allowed to.
            is_new = not session.run(
                "SELECT 1 FROM information_schema.schemata "
                f"WHERE schema_name = {self.dialect.literal(schema)}"
            )
            if is_new:
                session.run(f"CREATE SCHEMA {self.own_schema}")
            session.run(f"CREATE TABLE {marker} (created_schema INTEGER PRIMARY KEY)")
            session.run(f"INSERT INTO {marker} VALUES ({is_new:d})")

    def drop(self) -> list[str]:
        if not self._exists():
            return []
        with self.own._session(write=True) as session:
            with session.transaction():
                marks = session.marks()
            for table, text in marks.items():
                if TableMark.read(table, text) or (table.startswith("_etl_") and table != MARKER):
                    # One at a time, since each partition takes some of the server's locks.
                    with session.transaction():
                        session.alter(table, f"DROP TABLE {self.own_name(table)}")
        with self.production._session(write=True) as session, session.transaction():
            if others := [name for name in self._object_names(session) if name != MARKER]:
                return [f"{self.schema}.{name}" for name in others]
            marker = self.own_name(MARKER)
            was_created = session.run(f"SELECT 1 FROM {marker} WHERE created_schema = 1")
            session.run(f"DROP TABLE {marker}")
            if was_created:
                session.run(f"DROP SCHEMA {self.own_schema}")
        self._is_known_to_exist = False
        return []
