"""Keeps the garbage collector from scanning what has been imported, which stays until the end."""

import contextlib
import gc
from collections.abc import Iterator

# Saves calling `gc.get_freeze_count()`, which takes as long as a small import.
_has_frozen = False


def freeze() -> None:
    """Never collect the objects that exist now. Only etl's own commands call this."""
    global _has_frozen
    _has_frozen = True
    gc.freeze()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection for an import, of whose time it would take a tenth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Otherwise the next collection would scan all the new objects.
        if _has_frozen or gc.get_freeze_count():
            freeze()
        else:
            # This moves them to the oldest generation.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
