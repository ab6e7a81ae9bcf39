"""`etl backfill`"""

import contextlib
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import luigi
import typer

from etl.cli.environments import Env
from etl.cli.targets import parse
from etl.core.errors import EtlError, printable
from etl.core.log import log
from etl.core.run import Run, RunOptions, pinned
from etl.engine import command, journal, run_result
from etl.engine.console import exit_interrupted
from etl.engine.definition import label
from etl.operate import backfill as backfilling
from etl.operate import runs

_PROGRESS_SECONDS = 2
_NAMED_FOR_EACH_CAUSE = 10


def backfill(
    target: Annotated[
        list[str],
        typer.Argument(
            metavar="MODULE:Task [task options]", help="The task to run, and its other parameters."
        ),
    ],
    first: Annotated[
        str, typer.Option("--from", metavar="PERIOD", help="The first day, month or hour.")
    ] = "",
    last: Annotated[
        str,
        typer.Option("--to", metavar="PERIOD", help="The last day, month or hour. It is included."),
    ] = "",
    stale: Annotated[
        bool,
        typer.Option("--stale", help="Rebuild the partitions that are out of date, not a range."),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also rebuild periods that are complete.")
    ] = False,
    offline: Annotated[
        bool, typer.Option("--offline", help="Build from the raw layer, and contact no source.")
    ] = False,
    workers: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many tasks to run at once.")
    ] = 1,
    env: Env = None,
) -> None:
    """Run a task for each period of a range. A failed period does not stop the others.

    Example: etl backfill etl.taxi:LoadTrips --from 2024-01 --to 2024-06 --color green
    """
    [job, *more], options = parse(target, env=env)
    is_clear = not (first or last) if stale else bool(first and last)
    if more or not is_clear:
        raise EtlError("Give one MODULE:Task, and then either --from and --to, or --stale.")
    family = job.task_class().get_task_family()
    run_options = RunOptions.given(
        force=[family] if force else [],
        offline=offline or stale,
        ignore_imports=stale,
        pipeline=job.name,
    )
    command.configure()
    with pinned(run_options) as this_run:
        task = f"{job.module}:{job.family}"
        given = {"first": first, "last": last, "options": options, "stale": stale, "force": force}
        root = backfilling.Backfill(
            of=family,
            span=f"{first} to {last}" if first else "stale",
            arguments=json.dumps({"task": job.name if job.is_named else task, **given}),
        )
        root.tasks = (
            backfilling.stale(job) if stale else backfilling.over_range(job, first, last, options)
        )
        if not root.tasks:
            print(f"No partition of {family} is stale.")
            return
        try:
            with _progress(this_run, root.tasks):
                luigi.build([root], workers=workers)
        except KeyboardInterrupt:
            exit_interrupted()
        ended = run_result.conclude(this_run)
        succeeded = bool(ended and ended.status == "succeeded")
        past = runs.read(Path(this_run.journal)) if this_run.journal else None
        failed = [] if succeeded else list(backfilling.failures(root.tasks, past))
    print(printable(_summary(family, len(root.tasks), failed)))
    raise typer.Exit(0 if succeeded else 1)


@contextlib.contextmanager
def _progress(this_run: Run, tasks: Sequence[luigi.Task]) -> Iterator[None]:
    """Log how many tasks are done. The count is read from the journal, which all workers share."""
    wanted, stopping = set(map(label, tasks)), threading.Event()

    def follow() -> None:
        done: set[str] = set()
        position = 0
        while not stopping.wait(_PROGRESS_SECONDS):
            with contextlib.suppress(OSError), Path(this_run.journal or "").open("rb") as file:
                file.seek(position)
                whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
                position += len(whole_lines)
                now = {line.get("done") for line in journal.entries(whole_lines)} & wanted
                if now - done:
                    done.update(map(str, now))
                    log.info("progress  %d of %d", len(done), len(wanted))

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _summary(family: str, total: int, failed: list[tuple[str, str]]) -> str:
    lines = ["", f"{family}: {total - len(failed):,} of {total:,} complete, {len(failed):,} failed"]
    for cause, group in itertools.groupby(failed, key=lambda failure: failure[1]):
        tasks = [task for task, _ in group]
        if len(tasks) > _NAMED_FOR_EACH_CAUSE:
            tasks = [f"{tasks[0]} and {len(tasks) - 1:,} more, up to {tasks[-1]}"]
        lines += [*(f"  {task}" for task in tasks), f"    {cause.splitlines()[0]}"]
    if failed:
        lines.append("The same command again runs only those.")
    return "\n".join(lines)
