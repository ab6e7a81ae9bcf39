"""What the tasks that produce rows share: their checks and their quarantine."""

from collections.abc import Sequence
from typing import ClassVar

from etl.core.errors import EtlError
from etl.core.receipt import Receipt
from etl.engine.task import Task
from etl.sources.tables import snake_case
from etl.stage.checks import Check
from etl.storage.files import File
from etl.storage.target import Target


class CheckedTask(Task):
    """A task with `checks`."""

    # The rules for its new rows. Nothing is published if one fails.
    checks: ClassVar[Sequence[Check]] = ()

    @property
    def quarantine(self) -> File:
        """The file of the rows that it has set aside."""
        return self._file("quarantine", f"{snake_case(self.task_family)}.parquet")

    def _checks_rows(self) -> bool:
        """Whether its builds run checks, and so write a quarantine."""
        return True

    def _runnable(self, check: Check) -> Check:
        """The check as DuckDB can run it on the new rows."""
        if check.parent or check.max_age:
            raise EtlError(f"{check.name} is about tables. Put it on a LoadTask or a Model.")
        return check

    def _targets(self) -> list[Target]:
        return [*super()._targets(), *([self.quarantine] if self._checks_rows() else [])]

    def _publish(self, targets: list[Target], receipt: Receipt) -> None:
        super()._publish(targets, receipt)
        if not self._checks_rows():
            # Its checks have been removed, so the rows that they set aside are in the table now.
            self.quarantine.discard()
            self.quarantine.own_location.unlink(missing_ok=True)
