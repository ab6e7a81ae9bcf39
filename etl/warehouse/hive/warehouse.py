"""The Hive warehouse. Rows go to a new folder, and the table or partition is then pointed at it.

The receipt is in the same folder, so one change of location publishes both.
"""

import contextlib
import functools
import importlib.util
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etl.core import run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.masking import hide_passwords
from etl.core.receipt import Receipt
from etl.core.settings import data_dir
from etl.sources.databases.address import Address
from etl.sources.rows import Rows, new_file
from etl.storage import disk
from etl.warehouse.base import Chunks, Receipts, Warehouse
from etl.warehouse.hive import table_folder, tables
from etl.warehouse.hive.session import HiveSession, connect
from etl.warehouse.hive.table_folder import TableFolder
from etl.warehouse.hive.tables import Folders, Partition
from etl.warehouse.prepared_load import Load, PreparedLoad, columns_of, partition_key
from etl.warehouse.schema import Schema, added_columns, match_columns, union
from etl.warehouse.table_mark import TableMark

_OPTIONS = ("upload", "location", "keep_hours", "ssh_folder", "auth", "ssl", "ssl_ca")
# The prefixes of the new and the old table during a swap.
_NEW, _OLD = "_etl_new_", "_etl_old_"


@dataclass(frozen=True)
class _Upload:
    """An uploaded version, which the server has been seen to read."""

    load: Load
    # The columns that the table needs for it, including the partition's.
    schema: Schema
    location: str
    rows: int
    removal_note: str


