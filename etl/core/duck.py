"""Opens DuckDB connections, and quotes names, values and paths for DuckDB's SQL."""

import contextlib
import datetime
import decimal
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from etl.core import memory
from etl.core.errors import EtlError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# DuckDB is imported only once there is work for it.
Connection: TypeAlias = "DuckDBPyConnection"

_DAMAGED = (
    "\nAn input file is damaged. Import a sound copy, or fetch it again with `etl run --force`."
)
# Matched by its text, because at a commit DuckDB raises it as another type of error.
_OUT_OF_MEMORY = re.compile("failed to (allocate data|pin block)|could not allocate block")
_VALUE = re.compile(rb"\$(\w+)")
# Starting an engine costs more than most queries. One that has worked for longer than this is not
# kept, since it may hold much memory.
_MOST_SECONDS_TO_REUSE = 0.5
_RESERVED = ('"main"', '"memory"', '"system"', '"temp"')
# By process id, since another thread may hand back an engine just as this process forks.
_idle: dict[int, list[Connection]] = defaultdict(list)


@contextlib.contextmanager
def connect(
    scratch: Path | None = None,
    database: Path | None = None,
    *,
    read_only: bool = False,
    shared: bool = False,
) -> Iterator[Connection]:
    """Open a connection that uses UTC, downloads nothing, spills to `scratch` and raises EtlError.

    Keep it short, since it does not survive a fork. `shared` reuses a running DuckDB instance,
    which is quicker. Use it only if you attach nothing, and change no setting but `threads`.
    """
    open_connection = _borrowed if shared and (scratch or not database) else _start
    with explaining(), open_connection(scratch, database, read_only) as connection:
        yield connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Raise DuckDB's errors in a block as EtlError."""
    import duckdb

    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        # This is what DuckDB makes of Ctrl-C during a query.
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise
    except duckdb.Error as error:
        raise explained(error) from error


def explained(error: Exception) -> EtlError:
    """Return a DuckDB error as an EtlError, with a remedy where one is known."""
    if _OUT_OF_MEMORY.search(str(error)):
        return memory.OutOfMemory()
    remedy = _DAMAGED if re.search("TProtocolException|[Dd]ecompress", str(error)) else ""
    return EtlError(f"DuckDB: {error}{remedy}")


def _start(scratch: Path | None, database: Path | None, read_only: bool) -> Connection:
    import duckdb

    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
        "memory_limit": f"{memory.limit()}B",
    }
    if scratch or not database:
        config["temp_directory"] = _spill_folder(scratch)
    return duckdb.connect(database or ":memory:", read_only, config)


def _spill_folder(scratch: Path | None) -> str:
    return str(scratch / "spill") if scratch else ""


@contextlib.contextmanager
def _borrowed(scratch: Path | None, database: Path | None, read_only: bool) -> Iterator[Connection]:
    """Attach a database to an idle DuckDB instance, which is kept for reuse unless this fails."""
    import duckdb

    with contextlib.ExitStack() as cleanup:
        engine = cleanup.enter_context(_idle_engine(scratch) or _start(scratch, None, False))
        began = time.monotonic()
        # Use the name that DuckDB gives a file when it opens it, since users' views may contain it.
        own = name(database.name.lstrip(".").partition(".")[0] if database else "own")
        if own.lower() in _RESERVED:
            own = f'{own[:-1]}_db"'
        attach = f"ATTACH {literal(str(database or ':memory:'))} AS {own}"
        if read_only:
            attach += " (READ_ONLY)"
        with engine.cursor() as connection:
            yield connection.execute(f"{attach}; USE {own}")
        # All has been committed, so a checkpoint that finds the disk full loses nothing.
        with contextlib.suppress(duckdb.Error):
            engine.execute(f"DETACH {own}; RESET threads")
            # This fails for an engine that has spilled, which has to close to clear its folder.
            engine.execute("SET temp_directory = ''")
            if time.monotonic() - began < _MOST_SECONDS_TO_REUSE:
                _idle[os.getpid()].append(engine)
                cleanup.pop_all()


