"""Which batches of a folder go into its table: each file's last good version.

A corrected file takes the place of its earlier version, also in the order of the rows. A version
that was refused gets another try only while the folder still has it.
"""

import contextlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from etl.core.errors import CheckFailed, EtlError, one_line
from etl.sources import tables
from etl.stage.checker import Checker
from etl.storage.batches import Batch, Batches
from etl.warehouse import origin, partition_list
from etl.warehouse.loads.rules import MustRebuild
from etl.warehouse.portable import storable
from etl.warehouse.schema import Schema
from etl.warehouse.table import Table

_LONGEST_REASON = 600
_MOST_SHOWN = 20


class BadFiles(Exception):
    """These files have to be left out, and the load tried again without them."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        # By the label of each one's batch.
        self.reasons = reasons


class Selection:
    """The batches of one attempt to load. It narrows as files turn out to be bad."""

    def __init__(self, sources: Sequence[Batches], table: Table, *, is_whole: bool) -> None:
        """Unless the load `is_whole`, it adds to the table's rows."""
        facts = _facts_of_last_load(table, is_whole=is_whole)
        self._is_whole = is_whole
        # The following are all by the label of a batch. The bad files, as the receipt keeps them.
        self._refused: dict[str, dict[str, Any]] = {}
        # The files that the table holds.
        self._held: set[str] = set()
        # The files that an earlier load refused, and that get another try.
        self._retried: set[str] = set()
        self._sources: dict[Path, str] = {}
        # The files that an earlier load refused, and that the folder no longer has.
        self.withdrawn: list[Batch] = []
        by_source = [list(self._batches_of(source, facts)) for source in sources]
        self.batches = list(heapq.merge(*by_source, key=lambda batch: batch.added_at))
        self._labels = {(b.path.parent, b.number): tables.label(b.path) for b in self.batches}

    def _batches_of(self, source: Batches, facts: Mapping[str, Any]) -> Iterator[Batch]:
        reached = facts.get("batches", {}).get(source.key, [0])[0]
        refused = {e["batch"]: e for e in facts.get("refused", []) if e["source"] == source.key}
        if self._is_whole:
            batches = source.after()
        else:
            batches = [*map(source.__getitem__, sorted(refused)), *source.after(reached)]
        replaced = {number for batch in batches for number in batch.replaces}
        # Without the index, only the next fetch can tell which files the folder still has.
        removed = source.removed_files() if refused else None
        for batch in batches:
            label = tables.label(batch.path)
            self._sources[batch.path] = source.key
            if batch.source_file is None:
                raise EtlError(
                    f"{label} is no file of a folder, as the load's other batches are. Load each "
                    "kind of source into a partition or a table of its own."
                )
            refusal = _refusal_of(batch, source, refused)
            if not refusal:
                if batch.number <= reached:
                    self._held.add(label)
            elif batch.number in replaced or not refusal["reason"] or removed is None:
                self._refused[label] = refusal
            elif batch.source_file in removed and not removed[batch.source_file]:
                self._refused[label] = refusal
                self.withdrawn.append(batch)
            else:
                self._retried.add(label)
            yield batch

    def _label(self, batch: Batch) -> str:
        return self._labels[batch.path.parent, batch.number]

    def _replaced(self, batch: Batch) -> list[str]:
        places = ((batch.path.parent, number) for number in batch.replaces)
        return [self._labels[place] for place in places if place in self._labels]

    def _places(self) -> dict[str, int]:
        """For each batch's label, the position of its file's first version."""
        places: dict[str, int] = {}
        for place, batch in enumerate(self.batches):
            places[self._label(batch)] = min([place, *(places[r] for r in self._replaced(batch))])
        return places

    def first_received(self) -> dict[str, datetime]:
        return {label: self.batches[place].added_at for label, place in self._places().items()}

    def chosen(self) -> dict[str, Batch]:
        """The batches to load, by their labels, in the order in which their files first came."""
        chosen, places = self._last_good_versions()[0], self._places()
        return {label: chosen[label] for label in sorted(chosen, key=places.__getitem__)}

    def _last_good_versions(self) -> tuple[dict[str, Batch], set[str]]:
        """Each file's last good version, and the labels of the versions that those supersede."""
        chosen, superseded = {}, set[str]()
        # A bad version that was renamed leaves the file's last good one under the old name. A new
        # file of that name corrects it, although its batch does not say so.
        names: set[tuple[Path, str | None]] = set()
        for batch in reversed(self.batches):
            label, name = self._label(batch), (batch.path.parent, batch.source_file)
            if label not in superseded and label not in self._refused and name not in names:
                chosen[label] = batch
                names.add(name)
            if label in superseded or label in chosen:
                superseded.update(self._replaced(batch))
        return chosen, superseded

    def new_corrections(self) -> list[str]:
        """The chosen files that replace a version which the table holds."""
        return [
            one_line(batch.source_file or "")
            for label, batch in self.chosen().items()
            if label not in self._held and not self._held.isdisjoint(self._replaced(batch))
        ]

    def refuse(self, bad: BadFiles) -> None:
        """Leave these files out. Raises if the table holds one of them already."""
        chosen = self.chosen()
        names = {label: one_line(batch.source_file or "") for label, batch in chosen.items()}
        for label, reason in bad.reasons.items():
            batch, name = chosen[label], names[label]
            for other in (other for other in names if other in reason):
                reason = reason.replace(other, names[other])
            if not reason.startswith(name):
                reason = f"{name}: {reason}"
            self._refused[label] = {
                "source": self._sources[batch.path],
                "batch": batch.number,
                "file": batch.source_file,
                "reason": reason[:_LONGEST_REASON],
            }
        if held := [self._refused[label]["reason"] for label in bad.reasons if label in self._held]:
            cause = (
                "The table was left as it is, because files that it holds no longer pass. "
                "Change the columns or the checks, or deliver a corrected file."
            )
            raise CheckFailed("\n  ".join([cause, *_shortened(held)]))

    def check(self, checker: Checker, good: str, rows: str, schema: Schema) -> None:
        """Raise BadFiles if a file fails a check. Of the `good` rows, `rows` would be loaded."""
        reasons = checker.bad_files(good, storable(schema)) or self._copies()
        if reasons := reasons or checker.repeating_files(rows, self._held):
            raise BadFiles(reasons)
        # A corrected file, or one that was refused before, belongs before rows that the table has.
        refused = (batch for batch in self.batches if self._label(batch) in self._refused)
        old_names = {batch.cursor.get("renamed_from") for batch in refused}
        are_old = (
            batch.replaces or batch.source_file in old_names or label in self._retried
            for label, batch in self.chosen().items()
        )
        if not self._is_whole and any(are_old):
            raise MustRebuild

    def _copies(self) -> dict[str, str]:
        """Why to refuse each new file that repeats the last good version of another."""
        chosen, reasons = self.chosen(), {}
        for label, batch in chosen.items():
            if label in self._held or not batch.cursor.get("may_be_copy"):
                continue
            if not self._is_whole:
                # That version may be among the batches that the table holds already.
                raise MustRebuild
            for other in chosen.values():
                if other.sha256 == batch.sha256 and other.number < batch.number:
                    name = one_line(other.source_file or "")
                    reasons[label] = (
                        f"{label} has the same content as the last good version of {name}, whose "
                        f"rows the table has. Remove it, or correct {name}."
                    )
        return reasons

    @contextlib.contextmanager
    def naming_bad_files(self) -> Iterator[None]:
        """If a check fails the whole load, name the files that were left out: they may be why."""
        try:
            yield
        except CheckFailed as error:
            reasons = [text for text in left_out(self.refusals()) if text not in str(error)]
            lines = ["These files were left out:", *reasons] if reasons else []
            raise CheckFailed("\n  ".join([str(error), *lines])) from None

    def refusals(self) -> list[dict[str, Any]]:
        """For the receipt. Of a file's bad versions, only the last has a `reason`."""
        replaced = {label for batch in self.batches for label in self._replaced(batch)}
        corrected = self._last_good_versions()[1]
        return [
            {**entry, "reason": None} if label in replaced else entry
            for label, entry in self._refused.items()
            if label not in corrected
        ]


