"""Makes large imports quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """An import makes many objects and little garbage. Scanning them takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Else the next collection would scan them all. They join what the program has frozen, or
        # if it has frozen nothing, the oldest generation.
        has_frozen = gc.get_freeze_count() > 0
        gc.freeze()
        if not has_frozen:
            gc.unfreeze()
        if was_enabled:
            gc.enable()
