"""`etl doctor`"""

import os
from typing import Annotated

import typer

from etl.cli.output import Json, print_json
from etl.core import run
from etl.core.errors import printable
from etl.core.registry import installed_pipelines
from etl.operate.pipelines import Job, configured


def doctor(
    pipelines: Annotated[
        list[str] | None,
        typer.Argument(help="The pipelines to check. Default: the configured ones, or else all."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Try each source and warehouse with one small read-only request. Exits 1 on a fault.

    Example: etl doctor mlb weather
    """
    # It imports every kind of source and export, which other commands should not wait for.
    from etl.operate import doctor as doctoring

    os.environ.setdefault("ETL_HTTP__ATTEMPTS", "1")
    found = []
    with run.pinned():
        jobs = Job.named(pipelines or list(configured() or installed_pipelines()))
        for diagnosis in doctoring.examine(jobs):
            found.append(diagnosis)
            if not as_json:
                subject = f"{diagnosis.pipeline} {diagnosis.subject}".strip()
                line = f"{'ok' if diagnosis.ok else 'FAILED':<7} {subject}: {diagnosis.message}"
                print(printable(line), flush=True)
    if as_json:
        print_json(found)
    raise typer.Exit(0 if all(diagnosis.ok for diagnosis in found) else 1)
