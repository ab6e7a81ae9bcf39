"""Logs who holds the lock that a load is waiting for."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from etl.core.log import log

# A shorter wait is not worth a line of output.
NOTICE_SECONDS = 2.0
_LONGEST_PAUSE = 15.0


class LockWait:
    """Logs each new holder of a lock, and remembers the last for an error message."""

    def __init__(self) -> None:
        self.holder = ""

    def note(self, holder: str) -> None:
        if holder and holder != self.holder:
            self.holder = holder
            log.info("waiting   for %s", holder)

    @contextlib.contextmanager
    def watching(self, find_holder: Callable[[], str]) -> Iterator[None]:
        """Call `find_holder` now and then from another thread, while this one is blocked."""
        has_ended = threading.Event()

        def watch() -> None:
            pause = NOTICE_SECONDS
            while not has_ended.wait(pause):
                self.note(find_holder())
                pause = min(pause * 1.5, _LONGEST_PAUSE)

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
