"""`etl verify`"""

import sys
from typing import Annotated

import luigi
import typer

from etl.cli.output import Json, print_json
from etl.core import run
from etl.core.errors import printable
from etl.engine import command
from etl.operate import verify as verifying


def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Rebuild what differs, from the raw layer.")
    ] = False,
    forget: Annotated[
        bool,
        typer.Option(
            "--forget-dropped", help="Stop reporting tables that were dropped on purpose."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare every receipt with its file or table. Exits 1 while any differs.

    Example: etl verify --repair
    """
    offline = run.RunOptions.given(offline=True, ignore_imports=True)
    with run.pinned(offline):
        for table in verifying.forget_dropped() if forget else ():
            print(printable(f"forgot    {table}"), file=sys.stderr)
        findings = list(verifying.inspect())
        tasks = verifying.invalidate_damaged(findings) if repair else []
    if tasks:
        command.configure()
        with run.pinned(offline):
            luigi.build(tasks)
            verifying.catch_up(tasks)
    problems = [
        {
            "target": str(finding.target),
            "problem": finding.problem,
            "repaired": bool(repair and finding.builder and verifying.is_repaired(finding)),
        }
        for finding in findings
        if finding.problem
    ]
    if as_json:
        print_json({"checked": len(findings), "problems": problems})
    else:
        for each in problems:
            verdict = "repaired" if each["repaired"] else "DIFFERS"
            print(printable(f"{verdict:<9} {each['target']}: {each['problem']}"))
        print(f"{len(findings):,} checked, {len(problems):,} differed from their receipts.")
        if any(each["repaired"] for each in problems):
            print("Run the pipelines to refresh what was made from the repaired tables.")
        elif not repair and any(finding.problem and finding.builder for finding in findings):
            print("`etl verify --repair` rebuilds them from the raw layer.")
        if any(each["problem"] in verifying.GONE and not each["repaired"] for each in problems):
            print("If you dropped a table on purpose: `etl verify --forget-dropped`.")
    raise typer.Exit(0 if all(each["repaired"] for each in problems) else 1)
