"""Kills a command at random moments."""

import contextlib
import itertools
import random
import signal
import threading
import time

import pytest

from tests.support import fork_server
from tests.support.running import BIN, command, environment

# How many kills a test makes: `make test` a few, and `make soak` many.
FEW, MANY = 3, 50
KILLS = [FEW, pytest.param(MANY, marks=pytest.mark.soak)]


class Killer:
    """Sends SIGKILL at a seeded moment between the end of start-up and the end of a whole run."""

    def __init__(self, seed=0):
        self._dice = random.Random(seed)
        self._landed = 0
        fork_server.servers()
        began = time.monotonic()
        command("etl", "--help")
        self._start_up = self._whole = time.monotonic() - began

    def turns(self, kills):
        """Counts from 1 until so many kills have hit a run that was still under way."""
        return itertools.takewhile(lambda _: self._landed < kills, itertools.count(1))

    def undisturbed(self, *arguments, **options):
        """Run the command to its end, and learn how long that takes."""
        began = time.monotonic()
        output = command(*arguments, **options)
        self._whole = time.monotonic() - began
        return output

    def kill(self, program, *arguments, env=None, cwd=None):
        """Start the command and kill it with its workers."""
        moment = self._dice.uniform(min(self._start_up, self._whole / 2), self._whole)
        with fork_server.Command([BIN / program, *arguments], environment(env), cwd) as process:
            process.ends(within=moment)
        self._landed += process.returncode == -signal.SIGKILL


@contextlib.contextmanager
def repeating(step, pause=0):
    """Calls `step` over and over in the background, for the length of the block."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(pause):
            step()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def polling(look, pause=0.02):
    """Yields all that `look` returns or raises meanwhile."""
    seen = set()

    def poll():
        try:
            seen.add(look())
        except Exception as error:
            seen.add(repr(error))

    with repeating(poll, pause):
        yield seen
