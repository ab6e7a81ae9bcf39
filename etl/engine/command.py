"""Makes the bare `luigi --module ...` command behave well, through Luigi's own configuration.

Luigi imports the module before it reads its settings. Whatever the user has set is left alone.
"""

import atexit
import multiprocessing
import os
import sys
import warnings
from collections.abc import Sequence

from luigi.configuration import get_config

from etl.core import imports, run
from etl.core.log import log
from etl.engine import run_result
from etl.engine.console import Console
from etl.engine.request import program

LUIGID_PORT = 8082

_DEFAULTS = {
    # Luigi exits 0 after each of these.
    "retcode": {
        "already_running": "10",
        "missing_data": "20",
        "not_run": "25",
        "task_failed": "30",
        "scheduling_error": "35",
        "unhandled_exception": "40",
    },
    # Tasks lock their outputs; the pid lock would refuse the same command in another folder.
    "core": {"no_lock": "true"},
    # Without this, a plain task that wrote nothing counts as a success.
    "worker": {"check_complete_on_run": "true"},
}
_SCHEDULER = ("local-scheduler", "scheduler-host", "scheduler-port", "scheduler-url")


def is_luigi_command(argv: Sequence[str]) -> bool:
    return program(argv) == "luigi"


def configure(argv: Sequence[str] = (), *, quiet: bool = False) -> None:
    """Set etl's defaults in Luigi's configuration, install the console, and choose a scheduler."""
    # What has been imported stays until the end, and scanning it takes a tenth of a short run.
    imports.freeze()
    # Luigi's range tasks warn of a default of their own.
    warnings.filterwarnings("ignore", 'Parameter "param_name" with value "None"')
    config = get_config()
    for section, options in _DEFAULTS.items():
        for option, value in options.items():
            if not config.has_option(section, option):
                config.set(section, option, value)
    if not _is_set(argv, "log-level", "logging-conf-file", "no-configure-logging"):
        config.set("core", "no_configure_logging", "true")
        Console(quiet=quiet).install()
    if argv:
        atexit.register(_conclude)
    is_worker = multiprocessing.current_process().name != "MainProcess"
    if is_worker or _is_on_command_line(argv, "help") or _is_set(argv, *_SCHEDULER):
        return
    if luigid_answers():
        config.set("core", "scheduler_host", "127.0.0.1")
        log.info("Graph at http://127.0.0.1:%d", LUIGID_PORT)
    else:
        # Luigi would try for a minute, and then give up.
        config.set("core", "local_scheduler", "true")
        if sys.stderr.isatty():
            log.info("Running without luigid. `etl ui` starts it, to show the graph.")


def _conclude() -> None:
    """Report the end of the run. This runs at exit, as Luigi has no hook for that moment."""
    last = run.latest()
    if not (last and last.is_scheduling):
        return
    ended = run_result.conclude(last)
    if ended and ended.status == "succeeded" and run_result.shared_its_tasks(last):
        # Luigi exits non-zero if another worker did some of the tasks, even when all are done.
        sys.stdout.flush()
        os._exit(0)


def luigid_answers(port: int = LUIGID_PORT) -> bool:
    import http.client

    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1)
    try:
        connection.request("GET", "/api/is_paused")
        return b'"paused"' in connection.getresponse().read(200)
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _is_on_command_line(argv: Sequence[str], option: str) -> bool:
    return any(word.partition("=")[0] == f"--{option}" for word in argv)


def _is_set(argv: Sequence[str], *options: str) -> bool:
    """Whether the user has set one of these `[core]` options, in any of Luigi's spellings."""
    return any(
        _is_on_command_line(argv, option)
        or any(
            get_config().has_option("core", name)
            for name in (option, option.replace("-", "_"), f"default-{option}")
        )
        for option in options
    )
