"""Rows in the types that every warehouse holds unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from etl.core import duck, parquet_types
from etl.core.errors import EtlError
from etl.sources.rows import Rows
from etl.sources.tables.parquet import has_wide_decimals
from etl.stage.checks import Check
from etl.warehouse.schema import Schema, check_names, match_columns, portable_type

# PostgreSQL cannot index much more.
MAX_KEY_BYTES = 2000

_IN_YEARS = "{0} NOT BETWEEN '0001-01-01' AND '9999-12-31 23:59:59.999999'"
# Values that any warehouse would refuse or alter are refused for all of them. By type: the SQL
# that finds such a value, what to call it, and the remedy.
_UNFIT = {
    "DOUBLE": ("NOT isfinite({0})", "NaN or infinity", "Make such values NULL"),
    "VARCHAR": ("contains({0}, chr(0))", "a NUL character", "Replace chr(0)"),
    "DATE": (_IN_YEARS, "a date outside the years 1 to 9999", "Make such values NULL"),
    "TIMESTAMP": (_IN_YEARS, "a time outside the years 1 to 9999", "Make such values NULL"),
}


def portable(
    rows: Rows,
    db: duck.Connection,
    constants: Mapping[str, object] | None = None,
    *,
    guard: bool = True,
) -> Rows:
    """The rows in types that every warehouse has, led by a partition's `constants`.

    Reading them raises at a value that some warehouse cannot store, such as NaN. Without the
    `guard` such values pass, for rows that have yet to be checked.
    """
    # A number's own size must not decide its column's type.
    fixed = {
        column: duck.literal(value) + ("::BIGINT" if type(value) is int else "")
        for column, value in (constants or {}).items()
    }
    own = _describe(db, rows.sql)
    has_floats = any("DOUBLE" in kind for _, kind in own)
    if rows.files and has_floats and has_wide_decimals(db, *rows.files):
        raise EtlError(
            f"{rows.files[0].name} has a decimal of more than 38 digits, which would be rounded. "
            "Write it as a smaller decimal or as text, or declare the load's columns."
        )
    own = [(column, kind) for column, kind in own if column.lower() not in map(str.lower, fixed)]
    lead = ", ".join(f"{value} AS {duck.name(column)}" for column, value in fixed.items())
    found = [*(_describe(db, f"SELECT {lead}") if fixed else []), *own]
    check_names([column for column, _ in found])
    schema = {column: portable_type(column, kind) for column, kind in found}
    values = ", ".join(
        f"{fixed.get(name) or _converted(name, kind, schema[name], guard)} AS {duck.name(name)}"
        for name, kind in found
    )
    sql = f"SELECT {values} FROM {rows.subquery} AS given"
    return Rows(sql, columns=schema, count=rows.count, is_stored=rows.is_stored)


def only(rows: Rows, columns: Sequence[str]) -> Rows:
    """Some columns of rows whose `columns` are known."""
    types = {name: rows.columns[name] for name in match_columns(columns, rows.columns, "the rows")}
    sql = f"SELECT {', '.join(map(duck.name, types))} FROM {rows.subquery} AS whole"
    return replace(rows, sql=sql, columns=types, files=())


def require_key(rows: Rows, db: duck.Connection, key: Sequence[str]) -> None:
    """Raise if the key is NULL in a row, repeats, or is too long for an index."""
    keys, names = only(rows, key), [duck.name(column) for column in key]
    has_text = "VARCHAR" in keys.columns.values()
    fault = db.execute(
        f"""
        SELECT CASE
            WHEN {" OR ".join(f"{name} IS NULL" for name in names)} THEN 'is NULL'
            WHEN {has_text} AND strlen(concat({", ".join(names)})) > {MAX_KEY_BYTES}
                THEN 'is longer than {MAX_KEY_BYTES} bytes'
            WHEN count(*) > 1 THEN 'repeats'
        END AS _etl_fault, left(concat_ws(', ', {", ".join(names)}), 80)
        FROM {keys.subquery} GROUP BY {", ".join(names)}
        HAVING _etl_fault IS NOT NULL ORDER BY ALL LIMIT 1
        """
    ).fetchone()
    if fault:
        raise EtlError(
            f"The key ({', '.join(key)}) {fault[0]} in the new rows, at ({fault[1]}). "
            "Nothing was loaded. Quarantine such rows, or choose another key."
        )


def storable(schema: Schema) -> list[Check]:
    """Checks that find the values which the guard of `portable()` would raise at."""
    return [
        Check(
            f"the rule against {_UNFIT[kind][1]}",
            "fail",
            (column,),
            _UNFIT[kind][0].format(duck.name(column)),
        )
        for column, kind in schema.items()
        if kind in _UNFIT
    ]


def _describe(db: duck.Connection, sql: str) -> list[tuple[str, str]]:
    relation = db.sql(sql)
    return list(zip(relation.columns, map(str, relation.types), strict=True))


def _converted(column: str, found: str, kind: str, guard: bool) -> str:
    value = f"given.{duck.name(column)}"
    if found.endswith("]") or found.startswith(("STRUCT", "MAP")):
        value = f"to_json({value})"
    if found in ("HUGEINT", "UHUGEINT"):
        value = parquet_types.as_widest_integer(value, column)
    elif found in ("TIMESTAMP_NS", "TIMESTAMPTZ_NS"):
        value = _whole_microseconds(value, column)
    elif found != kind:
        value = f"CAST({value} AS {kind})"
    if kind not in _UNFIT or not guard:
        return value
    test, what, remedy = _UNFIT[kind]
    message = (
        f"The column {column} holds {what}, which not every warehouse can store. "
        f"Nothing was loaded. {remedy} in the query, or quarantine those rows."
    )
    return f"CASE WHEN {test.format(value)} THEN error({duck.literal(message)}) ELSE {value} END"


def _whole_microseconds(value: str, column: str) -> str:
    message = (
        f"The column {column} holds nanoseconds, which not every warehouse can store. Nothing was "
        'loaded. To round them, declare it as etl.Column("TIMESTAMP", round=True), or cast it to '
        "TIMESTAMP in the query."
    )
    return (
        f"CASE WHEN epoch_ns({value}) % 1000 <> 0 THEN error({duck.literal(message)}) "
        f"ELSE CAST({value} AS TIMESTAMP) END"
    )
