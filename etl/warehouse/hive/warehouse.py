"""Hive: rows go to a new folder, and the table or partition is then pointed at it.

The receipt lies in that folder, so the one switch of location publishes both.
"""

import contextlib
import functools
import importlib.util
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from etl.warehouse.base import Chunks, Receipts, Warehouse, parse_receipt
from etl.warehouse.hive import lake
from etl.warehouse.hive import session as hiveserver
from etl.warehouse.hive.session import Session
from etl.warehouse.prepared_load import Load, PreparedLoad, partition_key
from etl.warehouse.schema import Schema, added_columns, match_columns, union
from etl.warehouse.table_mark import TableMark

_OPTIONS = ("upload", "location", "keep_hours", "ssh_folder", "auth", "ssl", "ssl_ca")
_VERSION = re.compile(r".*/(\w+)/([0-9a-f]{12}-[0-9a-f]{16})/?")
# While a table is replaced by another, the two have these prefixes.
_NEW, _OLD = "_etl_new_", "_etl_old_"

Partition = Mapping[str, object]
# Gives the folder of a table.
Folders = Callable[[str], lake.Lake]


@dataclass(frozen=True)
class _Upload:
    """A version that is in its folder, and that the server has been seen to read."""

    load: Load
    # The columns that the table needs for it, with the partition's.
    schema: Schema
    location: str
    rows: int
    removal_note: str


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
            def folder(table: str) -> lake.Lake:
                return stack.enter_context(lake.opened(f"{self._upload_url}/{table}", ssh_folder))

            yield folder

    # Receipts

    def receipt(self, table: str, partition: Partition) -> Receipt | None:
        def ask() -> Receipt | None:
            with hiveserver.connect(self._address) as session, self._folders() as folders:
                return _receipt(session, folders, table, partition)

        return self._cached(table, partition, ask)

    def receipts(self, table: str | None = None) -> Receipts:
        receipts = {}
        with hiveserver.connect(self._address) as session, self._folders() as folders:
            for name in session.tables() if table is None else [table]:
                for partition in _partitions(session, name):
                    ask = functools.partial(_receipt, session, folders, name, partition)
                    if receipt := self._cached(name, partition, ask):
                        receipts[name, partition_key(receipt.stored["partition"])] = receipt
        return receipts

    def last_receipts(self, table: str) -> list[Receipt]:
        with hiveserver.connect(self._address) as session, self._folders() as folders:
            versions = [_version(session, table, each) for each in _partitions(session, table)]
            texts = [folders(table).last_receipt(version) for version in versions if version]
        return [receipt for text in texts if text and (receipt := parse_receipt(text, table))]

    def _cached(
        self, table: str, partition: Partition, ask: Callable[[], Receipt | None]
    ) -> Receipt | None:
        """Each receipt takes a statement, so a run asks again only after a load of its own.

        A load, in whichever process, changes the stamp of its partition or of the whole table.
        """
        stamps = (self._stamp(table, partition), self._stamp(table, {}))
        texts = tuple(stamp.read_text() if stamp.exists() else "" for stamp in stamps)
        return run.current().once((self, stamps, texts), ask)

    def _stamp(self, table: str, partition: Partition) -> Path:
        # The server lists every partition's values as text.
        values = partition_key({column: str(value) for column, value in partition.items()})
        return data_dir() / "state/hive" / digest([str(self), table, values])

    def wait_for_writes(self, table: str, partition: Partition) -> None:
        """A killed client's switch may land at any time, but rows and receipt land together."""
        disk.write_atomically(self._stamp(table, partition), uuid.uuid4().hex, durable=False)

    def void_receipt(self, table: str, partition: Partition) -> None:
        with hiveserver.connect(self._address) as session, self._folders() as folders:
            if version := _version(session, table, partition):
                folders(table).void_receipt(version)
        self.wait_for_writes(table, partition)

    # Reading

    def tables(self) -> list[str]:
        with hiveserver.connect(self._address) as session:
            return sorted(name for name in session.tables() if not name.startswith("_etl_"))

    def _columns(self, table: str) -> Schema:
        with hiveserver.connect(self._address) as session:
            return found.columns if (found := session.describe(table, {})) else {}

    def _matching(self, table: str, keys: Rows | None, scratch: Path, partition: Partition) -> Rows:
        raise self.cannot("merge", table)

    def _select(self, statement: str) -> Chunks:
        with hiveserver.connect(self._address) as session:
            yield from session.select(statement)

    def checksum(self, spelled: str) -> str:
        try:
            return super().checksum(spelled)
        except EtlError:
            # Hive casts no array, map or struct to text. Such a table is new in every run.
            list(self._select(self.dialect.read_only(f"SELECT * FROM {spelled} LIMIT 0", {})))
            return run.started().isoformat()

    # Loading

    def _commit(self, loads: Sequence[PreparedLoad]) -> int:
        """No transaction spans tables, so all are uploaded and checked before the first switch."""
        for prepared in loads:
            self._require_possible(prepared.load)
        with hiveserver.connect(self._address) as session:
            for table in dict.fromkeys(prepared.load.table for prepared in loads):
                with disk.lock(str(self)):
                    self._finish_swap(session, table)
            schemas = _fitted(session, loads)
        with self._folders() as folders:
            uploads = [self._upload(folders, *each) for each in zip(loads, schemas, strict=True)]
            with hiveserver.connect(self._address) as session:
                for upload in uploads:
                    self._publish(session, folders, upload)
                self._clean_up(session, folders, uploads)
        return sum(upload.rows for upload in uploads)

    def rebuild(self, loads: Sequence[PreparedLoad]) -> int:
        self.loads_committed += 1
        for prepared in loads:
            self._require_possible(prepared.load)
        table = loads[0].load.table
        schema = union(table, (prepared.rows.columns for prepared in loads))
        with self._folders() as folders:
            uploads = [
                self._upload(folders, prepared, _typed_as(schema, prepared)) for prepared in loads
            ]
            with hiveserver.connect(self._address) as session:
                with disk.lock(str(self)):
                    self._swap(session, folders, uploads, schema)
                self._clean_up(session, folders, uploads)
        return sum(upload.rows for upload in uploads)

    def keep_copy(self, table: str, name: str) -> None:
        with hiveserver.connect(self._address) as session:
            if session.describe(name, {}):
                raise EtlError(f"{self} has a table {name} already. Rename or drop it.")
            session.copy(table, name)

    def _require_possible(self, load: Load) -> None:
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
        written = lake.write_parquet(prepared.rows, stored, parquet := new_file(load.scratch))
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
        """The server would take a folder that it cannot see for an empty one."""
        check = f"_etl_check_{table}_{version[:12]}"
        location = f"{self._location}/{table}/{version}"
        with hiveserver.connect(self._address) as session:
            with disk.lock(str(self)):
                session.create_database()
            session.drop(check)
            session.create(check, TableMark(check, []), stored, location)
            [(seen,)] = session.rows(f"SELECT count(*) FROM {session.place(check)}")
            session.drop(check)
        if seen != written:
            raise EtlError(
                f"{written:,} rows were uploaded to {self._upload_url}/{table}/{version}, but "
                f"the server sees {seen:,} in {location}. {table} was left as it was. In the "
                "warehouse URL, set location to the upload folder as the server sees it."
            )

    def _publish(self, session: Session, folders: Folders, upload: _Upload) -> None:
        load, table, schema = upload.load, upload.load.table, upload.schema
        # The metastore would lose one of two changes to a table that are made at once.
        with disk.lock(str(self)):
            mark, columns = _claim(session, table)
            if mark and load.is_whole and not _extends(schema, columns, mark):
                self._swap(session, folders, [upload], schema)
                return
            if mark:
                mark.require_partitioning(load.partition)
                _schedule_removal(session, folders, table, [load.partition])
                session.add_columns(mark, added_columns(table, columns, schema))
            else:
                self._create(session, table, upload, schema)
        session.switch(table, load.partition, upload.location)
        self.wait_for_writes(table, load.partition)

    def _create(self, session: Session, name: str, upload: _Upload, schema: Schema) -> None:
        load = upload.load
        location = f"{self._location}/{load.table}" if load.partition else upload.location
        session.create(name, TableMark(load.table, list(load.partition)), schema, location)

    def _swap(
        self, session: Session, folders: Folders, uploads: Sequence[_Upload], schema: Schema
    ) -> None:
        """Replace a table by one with just these uploads. It is missing between two renames."""
        table = uploads[0].load.table
        self._finish_swap(session, table)
        mark, _ = _claim(session, table)
        session.drop(_NEW + table)
        self._create(session, _NEW + table, uploads[0], schema)
        for upload in uploads:
            session.switch(_NEW + table, upload.load.partition, upload.location)
        if mark:
            _schedule_removal(session, folders, table, _partitions(session, table))
            session.rename(table, _OLD + table)
        session.rename(_NEW + table, table)
        self.wait_for_writes(table, {})
        session.drop(_OLD + table)

    def _finish_swap(self, session: Session, table: str) -> None:
        """If a run was killed after a swap's first rename, do what it had left to do."""
        if session.describe(_OLD + table, {}):
            if session.describe(_NEW + table, {}) and not session.describe(table, {}):
                session.rename(_NEW + table, table)
                self.wait_for_writes(table, {})
            session.drop(_OLD + table)

    def _clean_up(self, session: Session, folders: Folders, uploads: Sequence[_Upload]) -> None:
        for upload in uploads:
            folders(upload.load.table).cancel_removal(upload.removal_note)
        for table in dict.fromkeys(upload.load.table for upload in uploads):
            current = functools.partial(_version, session, table)
            folders(table).remove_expired(self._keep_seconds, current)


