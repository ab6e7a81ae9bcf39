"""Keeps a page up to date, without making it wait for what is slow to find out."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

import streamlit as st

from etl.core import run
from etl.dashboard.reading import in_background

T = TypeVar("T")


@contextlib.contextmanager
def following(look: Callable[[], object], seconds: float | None) -> Iterator[None]:
    """Draw the block, and the page again once `look()` gives another answer. None never looks."""
    drawn, calls = look() if seconds else None, itertools.count()

    @st.fragment(run_every=seconds)
    def watch() -> None:
        # The first call is part of the drawing, which a busy run would otherwise never let end.
        if next(calls):
            with run.pinned():
                has_changed = look() != drawn
            if has_changed:
                st.rerun()

    yield
    if seconds:
        watch()


class Lagging(Generic[T]):
    """A value that is worked out in the background. Pages show the last one meanwhile."""

    def __init__(self, compute: Callable[[], T], first: T, pause_seconds: float = 0) -> None:
        self._compute, self._value, self._pause_seconds = compute, first, pause_seconds
        self._computing: Future[T] | None = None
        self._version: object = None
        self._began = -math.inf

    @property
    def value(self) -> T:
        if (computing := self._computing) and computing.done() and not computing.exception():
            self._value = computing.result()
        return self._value

    def refresh(self, version: object, patience_seconds: float = 0) -> None:
        """Begin again if `version` is another than last time, and the pause is over."""
        is_idle = self._computing is None or self._computing.done()
        is_due = version != self._version and time.monotonic() - self._began > self._pause_seconds
        if is_idle and is_due:
            self._value, self._version, self._began = self.value, version, time.monotonic()
            self._computing = in_background(self._compute)
            wait([self._computing], patience_seconds)
