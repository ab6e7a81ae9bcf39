"""Keeps the garbage collector from scanning what has been imported, which stays until the end."""

import contextlib
import gc
from collections.abc import Iterator

# Counting the frozen objects takes as long as a small import.
_has_frozen = False


def freeze() -> None:
    """Never collect what exists now. For etl's own commands, and not for a user's program."""
    global _has_frozen
    _has_frozen = True
    gc.freeze()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """An import makes many objects and little garbage. Scanning them takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Else the next collection would scan them all.
        if _has_frozen or gc.get_freeze_count():
            freeze()
        else:
            # This moves them to the oldest generation.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
