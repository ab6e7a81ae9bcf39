"""`etl schedule`"""

import logging
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Annotated

import typer

from etl.cli.output import local
from etl.core import alerts, run
from etl.core.errors import EtlError
from etl.core.settings import config_path
from etl.engine.console import describe_error
from etl.operate.pipelines import Job, Pipeline, configured
from etl.operate.schedule import ChildProcesses, log, tick


def schedule(
    once: Annotated[bool, typer.Option("--once", help="Run what is due, then exit.")] = False,
) -> None:
    """Run each pipeline at its cron times, with retries, a time limit and alerts.

    Example: etl schedule --once
    """
    logging.basicConfig(format="%(asctime)s  %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    pipelines = _checked_pipelines()
    if not any(pipeline.cron for pipeline in pipelines.values()):
        raise EtlError(
            f'Nothing is scheduled. Add to {config_path()}:\n[pipelines.NAME]\ncron = "0 6 * * *"'
        )
    children = ChildProcesses()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda *_: children.stopping.set())

    def tick_safely(name: str, pipeline: Pipeline) -> bool:
        try:
            with run.pinned():
                return tick(name, pipeline, children)
        except SystemExit:
            return False
        # A full disk or a bad setting must not end the scheduler, or hold back other pipelines.
        except Exception as error:
            log.error("%s: %s", name, describe_error(error))
            return False

    if not once:
        log.info("Scheduling %s until Ctrl-C", ", ".join(pipelines))
    ticks: dict[str, Future[bool]] = {}
    with ThreadPoolExecutor(max_workers=256) as threads:
        while True:
            for name, pipeline in pipelines.items():
                if name not in ticks or ticks[name].done():
                    ticks[name] = threads.submit(tick_safely, name, pipeline)
            if once or children.stopping.wait(60 - time.time() % 60):
                break
            try:
                pipelines = _checked_pipelines()
            except EtlError as error:
                log.error("The schedule stays as it was. %s", error)
    if not once:
        return
    for name, pipeline in pipelines.items():
        if not pipeline.paused and (due := pipeline.next_time(datetime.now(UTC))):
            log.info("%s: next due at %s", name, local(due))
    if not all(future.result() for future in ticks.values()):
        raise typer.Exit(1)


def _checked_pipelines() -> dict[str, Pipeline]:
    """Read and check the settings. This happens each minute, so an edit needs no restart."""
    with run.pinned():
        alerts.destinations()
        return {name: Job(name).settings for name in configured()}
