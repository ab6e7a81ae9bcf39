"""The task that delivers a table or a file whenever its content has changed."""

import os
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from luigi.task import flatten
from pydantic import SecretStr

from etl.core import environment, observation, run
from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.core.settings import data_dir, revealed
from etl.engine.task import Task
from etl.export import formats
from etl.export.destinations import Destination, destination_of
from etl.sources import folders, tables
from etl.storage import disk
from etl.storage.files import File
from etl.storage.state import StateFile
from etl.storage.tabular import Tabular
from etl.storage.target import Target
from etl.warehouse.table import Table

FORMAT = 1


class Export(Task):
    """Writes the required table or file under reports/, and delivers it to `address()`.

    The file name's suffix chooses the format: .csv, .xlsx or .parquet.
    """

    # The file's name, if the address is a folder or a mailbox. By default the class's, as CSV.
    file_name: ClassVar[str] = ""
    # A table's rows are sorted by these columns, and then by the others. `-total` is descending.
    order_by: ClassVar[str | Sequence[str]] = ()
    # Deliver a file byte for byte, even a CSV file with cells that a spreadsheet would run.
    as_is: ClassVar[bool] = False

    def address(self) -> str | os.PathLike[str] | SecretStr:
        """A path, or an address that starts with sftp://, s3://, mailto:// or mailtos://."""
        raise NotImplementedError(f"{self.task_family} has no address()")

    def _address(self) -> str:
        return revealed(self.address())

    def login(self) -> folders.Login:
        """The options for logging in. By default, the settings under [ssh] or [s3]."""
        return None

    def probe(self) -> str:
        return self._destination().probe()

    def output(self) -> File:
        suffix = posixpath.splitext(self._destination().name)[1].lower()
        return self.report(tables.snake_case(self.task_family) + suffix)

    def build(self) -> None:
        output = self.output()
        suffix = output.location.suffix
        sources = self._sources(suffix)
        files = [
            path for source in sources if isinstance(source, Tabular) for path in source.files()
        ]
        # A CSV file is always rewritten, so that no cell can run as a formula.
        is_ready = len(files) == 1 and files[0].suffix.lower() == suffix and suffix != ".csv"
        if self.as_is and len(files) != 1:
            raise EtlError(f"{self.task_family} has as_is, and so has to require one file.")
        if self.as_is or is_ready:
            shutil.copyfile(files[0], output.draft)
            return
        if suffix not in formats.WRITERS:
            raise EtlError(
                f"{self.task_family} cannot write rows to {self._destination().name}. End the name "
                "in .csv, .xlsx or .parquet, or end a folder's address in /."
            )
        order = [self.order_by] if isinstance(self.order_by, str) else list(self.order_by)
        if isinstance(sources[0], Table):
            rows = formats.rows_of_tables(sources, order, self.scratch)
        else:
            rows = formats.rows_of_files(files, order, self.scratch)
        self.record(rows_exported=formats.WRITERS[suffix](rows, output.draft))

    def _sources(self, suffix: str) -> list[Any]:
        """Return the required targets to export: one table's partitions, or files."""
        sources = flatten(self.input())
        if suffix not in formats.WRITERS:
            # A report has several files. Take the one with the wanted suffix.
            named = [s for s in sources if isinstance(s, File) and s.location.suffix == suffix]
            sources = named or sources
        table_names = {source.name for source in sources if isinstance(source, Table)}
        is_one_table = len(table_names) == 1 and all(isinstance(s, Table) for s in sources)
        are_files = not table_names and all(isinstance(s, Tabular) for s in sources)
        if not (sources and (is_one_table or are_files)):
            raise EtlError(
                f"{self.task_family} has to require one table, partitions of one table, or files."
            )
        return list(sources)

    def _destination(self) -> Destination:
        # The destination does not affect the content, so its settings are not inputs.
        with observation.untracked():
            default = f"{tables.snake_case(self.task_family)}.csv"
            return destination_of(self._address(), self.login(), self.file_name, default)

    # The engine's side

    def _compute(self) -> None:
        # The task's code may name the delivered file, which would make that look like an input.
        with observation.untracked():
            observation.note_written([os.path.abspath(self._address())])  # noqa: PTH100
        super()._compute()
        self.output().require_written()
        self.record(content=formats.content_digest(self.output().draft))

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        super()._publish(targets, receipt)
        destination, last = self._destination(), self._last_delivery()
        if run.is_offline():
            if not self._is_delivered(receipt):
                cause = "in an environment" if environment.name() else "offline"
                log.info("held back %s, as the run is %s", destination, cause)
        elif self.is_forced or not self._is_delivered(receipt):
            with disk.lock(f"export {destination.identity}"):
                # Clear the record first. If the delivery is interrupted, either version may be
                # there.
                last.write()
                destination.deliver(self.output().published_path)
                last.write(**self._delivery(receipt))
            log.info("delivered %s", destination)

    def _unfinished(self, receipt: Receipt) -> str | None:
        return None if run.is_offline() or self._is_delivered(receipt) else "not delivered yet"

    def _is_delivered(self, receipt: Receipt) -> bool:
        return self._last_delivery().read() == self._delivery(receipt)

    def _delivery(self, receipt: Receipt) -> dict[str, Any]:
        return {"to": digest(self._destination().identity), "content": receipt.facts.get("content")}

    def _last_delivery(self) -> StateFile:
        # It is in raw/, so that deleting state/ or reports/ does not send the same file again.
        name = Path(self._key("raw", f"_exports/{self.task_family}.json"))
        return StateFile(data_dir() / name, FORMAT, durable=True)
