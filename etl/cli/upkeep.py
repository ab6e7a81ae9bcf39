"""`etl doctor`, `etl verify` and `etl prune`"""

import os
import sys
from collections import defaultdict
from typing import Annotated

import luigi
import typer

from etl.cli.output import Json, print_json
from etl.core import run
from etl.core.errors import printable
from etl.core.registry import installed_pipelines
from etl.engine import command
from etl.operate import prune as pruning
from etl.operate import verify as verifying
from etl.operate.pipelines import Job, configured
from etl.storage import disk


def doctor(
    pipelines: Annotated[
        list[str] | None, typer.Argument(help="Default: the configured pipelines, or else all.")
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
        for diagnosis in doctoring.examine(
            Job.named(pipelines or list(configured() or installed_pipelines()))
        ):
            found.append(diagnosis)
            if not as_json:
                subject = f"{diagnosis.pipeline} {diagnosis.subject}".strip()
                line = f"{'ok' if diagnosis.ok else 'FAILED':<7} {subject}: {diagnosis.message}"
                print(printable(line), flush=True)
    if as_json:
        print_json(found)
    raise typer.Exit(0 if all(diagnosis.ok for diagnosis in found) else 1)


def verify(
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild from the raw layer.")] = False,
    forget: Annotated[
        bool, typer.Option("--forget-dropped", help="Stop missing the rows of dropped tables.")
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
        tasks = verifying.void_damaged(findings) if repair else []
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


def prune(
    yes: Annotated[bool, typer.Option("--yes", help="Delete; without it, only tell.")] = False,
    as_json: Json = False,
) -> None:
    """Free old history, task logs, staged files and superseded raw editions.

    Example: etl prune --yes
    """
    kinds = defaultdict(list)
    with run.pinned():
        for candidate in pruning.candidates():
            kinds[candidate.kind].append(candidate)
            if yes:
                candidate.remove()
    if as_json:
        files = [
            {"kind": each.kind, "path": disk.shown(each.path), "bytes": each.size}
            for group in kinds.values()
            for each in group
        ]
        total = sum(each.size for group in kinds.values() for each in group)
        print_json({"deleted": yes, "bytes": total, "files": files})
        return
    for kind, group in kinds.items():
        size = sum(each.size for each in group) / 1e6
        print(f"{'Freed' if yes else 'Would free'} {size:,.1f} MB of {kind} ({len(group):,} files)")
    if not kinds:
        print("Nothing is old enough to prune.")
    elif not yes:
        print("`etl prune --yes` deletes them.")
