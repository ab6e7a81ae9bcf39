"""The base class of the fetches for APIs, databases and folders."""

from collections.abc import Sequence
from datetime import timedelta
from typing import ClassVar

from pydantic import SecretStr

from etl.core.settings import revealed
from etl.engine.fetch import Fetch
from etl.sources import urls
from etl.sources.tables.columns import snake_case
from etl.storage.batches import Batches


class Source(Fetch):
    """Asks `address()` once per run, and adds what it gets to batches named after the class."""

    # The column or columns that identify a row. A load takes them as its own key by default.
    primary_key: ClassVar[str | Sequence[str] | None] = None

    # The suffix of each batch's file, and the version of its layout and cursor.
    _batch_suffix: ClassVar[str] = ".parquet"
    _batch_version: ClassVar[int] = 1

    def address(self) -> str | SecretStr:
        """Where the source is. It may hold a login, which is neither stored nor shown."""
        raise NotImplementedError(f"{self.task_family} has no address()")

    def _address(self) -> str:
        return revealed(self.address())

    def probe(self) -> str:
        """For `etl doctor`: make one small request that stores nothing, and say what it found."""
        raise NotImplementedError(f"{self.task_family} has no probe()")

    def output(self) -> Batches:
        return self.batches(snake_case(self.task_family) + self._batch_suffix, self._batch_version)

    def max_age(self) -> timedelta | None:
        return timedelta(0)

    def source_id(self) -> object:
        return urls.without_secrets(self._address())

    def request(self) -> object:
        return self.source_id()

    def _declared_key(self) -> list[str]:
        key = self.primary_key or ()
        return [key] if isinstance(key, str) else list(key)
