"""Runs obstore in a child process, for which this file is also the program.

obstore's threads do not survive a fork, and Luigi forks its workers. So the process that runs
tasks never loads it. Each request and each answer is one pickle on the child's standard streams.
Nothing of etl is imported here, so that the child starts quickly.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any


class Failure(Exception):
    """An error in the child. `kind` is the name of its class there."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


class StoreProcess:
    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of an S3Store, with `keys` in place of a credential provider."""
        self._arguments = arguments
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, method: str, *values: Any, **options: Any) -> Any:
        """Call a method of the store, and return its result. For `get`, that is the bytes."""
        pipe = subprocess.PIPE
        # With -P, this folder's modules cannot hide those of the standard library.
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=pipe, stdout=pipe
        )
        assert child.stdin and child.stdout
        try:
            pickle.dump((self._arguments, method, values, options), child.stdin)
            child.stdin.flush()
            failure, result = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.close()
            raise Failure("Ended", "") from None
        if failure:
            raise Failure(*failure)
        return result

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


def _serve() -> None:
    # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stores: list[Any] = []

    def answer(arguments: dict[str, Any], method: str, values: Any, options: Any) -> None:
        try:
            if not stores:
                stores.append(_store(**arguments))
            result = getattr(stores[0], method)(*values, **options)
            reply: Any = None, bytes(result.bytes()) if method == "get" else result
        except BaseException as error:
            reply = (type(error).__name__, str(error)), None
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    # This thread keeps reading, so that no upload outlives a parent that is killed.
    try:
        while True:
            threading.Thread(target=answer, args=pickle.load(sys.stdin.buffer)).start()
    finally:
        os._exit(0)


def _store(keys: dict[str, Any] | None, **arguments: Any) -> Any:
    from obstore.store import S3Store

    if keys is not None:
        arguments["credential_provider"] = lambda: {**keys, "expires_at": None}
    return S3Store(**arguments)


if __name__ == "__main__":
    _serve()