class Hive(Warehouse):
    modes = ("replace",)
    dialect = HiveSession.dialect

    def __init__(self, url: str) -> None:
        super().__init__(url)
        if not all(map(importlib.util.find_spec, ["impala", "fsspec"])):
            raise EtlError(
                "A Hive warehouse needs an extra. In the checkout: pip install '.[hive]'"
            )
        self._address = address = Address.parse(url, _OPTIONS)
        self._keep_seconds = 3600 * address.number("keep_hours", default=24)
        upload = address.options.get("upload", "").rstrip("/")
        # A chained fsspec URL, such as cache::sftp://, would bypass the check of the host's key.
        if not upload or re.search(r"\w::\w+://", upload):
            raise EtlError(
                "A Hive warehouse needs ?upload=FOLDER in its URL: the path or URL of a folder "
                "that etl can write to and the server can read."
            )
        if "://" not in upload:
            upload = f"file://{Path(upload).expanduser().absolute()}"
        if "location" not in address.options and (
            table_folder.is_sftp(upload) or hide_passwords(upload) != upload
        ):
            raise EtlError(
                "Add &location=FOLDER to the Hive warehouse's URL: the upload folder as the "
                "server sees it."
            )
        self._upload_url = f"{upload}/{address.database}"
        self._location = f"{address.options.get('location', upload).rstrip('/')}/{address.database}"

    def __str__(self) -> str:
        return str(self._address)

    @contextlib.contextmanager
    def _folders(self) -> Iterator[Folders]:
        """Each table's folder is opened once, when it is first needed."""
        ssh_folder = self._address.options.get("ssh_folder")
        with contextlib.ExitStack() as stack:

            @functools.cache
            def folder(table: str) -> TableFolder:
                return stack.enter_context(
                    table_folder.opened(f"{self._upload_url}/{table}", ssh_folder)
                )

            yield folder

    # Receipts

    def receipt(self, table: str, partition: Partition) -> Receipt | None:
        def ask() -> Receipt | None:
            with connect(self._address) as session, self._folders() as folders:
                return tables.receipt(session, folders, table, partition)

        return self._cached(table, partition, ask)

    def receipts(self, table: str | None = None) -> Receipts:
        receipts = {}
        with connect(self._address) as session, self._folders() as folders:
            for name in session.tables() if table is None else [table]:
                for partition in tables.partitions(session, name):
                    ask = functools.partial(tables.receipt, session, folders, name, partition)
                    if receipt := self._cached(name, partition, ask):
                        receipts[name, partition_key(receipt.stored["partition"])] = receipt
        return receipts

    def last_receipts(self, table: str) -> list[Receipt]:
        with connect(self._address) as session, self._folders() as folders:
            return tables.last_receipts(session, folders, table, tables.partitions(session, table))

    def _cached(
        self, table: str, partition: Partition, ask: Callable[[], Receipt | None]
    ) -> Receipt | None:
        """Call `ask` once per run, and again after a load, since each receipt takes a statement.

        A load in any process changes the stamp file of its partition or of the whole table.
        """
        stamps = (self._stamp(table, partition), self._stamp(table, {}))
        texts = tuple(stamp.read_text() if stamp.exists() else "" for stamp in stamps)
        return run.current().once((self, stamps, texts), ask)

    def _stamp(self, table: str, partition: Partition) -> Path:
        # The server lists every partition's values as text.
        values = partition_key({column: str(value) for column, value in partition.items()})
        return data_dir() / "state/hive" / digest([str(self), table, values])

    def wait_for_writes(self, table: str, partition: Partition) -> None:
        """Only clear the cache. A killed client's switch publishes rows and receipt together."""
        self._invalidate_cache(table, partition)

    def _invalidate_cache(self, table: str, partition: Partition) -> None:
        disk.write_atomically(self._stamp(table, partition), uuid.uuid4().hex, durable=False)

    def void_receipt(self, table: str, partition: Partition) -> None:
        with connect(self._address) as session, self._folders() as folders:
            if version := tables.version(session, table, partition):
                folders(table).void_receipt(version)
        self._invalidate_cache(table, partition)

    # Reading

    def tables(self) -> list[str]:
        with connect(self._address) as session:
            return sorted(name for name in session.tables() if not name.startswith("_etl_"))

    def _columns(self, table: str) -> Schema:
        with connect(self._address) as session:
            return found.columns if (found := session.describe(table, {})) else {}

    def _matching(self, table: str, keys: Rows | None, scratch: Path, partition: Partition) -> Rows:
        raise self.cannot("merge", table)

    def _select(self, statement: str) -> Chunks:
        with connect(self._address) as session:
            yield from session.select(statement)

    def checksum(self, table_sql: str) -> str:
        try:
            return super().checksum(table_sql)
        except EtlError:
            # Hive cannot cast an array, map or struct to text. If the table can be read at all,
            # count it as changed in every run.
            list(self._select(self.dialect.read_only(f"SELECT * FROM {table_sql} LIMIT 0", {})))
            return run.started().isoformat()

    # Loading

    def _commit(self, loads: Sequence[PreparedLoad]) -> int:
        """No transaction spans tables, so upload and check them all before the first switch."""
        for prepared in loads:
            self._require_supported(prepared.load)
        with self._folders() as folders:
            with connect(self._address) as session:
                for table in dict.fromkeys(prepared.load.table for prepared in loads):
                    with disk.lock(str(self)):
                        self._finish_swap(session, table)
                schemas = _schemas_for(session, loads)
                loads = [_checked_against_table(session, folders, each) for each in loads]
            uploads = [self._upload(folders, *each) for each in zip(loads, schemas, strict=True)]
            with connect(self._address) as session:
                for upload in uploads:
                    self._publish(session, folders, upload)
                self._clean_up(session, folders, uploads)
        return sum(upload.rows for upload in uploads)

    def _rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        for prepared in loads:
            self._require_supported(prepared.load)
        table = loads[0].load.table
        schema = union(table, (prepared.rows.columns for prepared in loads))
        with self._folders() as folders:
            with connect(self._address) as session:
                tables.refuse_losing(table, tables.user_columns(session, folders, table, schema))
            uploads = [
                self._upload(folders, prepared, _typed_as(schema, prepared)) for prepared in loads
            ]
            with connect(self._address) as session:
                with disk.lock(str(self)):
                    self._swap(session, folders, uploads, schema)
                self._clean_up(session, folders, uploads)
        return sum(upload.rows for upload in uploads)

    def keep_copy(self, table: str, name: str) -> None:
        with connect(self._address) as session:
            if session.describe(name, {}):
                raise EtlError(f"{self} has a table {name} already. Rename or drop it.")
            session.copy(table, name)

    def _require_supported(self, load: Load) -> None:
        if load.mode != "replace":
            raise self.cannot(load.mode, load.table)
        if any(not str(value)[-1:].strip() for value in load.partition.values()):
            raise EtlError(
                f"Hive cannot partition {load.table} by a text that is empty or ends in a space: "
                "its metastore would take it for another. Trim the text, or give it a name."
            )

    def _upload(self, folders: Folders, prepared: PreparedLoad, schema: Schema) -> _Upload:
        load, files = prepared.load, folders(prepared.load.table)
        stored = {column: kind for column, kind in schema.items() if column not in load.partition}
        parquet = new_file(load.scratch)
        written = table_folder.write_parquet(prepared.rows, stored, parquet)
        version = f"{digest(partition_key(load.partition))[:12]}-{uuid.uuid4().hex[:16]}"
        with disk.lock(str(self)):
            files.prepare()
        # If this load gets no further, a later one removes its folder.
        note = files.schedule_removal(version, load.partition)
        files.add(version, parquet, prepared.receipt_json(written))
        parquet.unlink()
        self._verify(load.table, version, stored, written)
        return _Upload(load, schema, f"{self._location}/{load.table}/{version}", written, note)

    def _verify(self, table: str, version: str, stored: Schema, written: int) -> None:
        """Have the server count the uploaded rows. It takes a folder it cannot see for empty."""
        check = f"_etl_check_{table}_{version[:12]}"
        location = f"{self._location}/{table}/{version}"
        with connect(self._address) as session:
            with disk.lock(str(self)):
                session.create_database()
            session.drop(check)
            session.create(check, TableMark(check, []), stored, location)
            [(seen,)] = session.rows(f"SELECT count(*) FROM {session.qualified(check)}")
            session.drop(check)
        if seen != written:
            raise EtlError(
                f"{written:,} rows were uploaded to {self._upload_url}/{table}/{version}, but "
                f"the server sees {seen:,} in {location}. {table} was left as it was. In the "
                "warehouse URL, set location to the upload folder as the server sees it."
            )

    def _publish(self, session: HiveSession, folders: Folders, upload: _Upload) -> None:
        load, table, schema = upload.load, upload.load.table, upload.schema
        # The metastore would lose one of two changes to a table that are made at once.
        with disk.lock(str(self)):
            if load.is_whole and tables.needs_new_table(session, folders, table, schema):
                self._swap(session, folders, [upload], schema)
                return
            mark, columns = tables.claim(session, table)
            if mark:
                mark.require_partitioning(load.partition)
                tables.schedule_removal(session, folders, table, [load.partition])
                session.add_columns(mark, added_columns(table, columns, schema))
            else:
                self._create(session, table, upload, schema)
        session.switch(table, load.partition, upload.location)
        self._invalidate_cache(table, load.partition)

    def _create(self, session: HiveSession, name: str, upload: _Upload, schema: Schema) -> None:
        load = upload.load
        location = f"{self._location}/{load.table}" if load.partition else upload.location
        session.create(name, TableMark(load.table, list(load.partition)), schema, location)

    def _swap(
        self, session: HiveSession, folders: Folders, uploads: Sequence[_Upload], schema: Schema
    ) -> None:
        """Replace the table with a new one of these uploads. It is missing between two renames."""
        table = uploads[0].load.table
        self._finish_swap(session, table)
        mark, _ = tables.claim(session, table)
        session.drop(_NEW + table)
        self._create(session, _NEW + table, uploads[0], schema)
        for upload in uploads:
            session.switch(_NEW + table, upload.load.partition, upload.location)
        if mark:
            tables.schedule_removal(session, folders, table, tables.partitions(session, table))
            session.rename(table, _OLD + table)
        session.rename(_NEW + table, table)
        self._invalidate_cache(table, {})
        session.drop(_OLD + table)

    def _finish_swap(self, session: HiveSession, table: str) -> None:
        """Finish a swap that was killed after its first rename."""
        if session.describe(_OLD + table, {}):
            if session.describe(_NEW + table, {}) and not session.describe(table, {}):
                session.rename(_NEW + table, table)
                self._invalidate_cache(table, {})
            session.drop(_OLD + table)

    def _clean_up(self, session: HiveSession, folders: Folders, uploads: Sequence[_Upload]) -> None:
        for upload in uploads:
            folders(upload.load.table).cancel_removal(upload.removal_note)
        for table in dict.fromkeys(upload.load.table for upload in uploads):
            current = functools.partial(tables.version, session, table)
            folders(table).remove_expired(self._keep_seconds, current)


