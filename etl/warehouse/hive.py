"""Hive: rows go to a new folder, and the table or partition is then pointed at it.

The receipt lies in that folder, so the one switch of location publishes both.
"""

import contextlib
import importlib.util
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from etl.core import duck, run
from etl.core.digests import digest
from etl.core.errors import EtlError, hide_passwords
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.stage.rows import Rows, new_file
from etl.storage import disk
from etl.warehouse import hiveserver, lake
from etl.warehouse.address import Address
from etl.warehouse.base import Chunks, Receipts, Warehouse, parse_receipt
from etl.warehouse.change import Load, PreparedLoad, partition_key
from etl.warehouse.hiveserver import Description, Session
from etl.warehouse.mark import Mark
from etl.warehouse.portable import Portable
from etl.warehouse.schema import Schema, added_columns, spelled

_OPTIONS = ("upload", "location", "keep_hours", "ssh_folder", "auth", "ssl", "ssl_ca")
_VERSION = re.compile(r".*/(\w+)/([0-9a-f]{12}-[0-9a-f]{16})/?")
_GROUP_ROWS = 200_000


class Hive(Warehouse):
    modes = ("replace",)
    dialect = Session.dialect

    def __init__(self, url: str) -> None:
        super().__init__(url)
        if not all(map(importlib.util.find_spec, ["impala", "fsspec"])):
            raise EtlError(
                "A Hive warehouse needs an extra. In the checkout: pip install '.[hive]'"
            )
        self._address = address = Address.parse(url, _OPTIONS)
        self._keep_seconds = 3600 * address.number("keep_hours", default=24)
        upload = address.options.get("upload", "").rstrip("/")
        # fsspec's chains, as in cache::sftp://, would get round the check of the host's key.
        if not upload or re.search(r"\w::\w+://", upload):
            raise EtlError(
                "A Hive warehouse needs ?upload=FOLDER in its URL: the path or URL of a folder "
                "that etl can write to and the server can read."
            )
        if "://" not in upload:
            upload = f"file://{Path(upload).expanduser().absolute()}"
        if "location" not in address.options and (
            lake.is_sftp(upload) or hide_passwords(upload) != upload
        ):
            raise EtlError(
                "Add &location=FOLDER to the Hive warehouse's URL: the upload folder as the "
                "server sees it."
            )
        self._upload = f"{upload}/{address.database}"
        self._location = f"{address.options.get('location', upload).rstrip('/')}/{address.database}"

    def __str__(self) -> str:
        return str(self._address)

    def _lake(self, table: str) -> contextlib.AbstractContextManager[lake.Lake]:
        return lake.opened(f"{self._upload}/{table}", self._address.options.get("ssh_folder"))

    # Receipts

    def receipt(self, table: str, partition: Mapping[str, object]) -> Receipt | None:
        """Each takes a statement, so a run asks again only after one of its loads has had a go."""
        stamp = self._stamp(table, partition)
        turn = stamp.read_text() if stamp.exists() else ""

        def ask() -> Receipt | None:
            with hiveserver.connect(self._address) as session:
                return self._receipt(table, _version(session, table, partition))

        return run.current().once((self, stamp, turn), ask)

    def _receipt(self, table: str, version: str | None) -> Receipt | None:
        if version is None:
            return None
        with self._lake(table) as files:
            text = files.receipt(version)
        return parse_receipt(text, table) if text else None

    def _stamp(self, table: str, partition: Mapping[str, object]) -> Path:
        return data_dir() / "state/hive" / digest([str(self), table, partition_key(partition)])

    def settle(self, table: str, partition: Mapping[str, object]) -> None:
        """A killed client's switch may land at any time, but rows and receipt land together."""
        disk.write_atomically(self._stamp(table, partition), uuid.uuid4().hex, durable=False)

    def receipts(self, table: str | None = None) -> Receipts:
        receipts = {}
        with hiveserver.connect(self._address) as session:
            for name in (name for name in session.tables() if table in (None, name)):
                found = None if name.startswith("_etl_") else session.describe(name, {})
                if found and (mark := Mark.read(name, found.comment)):
                    for partition in session.partitions(name) if mark.partitioned_by else [{}]:
                        if receipt := self._receipt(name, _version(session, name, partition)):
                            receipts[name, partition_key(receipt.stored["partition"])] = receipt
        return receipts

    def forget(self, table: str, partition: Mapping[str, object]) -> None:
        with hiveserver.connect(self._address) as session:
            version = _version(session, table, partition)
        if version:
            with self._lake(table) as files:
                files.forget(version)
        self.settle(table, partition)

    # Reading

    def tables(self) -> list[str]:
        with hiveserver.connect(self._address) as session:
            return sorted(name for name in session.tables() if not name.startswith("_etl_"))

    def _columns(self, table: str) -> Schema:
        with hiveserver.connect(self._address) as session:
            return found.columns if (found := session.describe(table, {})) else {}

    def _matching(
        self, table: str, keys: Rows | None, scratch: Path, partition: Mapping[str, object]
    ) -> Rows:
        raise self.cannot("merge", table)

    def _select(self, statement: str) -> Chunks:
        with hiveserver.connect(self._address) as session:
            yield from session.select(statement)

    # Loading

    def _commit(self, loads: Sequence[PreparedLoad]) -> int:
        """Hive has no transaction that spans tables."""
        return sum(map(self._load, loads))

    def _load(self, prepared: PreparedLoad) -> int:
        load, rows = prepared.load, prepared.rows
        if load.mode != "replace":
            raise self.cannot(load.mode, load.table)
        if any(not str(value)[-1:].strip() for value in load.partition.values()):
            raise EtlError(
                f"Hive cannot partition {load.table} by a text that is empty or ends in a space: "
                "its metastore would take it for another. Trim the text, or give it a name."
            )
        with hiveserver.connect(self._address) as session:
            found = session.describe(load.table, {})
        schema = _fitted(load, rows, found)
        stored = {column: kind for column, kind in schema.items() if column not in load.partition}
        written = _write(rows, stored, parquet := new_file(load.scratch))

        version = f"{digest(partition_key(load.partition))[:12]}-{uuid.uuid4().hex[:16]}"
        with self._lake(load.table) as files:
            with disk.lock(str(self)):
                files.prepare()
            # If this load gets no further, a later one removes its folder.
            note = files.retire(version, load.partition)
            files.add(version, parquet, prepared.receipt_json(written))
            with hiveserver.connect(self._address) as session:
                self._verify(session, load, version, stored, written)
                self._publish(session, files, load, version, schema)
                self.settle(load.table, load.partition)
                files.reprieve(note)
                files.sweep(self._keep_seconds, lambda part: _version(session, load.table, part))
        return written

    def _verify(
        self, session: Session, load: Load, version: str, stored: Schema, written: int
    ) -> None:
        """The server would take a folder that it cannot see for an empty one."""
        check = f"_etl_check_{load.table}_{version[:12]}"
        location = f"{self._location}/{load.table}/{version}"
        with disk.lock(str(self)):
            session.create_database()
        session.drop(check)
        session.create(Mark(check, []), stored, location)
        [(seen,)] = session.rows(f"SELECT count(*) FROM {session.place(check)}")
        session.drop(check)
        if seen != written:
            raise EtlError(
                f"{written:,} rows were uploaded to {self._upload}/{load.table}/{version}, but "
                f"the server sees {seen:,} in {location}. {load.table} was left as it was. In the "
                "warehouse URL, set location to the upload folder as the server sees it."
            )

    def _publish(
        self, session: Session, files: lake.Lake, load: Load, version: str, schema: Schema
    ) -> None:
        table, folder = load.table, f"{self._location}/{load.table}"
        # The metastore would lose one of two changes to a table that are made at once.
        with disk.lock(str(self)):
            found = session.describe(table, {})
            mark = Mark.claim(table, {table: found.comment} if found else {})
            for partition in _replaced(session, load, mark):
                if old := _version(session, table, partition):
                    files.retire(old, partition)
            if found and mark and load.is_whole and not _extends(schema, found, mark):
                session.drop(table)
                found = None
            if found:
                session.add_columns(table, added_columns(table, found.columns, schema))
            else:
                start = folder if load.partition else f"{folder}/{version}"
                session.create(Mark(table, list(load.partition)), schema, start)
        session.switch(table, load.partition, f"{folder}/{version}")


