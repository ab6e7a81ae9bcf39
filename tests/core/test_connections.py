import contextlib
import io
import os

import pytest

from etl.core import connections


def use(server="a"):
    with connections.reused(server, io.StringIO) as connection:
        return connection


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(connections, "_IDLE_SECONDS", 1000)


def test_a_connection_is_reused_within_a_block_and_closed_at_its_end():
    assert use().closed
    with connections.keeping():
        first = use()
        assert use() is first and not first.closed
        assert use("b") is not first
        with connections.reused("a", io.StringIO) as outer:
            inner = use()
        assert inner is not outer
    assert first.closed and inner.closed


def test_one_that_failed_or_was_idle_for_long_is_closed(monkeypatch):
    with connections.keeping():
        with contextlib.suppress(KeyError), connections.reused("a", io.StringIO) as failed:
            raise KeyError
        assert failed.closed
        idle = use()
        monkeypatch.setattr(connections, "_IDLE_SECONDS", -1)
        assert use() is not idle and idle.closed


def test_one_that_outlasts_its_block_is_closed():
    with contextlib.ExitStack() as stream, connections.keeping():
        connection = stream.enter_context(connections.reused("a", io.StringIO))
    assert connection.closed


def test_a_forked_child_makes_its_own():
    with connections.keeping():
        parents = use()
        if not (child := os.fork()):
            os._exit(use() is parents or parents.closed)
        assert os.waitpid(child, 0)[1] == 0
