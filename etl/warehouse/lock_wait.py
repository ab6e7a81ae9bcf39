"""Acts on a call that blocks for too long."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from etl.core.log import log

# A shorter wait is not worth a line of output.
NOTICE_SECONDS = 2.0
_LONGEST_PAUSE = 15.0


@contextlib.contextmanager
def after(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` from another thread, unless the block has ended by then."""
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        # No thread may be left for Luigi to fork with.
        timer.join()


class Waiting:
    """Says whom a load waits for, once for each, and remembers the last."""

    def __init__(self) -> None:
        self.holder = ""

    def note(self, holder: str) -> None:
        if holder and holder != self.holder:
            self.holder = holder
            log.info("waiting   for %s", holder)

    @contextlib.contextmanager
    def watching(self, find_holder: Callable[[], str]) -> Iterator[None]:
        """Ask now and then from another thread, since a statement that waits cannot tell."""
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
