"""MySQL's SQL dialect."""

from collections.abc import Sequence

from etl.warehouse.dialect import Dialect


class MySQLDialect(Dialect):
    family = "mysql"
    own_schema = "database()"
    casts = {
        "INTEGER": "SIGNED",
        "BIGINT": "SIGNED",
        "VARCHAR": "CHAR",
        "TIMESTAMP": "DATETIME(6)",
    }
    refused = ("#",)

    def join_key(self, column: str) -> str:
        # The server indexes a subquery's columns for a join, but not those of long text.
        return f"md5({column})"

    def row_hash(self, columns: Sequence[str]) -> str:
        values = ", ".join(f"coalesce(md5({column}), '')" for column in columns)
        return f"CAST(conv(left(md5(concat_ws(',', {values})), 15), 16, 10) AS UNSIGNED)"
