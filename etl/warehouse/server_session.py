"""How a load waits for locks on a server that other people use too."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from etl.core.errors import EtlError
from etl.sources.databases.address import Address
from etl.warehouse.lock_wait import Waiting
from etl.warehouse.session import Session

# Between two attempts at a lock, the readers that queued behind the first one go ahead.
PAUSE_SECONDS = 1.0
# The longest that it may take to find out whom a load waits for.
LOOK_SECONDS = 3


class ServerSession(Session):
    def __init__(self, address: Address, scratch: Path | None, *, write: bool) -> None:
        super().__init__()
        self._address = address
        self._scratch = scratch
        self._write = write
        self.waiting = Waiting()

    @abc.abstractmethod
    def _users_of(self, tables: Iterable[str]) -> str:
        """The other connections that are using these tables, in words."""

    @abc.abstractmethod
    def _blockers(self) -> str:
        """The connections that the present statement waits for, asked over a new connection."""

    def watched(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, a load says whom it waits for."""
        return self.waiting.watching(self._blockers) if self._write else contextlib.nullcontext()

    def _retry_for_lock(self, tables: Iterable[str], attempt: Callable[[], bool]) -> None:
        """Readers queue behind whoever waits to have a table alone, so each attempt is short."""
        began = time.monotonic()
        while not attempt():
            self.waiting.note(self._users_of(tables))
            if time.monotonic() - began + PAUSE_SECONDS > self._address.lock_timeout:
                raise self.gave_up()
            time.sleep(PAUSE_SECONDS)

    def gave_up(self) -> EtlError:
        return EtlError(
            f"{self._address}: gave up waiting for a lock held by "
            f"{self.waiting.holder or 'another connection'}. End that transaction and run again, "
            "or add ?lock_timeout=SECONDS to the warehouse URL to wait longer."
        )
