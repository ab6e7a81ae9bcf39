"""Compares the receipts with the files and tables, and rebuilds what differs."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import luigi
from luigi.task import flatten

from etl.core import run
from etl.core.digests import file_digest
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.receipt import Receipt
from etl.engine import build
from etl.engine.definition import TaskDefinition, label
from etl.engine.walk import Walk
from etl.operate import stored
from etl.storage import disk
from etl.storage.batches import Batches
from etl.storage.files import File
from etl.storage.raw import Raw
from etl.storage.target import Target
from etl.warehouse import catalog, partitions
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.table import Table

DROPPED = "Its table was dropped or emptied."
MISSING = "The warehouse does not have it."
GONE = (DROPPED, MISSING)
STALE = "Older code built it."
_LOADED_ELSEWHERE = "It is not what this raw layer gives, which lacks what it was made from."
_ORPHANED = "The task that built it is gone. Load it again with the one that took its place."
_RESTORE = "Restore it from a backup, or fetch it again with `etl run --force`."


@dataclass(frozen=True)
class Finding:
    target: Target
    # None if it agrees with its receipt.
    problem: str | None
    # Only of what can be rebuilt.
    receipt: Receipt | None = None
    entry: catalog.Entry | None = None

    @property
    def builder(self) -> list[Any] | None:
        known = self.receipt or self.entry
        return known.builder if known else None


def inspect() -> Iterator[Finding]:
    for folder in stored.raw_folders():
        problem = _editions(folder) if isinstance(folder, Raw) else _batches(folder)
        yield Finding(folder, problem)
    for layer in ("staged", "quarantine", "reports"):
        for file in stored.files(layer):
            finding = _file(file)
            yield _again(finding) if finding.problem else finding
    stored.list_partitions()
    for table, receipt in stored.tables():
        finding = _table(table, receipt)
        yield _again(finding) if finding.problem else finding
    yield from _gone()
    # Of a receipt of format 1, it cannot be told whether its task's code has changed since.
    for each in (stale for stale in stored.stale_partitions() if "logic" in stale.receipt.stored):
        if each.is_buildable:
            yield Finding(each.entry.table, STALE, entry=each.entry)
        else:
            yield Finding(each.entry.table, _LOADED_ELSEWHERE)
    for pipeline, name in catalog.tables():
        yield from (Finding(e.table, _ORPHANED) for e in partitions.orphaned(pipeline, name))


def _gone() -> list[Finding]:
    """What a warehouse has receipts for, or raw/ lists, and the warehouse does not hold."""
    found = {}
    for pipeline, name in catalog.tables():
        for entry in partitions.missing(pipeline, name):
            found[entry.table.place] = Finding(entry.table, MISSING, entry=entry)
    for warehouse in stored.warehouses().values():
        for name, receipt in warehouse.lost_receipts():
            table = Table.of(warehouse, name, receipt)
            listed = found[table.place].entry if table.place in found else None
            found[table.place] = Finding(table, DROPPED, receipt, listed)
    return list(found.values())


def _again(finding: Finding) -> Finding:
    """Look again under the lock, in case a run was just replacing it."""
    target = finding.target
    with disk.lock(target.key):
        if isinstance(target, Table):
            return _table(target, receipt) if (receipt := target.receipt()) else finding
        return _file(target) if isinstance(target, File) else finding


def _differs(path: Path, sha256: object) -> str | None:
    if not path.is_file():
        return "is missing"
    return None if file_digest(path).startswith(str(sha256)) else "differs from its receipt"


def _editions(raw: Raw) -> str | None:
    receipt = raw.stored_receipt()
    if receipt is None:
        return "The receipt is damaged. The next run fetches it again."
    # An edition's name carries the start of its digest.
    marks = {path: re.search(r"Z-([0-9a-f]{12})", path.name) for path in raw.editions()}
    digests = {path: mark[1] for path, mark in marks.items() if mark}
    for path, sha256 in (digests | {raw.path: receipt.stored.get("sha256")}).items():
        if problem := _differs(path, sha256):
            return f"{path.name} {problem}. {_RESTORE}"
    return None


def _batches(batches: Batches) -> str | None:
    receipt = batches.stored_receipt()
    try:
        for number in range(max(batches.count(), receipt.stored["batches"] if receipt else 0)):
            batch = batches[number + 1]
            if problem := _differs(batch.path, batch.sha256):
                return f"{batch.path.name} {problem}. Restore it from a backup."
    except EtlError as error:
        return str(error)
    return None


def _file(file: File) -> Finding:
    receipt = file.stored_receipt()
    if receipt is None:
        return Finding(file, "The receipt is damaged. The next run builds it again.")
    problem = None if receipt.stored.get("pruned") else _differs(file.path, receipt.digest)
    return Finding(file, problem and f"It {problem}.", receipt)


def _table(table: Table, receipt: Receipt) -> Finding:
    found, loaded = table.count(), receipt.stored["rows"]
    if found != loaded:
        return Finding(table, f"It has {found:,} rows, and {loaded:,} were loaded.", receipt)
    if not (expected := ContentSummary.stored_in(receipt.stored)):
        return Finding(table, None, receipt)
    try:
        now = table.contents(receipt)
    except EtlError as error:
        return Finding(table, f"Its columns are not those that were loaded. {error}", receipt)
    is_same = now.filled == expected.filled and (
        now.checksum == expected.checksum or now.hash_version != expected.hash_version
    )
    return Finding(
        table, None if is_same else "Its values are not those that were loaded.", receipt
    )


def catch_up(tasks: list[luigi.Task]) -> None:
    """A task that reads a whole table may have run before all of that was repaired."""
    for task in tasks:
        # A failure has been reported already, and shows as not repaired.
        with contextlib.suppress(EtlError):
            if all(target.exists() for target in flatten(task.output())):
                build.catch_up(task)


def is_repaired(finding: Finding) -> bool:
    if finding.problem == STALE and finding.entry:
        with run.from_raw_layer():
            return Walk().evaluate(finding.entry.task()).is_done
    return finding.target.exists()


def forget_dropped() -> list[Table]:
    """Accept that the rows of dropped tables are gone, and return what they were."""
    given_up = []
    for finding in _gone():
        assert isinstance(finding.target, Table)
        given_up.append(table := finding.target)
        if finding.receipt:
            table.warehouse.remove_lost_receipt(table.name, table.values)
        if finding.entry:
            finding.entry.remove()
    return given_up


def void_damaged(findings: list[Finding]) -> list[luigi.Task]:
    """Void the receipts of what is damaged, and return the tasks that build it again.

    What was made from a damaged table may be wrong too, so its next run rebuilds it.
    """
    built = [(finding, finding.receipt) for finding in findings if finding.receipt]
    damaged = [(finding, receipt) for finding, receipt in built if finding.problem]
    # A model finds only the tasks that are imported.
    for finding in (finding for finding in findings if finding.problem and finding.builder):
        with contextlib.suppress(EtlError):
            catalog.task_of(finding.builder or [])
    builders = (_builder(finding) for finding in findings if finding.problem and finding.builder)
    tasks = list(dict.fromkeys(filter(None, builders)))
    while damaged:
        for finding, _ in damaged:
            with disk.lock(finding.target.key):
                finding.target.discard()
        voided = {finding.target.key for finding, _ in damaged}
        built = [(finding, r) for finding, r in built if finding.target.key not in voided]
        tables = {r.recipe.task: f.target.name for f, r in damaged if isinstance(f.target, Table)}
        damaged = [(f, receipt) for f, receipt in built if tables and _reads(receipt, tables)]
    return tasks


def _reads(receipt: Receipt, tables: Mapping[str, str]) -> bool:
    """Whether it was made from one of these tables, which are given by their tasks' labels."""
    queried = {read["name"] for read in receipt.observed if read["kind"] == "table"}
    if tables.keys() & receipt.recipe.inputs.keys() or queried.intersection(tables.values()):
        return True
    # It may require them through a task that only groups others.
    try:
        task = catalog.task_of(receipt.builder)
    except (EtlError, ValueError):
        return False
    walk = Walk.of_run()
    return any(label(needed) in tables for needed in walk.producers(walk.evaluate(task).inputs))


def _builder(finding: Finding) -> luigi.Task | None:
    """The task that built it, unless that is gone, or running it would harm a sound table."""
    try:
        target, builder = finding.target, finding.builder or []
        if isinstance(target, Table):
            pipeline = target.warehouse.pipeline or ""
            entry = finding.entry or catalog.Entry(pipeline, target.name, target.values, builder)
            task = entry.task()
        else:
            task = catalog.task_of(builder)
        for needed in Walk.over(task).verdicts:
            for table in needed._targets() if isinstance(needed, TaskDefinition) else ():
                held = isinstance(table, Table) and table.receipt()
                if held and held.recipe.task != label(needed):
                    raise EtlError(f"{table} now holds the rows of {held.recipe.task}.")
    except EtlError as error:
        log.warning("%s is left for its next run: %s", finding.target, error)
        return None
    return task
