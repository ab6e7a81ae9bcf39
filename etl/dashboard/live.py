"""Keeps a page up to date, without making it wait for slow work."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

import streamlit as st

from etl.core import run
from etl.dashboard.reading import in_background

T = TypeVar("T")

# How often every page redraws itself.
REDRAW_SECONDS = 60


@contextlib.contextmanager
def following(poll: Callable[[], object], seconds: float | None) -> Iterator[None]:
    """Draw the block, then call `poll()` every `seconds`, and redraw when its result changes.

    If `seconds` is None, nothing is polled.
    """
    drawn, calls = poll() if seconds else None, itertools.count()

    @st.fragment(run_every=seconds)
    def watch() -> None:
        # Skip the first call, made while drawing. During a busy run it would redraw for ever.
        if next(calls):
            with run.pinned():
                has_changed = poll() != drawn
            if has_changed:
                st.rerun()

    yield
    if seconds:
        watch()


class Background(Generic[T]):
    """A value that is computed in a thread. Pages show the last result meanwhile."""

    def __init__(self, first: T) -> None:
        self._value = first
        self._computing: Future[T] | None = None
        self._version: object = None
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._computing is not None and not self._computing.done()

    @property
    def value(self) -> T:
        computing = self._computing
        if computing and computing.done() and not computing.exception():
            return computing.result()
        return self._value

    def start(self, compute: Callable[[], T], wait_seconds: float = 0) -> None:
        """Compute a new value, unless that is under way already."""
        with self._lock:
            if self.is_busy:
                return
            self._value = self.value
            self._computing = computing = in_background(compute)
        wait([computing], wait_seconds)

    def refresh(self, compute: Callable[[], T], version: object, wait_seconds: float = 0) -> None:
        """Compute a new value if `version` has changed since the last time."""
        if version != self._version and not self.is_busy:
            self._version = version
            self.start(compute, wait_seconds)
