"""Which of its sources' batches a table holds already."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from luigi.task import flatten

from etl.core import observation
from etl.core.errors import CheckFailed, EtlError
from etl.core.memory import OutOfMemory
from etl.core.receipt import Receipt, Recipe
from etl.engine.definition import label, reader
from etl.engine.task import Task
from etl.storage import disk
from etl.storage.batches import Batch, Batches

# For each source's key, the number and the chained digest of the last batch that was applied.
Reached = dict[str, tuple[int, str]]


def receipt_to_follow(
    task: Task, sources: Sequence[Batches], only_checked: Collection[str] = ()
) -> Receipt | None:
    """The output's receipt, if nothing has changed since but that the sources have new batches.

    The tables that are `only_checked` against may have changed too, since they affect no row.
    """
    receipt, *others = (target.receipt() for target in task._targets())
    if receipt is None or "batches" not in receipt.facts or task.is_forced:
        return None
    # An environment cannot add to production's table, so it starts its own from the first batch.
    if not all(target.is_own for target in task._targets()):
        return None
    free = _input_names(task, sources).union(map(label, task._implied() if only_checked else ()))
    if _apart_from(free, receipt.recipe) != _apart_from(free, task._build.recipe):
        return None
    # The table commits first, so a kill can leave a quarantine without its last batches.
    if any(other is None or other.built_at != receipt.built_at for other in others):
        return None
    shaping = [r for r in receipt.observed if r["kind"] != "table" or r["name"] not in only_checked]
    if observation.first_change(shaping, reader(task)):
        return None
    by_key = {source.key: source for source in sources}
    for key, (number, chain) in receipt.facts["batches"].items():
        source = by_key.get(key)
        if source is None or source.count() < number or source[number].digest != chain:
            return None
    return receipt


def pending(sources: Sequence[Batches], held: Reached) -> tuple[list[list[Batch]], Reached]:
    """Each source's batches after those `held`, and how far the table gets with them."""
    new = [source.after(held[source.key][0] if source.key in held else 0) for source in sources]
    lasts = {s.key: batches[-1] for s, batches in zip(sources, new, strict=True) if batches}
    wanted = [[batch for batch in batches if not batch.skip_mark.exists()] for batches in new]
    return wanted, held | {key: (last.number, last.digest) for key, last in lasts.items()}


@contextlib.contextmanager
def offering_to_skip(sources: Sequence[Batches]) -> Iterator[None]:
    """Add to an error about one batch how to skip it. It would hold back all later batches."""
    try:
        yield
    except EtlError as error:
        # A corrected version of a row, or of a folder's file, lifts the failure by itself.
        batches = (batch for source in sources for batch in source.after())
        named = [b for b in batches if b.path.name in str(error) and not b.source_file]
        if isinstance(error, CheckFailed | OutOfMemory) or len(named) != 1:
            raise
        raise EtlError(
            f"{error} To leave this batch out for good, create the empty file "
            f"{disk.shown(named[0].skip_mark)}."
        ) from None


def _input_names(task: Task, sources: Sequence[Batches]) -> set[str]:
    """What a recipe may call these sources: their keys, or the tasks that make nothing else."""
    keys = {source.key for source in sources}
    names = set(keys)
    for needed in flatten([task.requires(), task.expand()]):
        outputs = {getattr(target, "key", None) for target in flatten(needed.output())}
        if outputs and outputs <= keys:
            names.add(label(needed))
    return names


def _apart_from(inputs: set[str], recipe: Recipe) -> Recipe:
    return replace(recipe, inputs={k: v for k, v in recipe.inputs.items() if k not in inputs})
