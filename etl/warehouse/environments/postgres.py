"""In PostgreSQL an environment has a schema in production's database.

Nothing in it refers to a table of production's, as a view would: that would block a change of the
table's columns.
"""

import functools

from etl.core.errors import EtlError
from etl.warehouse.environments.server import ServerOverlay
from etl.warehouse.postgres.warehouse import Postgres


class PostgresOverlay(ServerOverlay):
    dialect = Postgres.dialect
    catalog = Postgres.catalog
    production: Postgres

    @functools.cached_property
    def home(self) -> str:
        with self.production._session() as session:
            [(schema,)] = session.run("SELECT current_schema()")
        if schema is None:
            raise EtlError(f"{self.production}: create the schema that the search_path names.")
        return str(schema)

    @functools.cached_property
    def own(self) -> Postgres:
        own = Postgres(self.production._url)
        own._url, own.schema = f"{self._url}#own", self.schema
        return own

    def _qualifiers(self) -> list[tuple[str, ...]]:
        return [
            (self.home.lower(),),
            (self.production._address.database.lower(), self.home.lower()),
        ]