def _version(session: Session, table: str, partition: Partition) -> str | None:
    """The folder of ours that the table or partition points to."""
    found = session.describe(table, partition)
    match = found and _VERSION.fullmatch(found.location)
    return match[2] if match and match[1] == table else None


def _receipt(
    session: Session, folders: Folders, table: str, partition: Partition
) -> Receipt | None:
    version = _version(session, table, partition)
    text = folders(table).receipt(version) if version else None
    return parse_receipt(text, table) if text else None


def _partitions(session: Session, table: str) -> Sequence[Partition]:
    """Of a table of ours. One that is not partitioned has a single one, with no values."""
    # A query may name a table of another database, with a dot.
    found = session.describe(table, {}) if re.fullmatch(r"[a-z]\w*", table) else None
    if not (mark := found and TableMark.read(table, found.comment)):
        return []
    return session.partitions(table) if mark.partitioned_by else [{}]


def _claim(session: Session, table: str) -> tuple[TableMark | None, Schema]:
    """The mark and the columns of a table that is about to change, if it exists."""
    found = session.describe(table, {})
    return (TableMark.claim(table, {table: found.comment}), found.columns) if found else (None, {})


def _schedule_removal(
    session: Session, folders: Folders, table: str, partitions: Sequence[Partition]
) -> None:
    for partition in partitions:
        if version := _version(session, table, partition):
            folders(table).schedule_removal(version, partition)


def _extends(schema: Schema, columns: Schema, mark: TableMark) -> bool:
    """Whether adding columns is enough. Spark can neither drop nor retype one."""
    leading = list(schema.items())[: len(columns)]
    return not mark.partitioned_by and leading == list(columns.items())


def _fitted(session: Session, loads: Sequence[PreparedLoad]) -> list[Schema]:
    """Each load's columns, in the types that its table has or gets from the loads before it."""
    tables: dict[str, Schema] = {}
    schemas = []
    for prepared in loads:
        load = prepared.load
        mark, columns = _claim(session, load.table)
        if mark and not load.is_whole:
            mark.require_partitioning(load.partition)
        columns = {} if load.is_whole else tables.get(load.table, columns)
        tables[load.table] = columns | added_columns(load.table, columns, prepared.rows.columns)
        schemas.append(_typed_as(tables[load.table], prepared))
    return schemas


def _typed_as(table: Schema, prepared: PreparedLoad) -> Schema:
    """The rows' columns as the table has them, since Hive reads no narrower type from a file."""
    names = match_columns(list(prepared.rows.columns), table, prepared.load.table)
    return {column: table[column] for column in names}
