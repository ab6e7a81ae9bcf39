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
from etl.core.words import plural
from etl.engine import build
from etl.engine.definition import TaskDefinition, label
from etl.engine.walk import Walk
from etl.operate import stored
from etl.storage import disk
from etl.storage.batches import Batches
from etl.storage.files import File
from etl.storage.raw import Raw
from etl.storage.target import Target
from etl.warehouse import partition_list, partitions
from etl.warehouse.content_summary import ContentSummary
from etl.warehouse.table import Table

DROPPED = "Its table was dropped or emptied."
MISSING = "The warehouse does not have it."
GONE = (DROPPED, MISSING)
STALE = "Older code built it."
_LOADED_ELSEWHERE = "It is out of date, and this raw layer lacks the data that it was made from."
_ORPHANED = "The task that built it is gone. Load it again with the one that took its place."
_RESTORE = "Restore it from a backup, or fetch it again with `etl run --force`."


@dataclass(frozen=True)
class Finding:
    """The result of comparing one output with its receipt."""

    target: Target
    # None if it agrees with its receipt.
    problem: str | None
    # These are set only if the output can be rebuilt.
    receipt: Receipt | None = None
    entry: partition_list.Entry | None = None

    @property
    def builder(self) -> list[Any] | None:
        known = self.receipt or self.entry
        return known.builder if known else None


def inspect() -> Iterator[Finding]:
    """Yield a finding for each raw folder, file, table and partition."""
    for folder in stored.raw_folders():
        problem = _check_editions(folder) if isinstance(folder, Raw) else _check_batches(folder)
        yield Finding(folder, problem)
    for layer in ("staged", "quarantine", "reports"):
        for file in stored.files(layer):
            finding = _check_file(file)
            yield _recheck(finding) if finding.problem else finding
    stored.list_partitions()
    for table, receipt in stored.tables():
        finding = _check_table(table, receipt)
        yield _recheck(finding) if finding.problem else finding
    yield from _lost()
    # A receipt of format 1 has no `logic`, and so cannot show whether the code has changed.
    for each in (stale for stale in stored.stale_partitions() if "logic" in stale.receipt.stored):
        if each.is_buildable:
            yield Finding(each.entry.table, STALE, entry=each.entry)
        else:
            yield Finding(each.entry.table, _LOADED_ELSEWHERE)
    for pipeline, name in partition_list.tables():
        yield from (Finding(e.table, _ORPHANED) for e in partitions.orphaned(pipeline, name))


def _lost() -> list[Finding]:
    """Return the tables and partitions that have a receipt or are listed in raw/, but are gone."""
    found = {}
    for pipeline, name in partition_list.tables():
        for entry in partitions.missing(pipeline, name):
            found[entry.table.place] = Finding(entry.table, MISSING, entry=entry)
    for warehouse in stored.warehouses().values():
        for name, receipt in warehouse.lost_receipts():
            table = Table.of(warehouse, name, receipt)
            listed = found[table.place].entry if table.place in found else None
            found[table.place] = Finding(table, DROPPED, receipt, listed)
    return list(found.values())


def _recheck(finding: Finding) -> Finding:
    """Check again under the output's lock, in case a run was just replacing it."""
    target = finding.target
    with disk.lock(target.key):
        if isinstance(target, Table):
            return _check_table(target, receipt) if (receipt := target.receipt()) else finding
        return _check_file(target) if isinstance(target, File) else finding


def _differs(path: Path, sha256: object) -> str | None:
    if not path.is_file():
        return "is missing"
    return None if file_digest(path).startswith(str(sha256)) else "differs from its receipt"


def _check_editions(raw: Raw) -> str | None:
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


def _check_batches(batches: Batches) -> str | None:
    receipt = batches.stored_receipt()
    try:
        for number in range(max(batches.count(), receipt.stored["batches"] if receipt else 0)):
            batch = batches[number + 1]
            if problem := _differs(batch.path, batch.sha256):
                return f"{batch.path.name} {problem}. Restore it from a backup."
    except EtlError as error:
        return str(error)
    return None


def _check_file(file: File) -> Finding:
    receipt = file.stored_receipt()
    if receipt is None:
        return Finding(file, "The receipt is damaged. The next run builds it again.")
    problem = None if receipt.stored.get("pruned") else _differs(file.path, receipt.digest)
    return Finding(file, problem and f"It {problem}.", receipt)


