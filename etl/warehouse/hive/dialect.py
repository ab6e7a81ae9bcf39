"""Hive's SQL dialect."""

import re
from collections.abc import Sequence

from etl.core.errors import EtlError
from etl.warehouse.dialect import Dialect


class HiveDialect(Dialect):
    family = "hive"
    own_schema = "current_database()"
    casts = {"VARCHAR": "STRING"}
    # These run programs or Java methods on the server.
    writes = Dialect.writes | {"TRANSFORM", "REFLECT", "TRY_REFLECT", "JAVA_METHOD"}

    def name(self, identifier: str) -> str:
        if "${" in identifier:
            raise EtlError(f"Hive would take the name {identifier} for a variable. Rename it.")
        return "`" + identifier.replace("`", "``") + "`"

    def text(self, value: str) -> str:
        # The server fills in ${...} even within quotes.
        return "'" + re.sub(r"['\\$;\x00-\x1f]", lambda m: f"\\u{ord(m[0]):04x}", value) + "'"

    def row_hash(self, columns: Sequence[str]) -> str:
        # Hive's hash() is linear, so its sum would miss values that move between rows.
        values = ", ".join(f"coalesce(md5(CAST({column} AS STRING)), '')" for column in columns)
        return f"CAST(conv(substr(md5(concat_ws(',', {values})), 1, 15), 16, 10) AS DECIMAL(20,0))"
