"""Lets the short transactions of one task share a connection."""

import contextlib
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# A connection that has been idle for longer may have been cut, and is not used again.
_IDLE_SECONDS = 1.0


class _Idle(NamedTuple):
    connection: Any
    cleanup: contextlib.ExitStack
    since: float


_idle: ContextVar[dict[Hashable, _Idle] | None] = ContextVar("connections", default=None)


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Reuse this thread's connections within a block, and close them at its end."""
    idle: dict[Hashable, _Idle] = {}
    token = _idle.set(idle)
    try:
        yield
    finally:
        _idle.reset(token)
        for kept in idle.values():
            kept.cleanup.close()


@contextlib.contextmanager
def reused(server: str, connect: Callable[[], contextlib.AbstractContextManager[T]]) -> Iterator[T]:
    """Yield an idle connection to the server, or a new one. After an error it is closed."""
    # A forked child must leave its parent's connections alone.
    idle, key = _idle.get(), (os.getpid(), server)
    kept = idle.pop(key, None) if idle else None
    if kept and time.monotonic() - kept.since > _IDLE_SECONDS:
        kept.cleanup.close()
        kept = None
    with kept.cleanup if kept else contextlib.ExitStack() as cleanup:
        connection = kept.connection if kept else cleanup.enter_context(connect())
        yield connection
        # The `keeping()` block may have ended by now, if a stream of rows was read after it.
        if idle is not None and idle is _idle.get() and key not in idle:
            idle[key] = _Idle(connection, cleanup.pop_all(), time.monotonic())
