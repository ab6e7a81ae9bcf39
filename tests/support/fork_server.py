"""Starts `etl` and `luigi` commands without importing their libraries each time.

A server imports the heavy libraries once, and forks for each command. It imports neither etl nor
Luigi, which read the arguments, the environment and the working directory at import. So the child
imports those, runs the real console script, and exits as any Python program does.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

_LIBRARIES = (
    *("duckdb", "numpy", "pandas", "pyarrow.csv", "pyarrow.dataset", "pyarrow.parquet"),
    *("paramiko", "psycopg2", "pymysql", "requests", "rich.cells", "tenacity", "typer"),
    *("pydantic.fields", "pydantic.main", "pydantic.networks", "pydantic.types"),
    *("sqlglot", "sqlglot.dialects.duckdb"),
    *("argparse", "jsonschema", "logging.config", "multiprocessing.queues", "sqlite3", "tomllib"),
)
_BIN = str(Path(sys.executable).parent)
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


class Command:
    """A running command, whose two outputs are one. Leaving its block kills it with its workers."""

    def __init__(self, argv, env, cwd=None):
        os.umask(umask := os.umask(0o022))
        request = [list(map(str, argv)), env, str(Path(cwd or "").absolute()), umask]
        ours, theirs = socket.socketpair()
        output, childs_end = os.pipe()
        with theirs:
            socket.send_fds(next(servers()), [b"."], [theirs.fileno(), childs_end])
        os.close(childs_end)
        with ours:
            ours.sendall(json.dumps(request).encode() + b"\n")
            self._replies = ours.makefile()
        self.pid, self.returncode, self.output = int(self._replies.readline()), None, ""
        self._follower = threading.Thread(target=self._follow, args=[output], daemon=True)
        self._follower.start()

    def _follow(self, output):
        with self._replies, os.fdopen(output) as pipe:
            self.output = pipe.read()
            self.returncode = int(self._replies.readline())

    def ends(self, within=None):
        """Wait for the end, or for so many seconds. True if it has ended."""
        self._follower.join(within)
        return not self._follower.is_alive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.ends(within=0):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.ends()


def can_fork(program, env):
    """Not for other programs, nor with variables that only a starting interpreter reads."""
    is_ours = os.path.split(program) in ((_BIN, "etl"), (_BIN, "luigi"))
    return is_ours and _start_up_settings(env) == _start_up_settings(_ENVIRONMENT)


def _start_up_settings(env):
    prefixes = ("PYTHON", "LANG", "LC_", "LD_")
    return {k: v for k, v in env.items() if k.startswith(prefixes) and k != "PYTHONPATH"}


@functools.cache
def servers():
    """Two take turns, so that one command and the next hash strings differently."""
    connections = []
    for _ in range(2):
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", __file__, str(theirs.fileno())]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            server = subprocess.Popen(argv, env=_ENVIRONMENT, pass_fds=[theirs.fileno()], **pipes)
        atexit.register(server.kill)
        connections.append((ours, server))
    for connection, server in connections:
        assert connection.recv(1), server.stdout.read().decode()
    return itertools.cycle([connection for connection, _ in connections])


def _serve(tests):
    """Returns only in a child, with the connection and the pipe of its command."""
    for library in _LIBRARIES:
        importlib.import_module(library)
    # Its first validator makes pydantic search every installed package for plugins.
    sys.modules["pydantic"].TypeAdapter(int)
    # A collection would touch every object, and so copy all the memory that the child shares.
    gc.freeze()
    tests.send(b".")
    while descriptors := socket.recv_fds(tests, 1, 2)[1]:
        if not os.fork():
            tests.close()
            return socket.socket(fileno=descriptors[0]), descriptors[1]
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _supervise(connection, output):
    """Returns the request in a child. The parent reports that child's id and its exit code."""
    with connection, connection.makefile() as requests:
        request = json.loads(requests.readline())
        if pid := os.fork():
            os.close(output)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with contextlib.suppress(BrokenPipeError):
                connection.sendall(b"%d\n" % code)
            os._exit(0)
        os.setsid()
        connection.sendall(b"%d\n" % os.getpid())
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    return request


def _become(argv, env, cwd, umask):
    os.chdir(cwd)
    os.umask(umask)
    if not can_fork(argv[0], env):
        os.execve(argv[0], argv, env)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    folders = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [_BIN, *map(os.path.abspath, folders)]
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_supervise(*_serve(socket.socket(fileno=int(sys.argv[1])))))