def _version(session: Session, table: str, partition: Mapping[str, object]) -> str | None:
    """The folder of ours that the table or partition points to."""
    found = session.describe(table, partition)
    match = found and _VERSION.fullmatch(found.location)
    return match[2] if match and match[1] == table else None


def _replaced(session: Session, load: Load, mark: Mark | None) -> list[Mapping[str, object]]:
    if mark and mark.partitioned_by and load.is_whole:
        return list(session.partitions(load.table))
    return [load.partition] if mark else []


def _extends(schema: Schema, found: Description, mark: Mark) -> bool:
    """Whether adding columns is enough. Spark can neither drop nor retype one."""
    leading = list(schema.items())[: len(found.columns)]
    return not mark.partitioned_by and leading == list(found.columns.items())


def _fitted(load: Load, rows: Portable, found: Description | None) -> Schema:
    """The rows' columns as the table has them, since Hive reads no narrower type from a file."""
    mark = Mark.claim(load.table, {load.table: found.comment} if found else {})
    if not (found and mark) or load.is_whole:
        return rows.schema
    mark.require_partitioning(load.partition)
    schema = {**found.columns, **added_columns(load.table, found.columns, rows.schema)}
    return {column: schema[column] for column in spelled(list(rows.schema), schema, load.table)}


def _write(rows: Portable, schema: Schema, path: Path) -> int:
    import pyarrow.parquet

    from etl.warehouse import results

    columns = ", ".join(f"{duck.name(c)}::{kind} AS {duck.name(c)}" for c, kind in schema.items())
    written = 0
    with (
        duck.connect(path.parent) as engine,
        # Hive's own reader knows no other kind of timestamp.
        pyarrow.parquet.ParquetWriter(
            path, results.arrow_schema(schema), use_deprecated_int96_timestamps=True
        ) as writer,
    ):
        for chunk in results.streamed(
            engine, f"SELECT {columns} FROM {rows.subquery}", _GROUP_ROWS
        ):
            writer.write_table(chunk)
            written += chunk.num_rows
    return written
