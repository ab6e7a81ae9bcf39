"""What sessions on PostgreSQL and MySQL share: waiting for locks that others hold."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from etl.core.errors import EtlError
from etl.sources.databases.address import Address
from etl.warehouse.lock_wait import LockWait
from etl.warehouse.session import Session

# The pause between two attempts at a lock, in which the readers that queued up can run.
PAUSE_SECONDS = 1.0
# The timeout for asking the server which connection holds a lock.
DIAGNOSIS_SECONDS = 3


class ServerSession(Session):
    def __init__(self, address: Address, scratch: Path | None, *, write: bool) -> None:
        super().__init__()
        self._address = address
        self._scratch = scratch
        self._write = write
        self.waiting = LockWait()

    @abc.abstractmethod
    def _users_of(self, tables: Iterable[str]) -> str:
        """Describe the other connections that are using these tables."""

    @abc.abstractmethod
    def _blockers(self) -> str:
        """Describe the connections that block the running statement. Uses a new connection."""

    def reporting_waits(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, a load that waits for a lock logs who holds it."""
        return self.waiting.watching(self._blockers) if self._write else contextlib.nullcontext()

    def _retry_for_lock(self, tables: Iterable[str], attempt: Callable[[], bool]) -> None:
        """Repeat `attempt` until it gets its lock, or `lock_timeout` has passed.

        Readers queue behind a request for an exclusive lock, so each attempt has to be short.
        """
        began = time.monotonic()
        while not attempt():
            self.waiting.note(self._users_of(tables))
            if time.monotonic() - began + PAUSE_SECONDS > self._address.lock_timeout:
                raise self.lock_timeout_error()
            time.sleep(PAUSE_SECONDS)

    def lock_timeout_error(self) -> EtlError:
        return EtlError(
            f"{self._address}: gave up waiting for a lock held by "
            f"{self.waiting.holder or 'another connection'}. End that transaction and run again, "
            "or add ?lock_timeout=SECONDS to the warehouse URL to wait longer."
        )
