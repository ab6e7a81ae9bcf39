"""Runs `etl` in a forked child: as a new process would, but with the libraries imported already."""

import itertools
import os
import signal
import sys
import tempfile
import traceback

import duckdb  # noqa: F401
import pandas  # noqa: F401
import pyarrow.parquet  # noqa: F401
import pydantic
import sqlglot.dialects.duckdb  # noqa: F401

import etl.cli.main
import etl.warehouse.loads.task
from etl.core import source_code
from etl.engine import journal

_WRITES = ("os.rename", "os.remove", "os.mkdir", "fcntl.flock")
# Its first validator makes pydantic search every installed package for plugins.
pydantic.TypeAdapter(int)


def forked(*arguments, env=None, kill_at=None):
    """The exit code and the output. `kill_at` is a SIGKILL before that many changes to the disk."""
    with tempfile.TemporaryFile("w+") as output:
        if not (pid := os.fork()):
            os._exit(_child(arguments, env or {}, kill_at, output))
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return code, output.read()


def succeeds(*arguments, **options):
    code, output = forked(*arguments, **options)
    assert code == 0, output
    return output


def fails(*arguments, **options):
    code, output = forked(*arguments, **options)
    assert code == 1 and "Traceback" not in output, output
    return output


def _child(arguments, env, kill_at, output):
    changes = itertools.count(1)

    def count(event, _):
        if event in _WRITES and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.stdout = sys.stderr = output
        sys.argv, sys.dont_write_bytecode = ["etl", *map(str, arguments)], True
        os.environ.update({name: str(value) for name, value in env.items()})
        sys.modules.pop("shop", None)
        source_code._sources.clear()
        sys.path_importer_cache.clear()
        if kill_at:
            sys.addaudithook(count)
        etl.cli.main.main()
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code)
            return 1
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        # Unlike a real exit, `os._exit()` does not wait for the thread that ends the journal.
        journal.wait_until_closed(5)
        output.flush()
    return 70
