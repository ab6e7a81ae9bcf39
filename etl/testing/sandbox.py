"""A run with a data folder, a warehouse and settings of its own, which are removed afterwards."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import tomli_w

from etl.core import run
from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.sources.databases.address import Address
from etl.storage.files import json_safe
from etl.storage.target import OnDisk
from etl.warehouse.base import Warehouse
from etl.warehouse.database import Database
from etl.warehouse.table import Table

# No process schedules this run, so none opens a journal for it.
_NO_SCHEDULER = -1
_DATABASE_IN_URL = re.compile(r"(?<=/)[^/?@]+(?=(\?[^@]*)?$)")


@contextlib.contextmanager
def sandbox(
    settings: Mapping[str, object], server: str | None, now: datetime | None
) -> Iterator[Path]:
    """Start an offline run that sees only these settings. Yields its temporary folder."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etl-test-")))
        (folder / "settings.toml").write_text(tomli_w.dumps(json_safe(settings)), encoding="utf-8")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("ETL_", "_ETL_"))}
        variables["ETL_CONFIG"] = str(folder / "settings.toml")
        variables["ETL_DATA_DIR"] = str(folder / "data")
        variables["ETL_WAREHOUSE"] = f"duckdb:///{folder / 'warehouse.duckdb'}"
        stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        started = now.replace(tzinfo=now.tzinfo or UTC) if now else datetime.now(UTC)
        own = run.Run(run.RunOptions(offline=True), started.astimezone(UTC), _NO_SCHEDULER)
        if server:
            os.environ["ETL_WAREHOUSE"] = stack.enter_context(_own_schema(server))
        stack.enter_context(run.resumed(own))
        if run.current() is not own:
            raise EtlError("etl.testing cannot be used within a run. Call it from a test.")
        yield folder


def require_inside(target: object, family: str) -> OnDisk | Table:
    """Return the output, or raise if it is outside the test's own folder and warehouse."""
    if isinstance(target, OnDisk) and target.location.resolve().is_relative_to(data_dir()):
        return target
    if isinstance(target, Table) and target.warehouse == Warehouse.of(""):
        return target
    raise EtlError(
        f"{family} has the output {target}, which is outside the test's own folder and "
        "warehouse. Only outputs such as self.staged(name) and self.table(name) can be tested."
    )


@contextlib.contextmanager
def _own_schema(url: str) -> Iterator[str]:
    """Create a temporary schema on a server and yield its URL, so that no real table is touched."""
    if not url.startswith(("postgresql://", "postgres://", "mysql://", "mariadb://")):
        raise EtlError("A test's warehouse is a postgresql:// or mysql:// URL, or else left out.")
    server, name = Warehouse.at(url), f"etl_test_{uuid.uuid4().hex[:16]}"
    assert isinstance(server, Database)
    is_postgres = url.startswith("postgres")
    if is_postgres:
        separator = "&" if "?" in url.rpartition("@")[2] else "?"
        own = f"{url}{separator}options=-csearch_path={name}"
    else:
        own = _DATABASE_IN_URL.sub(name, url, count=1)
        if Address.parse(own).database != name:
            raise EtlError("Write @ as %40 in the options of the test's warehouse.")

    def execute(statement: str) -> None:
        with server._session(write=True) as session, session.transaction():
            session.run(statement)

    execute(f"CREATE SCHEMA {name}")
    try:
        yield own
    finally:
        execute(f"DROP SCHEMA {name} CASCADE" if is_postgres else f"DROP SCHEMA {name}")