def _check_table(table: Table, receipt: Receipt) -> Finding:
    found, loaded = table.count(), receipt.stored["rows"]
    if found != loaded:
        were = "was" if loaded == 1 else "were"
        counts = f"It has {plural(found, 'row')}, and {loaded:,} {were} loaded."
        return Finding(table, counts, receipt)
    if not (expected := ContentSummary.stored_in(receipt.stored)):
        return Finding(table, None, receipt)
    try:
        now = table.contents(receipt)
    except EtlError as error:
        return Finding(table, f"Its columns are not those that were loaded. {error}", receipt)
    is_same = now.filled == expected.filled and (
        now.checksum == expected.checksum or now.hash_version != expected.hash_version
    )
    problem = None if is_same else "Its values are not those that were loaded."
    return Finding(table, problem, receipt)


def catch_up(tasks: list[luigi.Task]) -> None:
    """Rebuild the tasks that read a whole table before all its partitions were repaired."""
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
    """Remove the records of dropped tables, so that they are no longer reported. Returns them."""
    forgotten = []
    for finding in _lost():
        assert isinstance(finding.target, Table)
        forgotten.append(table := finding.target)
        if finding.receipt:
            table.warehouse.remove_lost_receipt(table.name, table.values)
        if finding.entry:
            finding.entry.remove()
    return forgotten


def invalidate_damaged(findings: list[Finding]) -> list[luigi.Task]:
    """Discard the receipts of damaged outputs, and return the tasks that rebuild them.

    An output that was made from a damaged table may be wrong too. Its receipt is also discarded, so
    that its next run rebuilds it.
    """
    built = [(finding, finding.receipt) for finding in findings if finding.receipt]
    damaged = [(finding, receipt) for finding, receipt in built if finding.problem]
    # Import all their modules first, since a model finds its inputs only among imported tasks.
    for finding in (finding for finding in findings if finding.problem and finding.builder):
        with contextlib.suppress(EtlError):
            partition_list.task_of(finding.builder or [])
    builders = (
        _rebuilding_task(finding) for finding in findings if finding.problem and finding.builder
    )
    tasks = list(dict.fromkeys(filter(None, builders)))
    while damaged:
        for finding, _ in damaged:
            with disk.lock(finding.target.key):
                finding.target.discard()
        invalid = {finding.target.key for finding, _ in damaged}
        built = [(finding, r) for finding, r in built if finding.target.key not in invalid]
        tables = {r.recipe.task: f.target.name for f, r in damaged if isinstance(f.target, Table)}
        damaged = [(f, receipt) for f, receipt in built if tables and _reads(receipt, tables)]
    return tasks


def _reads(receipt: Receipt, tables: Mapping[str, str]) -> bool:
    """Whether an output was made from one of `tables`, which maps task labels to table names."""
    queried = {read["name"] for read in receipt.observed if read["kind"] == "table"}
    if tables.keys() & receipt.recipe.inputs.keys() or queried.intersection(tables.values()):
        return True
    # It may require them through a task that only groups others.
    try:
        task = partition_list.task_of(receipt.builder)
    except (EtlError, ValueError):
        return False
    walk = Walk.of_run()
    return any(label(needed) in tables for needed in walk.producers(walk.evaluate(task).inputs))


def _rebuilding_task(finding: Finding) -> luigi.Task | None:
    """Return the task that built an output, unless it is gone or would overwrite a good table."""
    try:
        target, builder = finding.target, finding.builder or []
        if isinstance(target, Table):
            pipeline = target.warehouse.pipeline or ""
            entry = finding.entry or partition_list.Entry(
                pipeline, target.name, target.values, builder
            )
            task = entry.task()
        else:
            task = partition_list.task_of(builder)
        for needed in Walk.over(task).verdicts:
            for table in needed._targets() if isinstance(needed, TaskDefinition) else ():
                held = isinstance(table, Table) and table.receipt()
                if held and held.recipe.task != label(needed):
                    raise EtlError(f"{table} now holds the rows of {held.recipe.task}.")
    except EtlError as error:
        log.warning("%s is left for its next run: %s", finding.target, error)
        return None
    return task