def _idle_engine(scratch: Path | None) -> "Connection | None":
    try:
        engine = _idle[os.getpid()].pop()
    except IndexError:
        return None
    engine.execute(f"SET temp_directory = {literal(_spill_folder(scratch))}")
    return engine.execute(f"SET memory_limit = '{memory.limit()}B'")


def _close_idle() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _idle[os.getpid()].pop().close()


os.register_at_fork(before=_close_idle)


def name(identifier: str) -> str:
    """Quote any text as the name of a column or a table."""
    return '"' + identifier.replace('"', '""') + '"'


def names(identifiers: Iterable[str]) -> str:
    """Several of `name()`, with commas between them."""
    return ", ".join(map(name, identifiers))


def literal(value: object) -> str:
    """Return a value as SQL, for places that take no bound parameter, such as a view or COPY."""
    match value:
        case None:
            return "NULL"
        case bool() | int() | decimal.Decimal():
            return f"({value})"
        case float():
            return f"'{value!r}'::DOUBLE"
        case datetime.datetime():
            return f"{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'} '{value.isoformat()}'"
        case datetime.date():
            return f"DATE '{value.isoformat()}'"
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case str():
            return "'" + value.replace("'", "''") + "'"
    raise TypeError(f"{type(value).__name__} has no spelling in SQL")


def bound(sql: str, values: Mapping[str, object]) -> str:
    """Return the query with a typed literal for each `$name`, and no closing semicolon.

    A prepared statement would tie it to one connection, and a warehouse loads through its own.
    """
    import duckdb

    text, is_end = sql.encode(), True
    for at, kind in reversed(duckdb.tokenize(sql)):
        if kind == duckdb.token_type.comment or text[at : at + 2] in (b"--", b"/*"):
            continue
        is_end = is_end and text[at : at + 1] == b";"
        if is_end:
            text = text[:at] + b" " + text[at + 1 :]
        elif kind != duckdb.token_type.string_const and (found := _VALUE.match(text, at)):
            text = text[:at] + _value_of(found[1].decode(), values).encode() + text[found.end() :]
    return text.decode()


def _value_of(key: str, values: Mapping[str, object]) -> str:
    if key not in values:
        known = ", ".join(f"${key}" for key in values) or "none"
        raise EtlError(f"The query uses ${key}, and the parameters are: {known}.")
    try:
        # After IN, brackets would make a list one value.
        sql = literal(values[key])
        return sql if sql.startswith("[") else f"({sql})"
    except TypeError as error:
        raise EtlError(f"${key} cannot be bound: {error}. Convert it first.") from None


def over(query: str, views: Mapping[str, str]) -> str:
    """Return the query with a common table expression for each of `views`."""
    named = (f"{name(view)} AS NOT MATERIALIZED (\n{sql}\n)" for view, sql in views.items())
    return f"WITH {', '.join(named)}\nSELECT * FROM (\n{query}\n)" if views else query


def files(*paths: str | os.PathLike[str]) -> str:
    """Return the paths as an SQL list for a `read_*` function."""
    return literal(patterns(*paths))


def patterns(*paths: str | os.PathLike[str]) -> list[str]:
    """Escape paths for a `read_*` function, which takes `*`, `?` and `[` for wildcards."""
    return [re.sub(r"([*?\[])", r"[\1]", os.fspath(path)) for path in paths]


def parquet(*paths: str | os.PathLike[str], by_name: bool = True) -> str:
    """Return a table function over Parquet files. Without `by_name`, their columns must match."""
    # Otherwise a folder such as `env=prod` above the data folder would add a column, and a search
    # for NaN would be answered from the footer's minimum and maximum, which leave it out.
    options = f"hive_partitioning = false, can_have_nan = true, union_by_name = {by_name}"
    return f"read_parquet({files(*paths)}, {options})"
