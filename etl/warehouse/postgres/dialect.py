"""PostgreSQL's SQL dialect, and its hashes of rows."""

from collections.abc import Mapping, Sequence

from etl.core.digests import digest
from etl.warehouse.dialect import Dialect

# The hash of each type, given the column and a seed. Hashing values as text takes nearly three
# times as long. The server's hash folds a BIGINT into 32 bits and ignores the sign of a decimal, so
# those two are mixed with the value again.
_HASHES = {
    "BOOLEAN": "hashint4extended({0}::int, {1})",
    "SMALLINT": "hashint4extended({0}, {1})",
    "INTEGER": "hashint4extended({0}, {1})",
    "BIGINT": "hashint8extended({0}, {0} # {1})",
    "DOUBLE": "hashfloat8extended({0}, {1})",
    "DECIMAL": "hashint8extended(({0} < 0)::int, hash_numeric_extended({0}, {1}))",
    "DATE": "timestamp_hash_extended({0}, {1})",
    "TIMESTAMP": "timestamp_hash_extended({0}, {1})",
}
_AS_TEXT = "hashtextextended({0}::text, {1})"


class PostgresDialect(Dialect):
    family = "postgres"
    casts = {"DOUBLE": "DOUBLE PRECISION"}

    def row_hash(self, columns: Sequence[str]) -> str:
        return f"hashtextextended(ROW({', '.join(columns)})::text, 0)"

    def typed_row_hash(self, columns: Mapping[str, str]) -> str:
        parts = []
        for place, (column, kind) in enumerate(columns.items()):
            seed, of_null = (int(digest([place, n])[:15], 16) for n in range(2))
            of_value = _HASHES.get(kind.partition("(")[0], _AS_TEXT).format(column, seed)
            parts.append(f"coalesce({of_value}, {of_null})")
        # Hashed once more, or the sum would miss values that move between rows.
        return f"hashint8extended(0, {' # '.join(parts)})"