def _facts_of_last_load(table: Table, *, is_whole: bool) -> Mapping[str, Any]:
    receipt = table.last_receipt()
    # If the warehouse was lost, or restored from a backup, the raw layer knows of a later load.
    entry = partition_list.entry_of(table) if is_whole else None
    if entry and entry.built_at and entry.files:
        is_later = not receipt or receipt.built_at < datetime.fromisoformat(entry.built_at)
        if is_later and not origin.folders_lacking(entry.files["batches"]):
            return entry.files
    return receipt.facts if receipt and not origin.batches_lacking(receipt) else {}


def _refusal_of(
    batch: Batch, source: Batches, refused: Mapping[int, dict[str, Any]]
) -> dict[str, Any] | None:
    """The last load's refusal of this batch. `refused` has those of its source, by number."""
    for number in (batch.number, *batch.replaces):
        refusal = refused.get(number)
        if not refusal or refusal["file"] != batch.source_file:
            continue
        # A fetch whose key has changed stores its last file again, which is no new delivery.
        if number == batch.number or (refusal["reason"] and source[number].sha256 == batch.sha256):
            return {**refusal, "batch": batch.number}
    return None


def left_out(refusals: Sequence[Mapping[str, Any]]) -> list[str]:
    """A message for each bad file that its folder still has."""
    sources = {entry["source"] for entry in refusals}
    removed_from = {key: Batches(key, "").removed_files() or {} for key in sources}
    messages = []
    for entry in refusals:
        removed, name, reason = removed_from[entry["source"]], entry["file"], entry["reason"]
        if reason and name not in removed:
            messages.append(reason)
        elif reason and (copy := removed[name]):
            messages.append(f"{reason} The folder now has it as {one_line(copy)}.")
    return _shortened(messages)


def _shortened(reasons: list[str]) -> list[str]:
    more = [f"and {len(reasons) - _MOST_SHOWN:,} more"] if reasons[_MOST_SHOWN:] else []
    return [*reasons[:_MOST_SHOWN], *more]