def _checked_against_table(
    session: HiveSession, folders: Folders, prepared: PreparedLoad
) -> PreparedLoad:
    """Raise if the load would lose a user's column. Otherwise note which columns are etl's."""
    load = prepared.load
    if load.is_whole:
        tables.needs_new_table(session, folders, load.table, prepared.rows.columns)
        return prepared
    earlier = tables.last_receipts(session, folders, load.table, [load.partition])
    return prepared.keeping_columns(columns_of(earlier))


def _schemas_for(session: HiveSession, loads: Sequence[PreparedLoad]) -> list[Schema]:
    """Each load's columns, in the types that its table has or gets from the earlier loads."""
    known: dict[str, Schema] = {}
    schemas = []
    for prepared in loads:
        load = prepared.load
        mark, columns = tables.claim(session, load.table)
        if mark and not load.is_whole:
            mark.require_partitioning(load.partition)
        columns = {} if load.is_whole else known.get(load.table, columns)
        known[load.table] = columns | added_columns(load.table, columns, prepared.rows.columns)
        schemas.append(_typed_as(known[load.table], prepared))
    return schemas


def _typed_as(table: Schema, prepared: PreparedLoad) -> Schema:
    """The rows' columns in the table's types, since Hive cannot read a narrower type."""
    names = match_columns(list(prepared.rows.columns), table, prepared.load.table)
    return {column: table[column] for column in names}
