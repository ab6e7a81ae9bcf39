"""In MySQL and MariaDB an environment has a database on production's server."""

import dataclasses
import functools

from etl.warehouse.environments.server import ServerOverlay
from etl.warehouse.mysql.warehouse import MySQL


class MySQLOverlay(ServerOverlay):
    dialect = MySQL.dialect
    catalog = MySQL.catalog
    contents = {**ServerOverlay.contents, "events": "event"}
    groups_long_text = False
    production: MySQL

    @property
    def home(self) -> str:
        return self.production._address.database

    @functools.cached_property
    def own(self) -> MySQL:
        own = MySQL(self.production._url)
        own._url = f"{self._url}#own"
        own._address = dataclasses.replace(own._address, database=self.schema)
        return own

    def _qualifiers(self) -> list[tuple[str, ...]]:
        return [(self.home.lower(),)]
