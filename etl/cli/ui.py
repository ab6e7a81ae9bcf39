"""`etl ui` and `etl graph`"""

import os
from typing import Annotated, Any

import luigi
import typer

from etl.cli.targets import Targets, parse
from etl.core import run
from etl.core.errors import EtlError
from etl.core.settings import data_dir
from etl.engine import luigid
from etl.engine.command import LUIGID_PORT, luigid_answers
from etl.engine.definition import label
from etl.engine.walk import Walk
from etl.operate import runs
from etl.storage import disk

# An installed package has no luigi.cfg, so its settings are repeated here. It gives the reasons.
SCHEDULER_SETTINGS = {
    "remove_delay": "86400",
    "stable_done_cooldown_secs": "0",
    "worker_disconnect_delay": "20",
}

Port = Annotated[
    int,
    typer.Option("--port", metavar="PORT", min=1, max=65535, help="luigid's port on 127.0.0.1."),
]


def ui(port: Port = LUIGID_PORT) -> None:
    """Start luigid, Luigi's scheduler and visualiser, on 127.0.0.1 until Ctrl-C.

    Example: etl ui
    """
    import luigi.server

    config = luigi.configuration.get_config()
    state = data_dir() / "state/luigid.pickle"
    disk.make_folder(state.parent)
    for option, value in {**SCHEDULER_SETTINGS, "state_path": str(state)}.items():
        if not config.has_option("scheduler", option):
            # Luigi's configuration reads % as the start of a reference.
            config.set("scheduler", option, value.replace("%", "%%"))
    print(
        f"luigid is at http://127.0.0.1:{port}. `etl graph NAME` shows a whole graph.", flush=True
    )
    try:
        luigi.server.run(api_port=port, address="127.0.0.1")
    except OSError as error:
        raise EtlError(f"luigid cannot listen on port {port}: {error.strerror}.") from None


def graph(targets: Targets = None, port: Port = LUIGID_PORT) -> None:
    """Show a pipeline's whole graph in luigid, finished tasks too, without running it.

    Example: etl graph mlb
    """
    jobs, options = parse(targets)
    if not luigid_answers(port):
        raise EtlError("luigid is not running. Start it in another terminal with `etl ui`.")
    url = f"http://127.0.0.1:{port}"
    # Its methods are made at import, where mypy does not see them.
    scheduler: Any = luigi.RemoteScheduler(url)
    with run.pinned():
        roots = [job.task(options) for job in jobs]
        walk = Walk.over(*roots)
        names = [job.name for job in jobs]
        errors = runs.unresolved_errors(names, {label(root) for root in roots})
        is_running = runs.is_running(names)
    known = scheduler.graph()
    for task, verdict in walk.verdicts.items():
        shown = known.get(task.task_id, {}).get("status")
        # A change of status would hold up a run that is under way, or have it repeat a task.
        if shown and is_running:
            continue
        error = errors.get(label(task), "")
        if shown in ("FAILED", "DISABLED") and (error or not verdict.is_done):
            continue
        status = "DONE" if verdict.is_done else "PENDING"
        if error:
            status = "FAILED"
        deps = [needed.task_id for needed in verdict.inputs]
        luigid.set_status(scheduler, f"etl graph {os.getpid()}", task, status, error, deps=deps)
    for root in roots:
        print(f"{url}/static/visualiser/index.html#tab=graph&hideDone=0&taskId={root.task_id}")
