"""Acts on a call that blocks for too long."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from etl.core.log import log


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


def announced(awaited: str) -> contextlib.AbstractContextManager[None]:
    """Say what a block waits for, once that has taken long enough to notice."""
    return after(2, lambda: log.info("waiting   for %s", awaited))
