"""`etl prune`"""

from collections import defaultdict
from typing import Annotated

import typer

from etl.cli.output import Json, print_json
from etl.core import run
from etl.core.words import plural
from etl.operate import prune as pruning
from etl.storage import disk


def prune(
    yes: Annotated[
        bool, typer.Option("--yes", help="Delete the files. By default they are only counted.")
    ] = False,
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
        verb = "Freed" if yes else "Would free"
        print(f"{verb} {size:,.1f} MB of {kind} ({plural(len(group), 'file')})")
    if not kinds:
        print("Nothing is old enough to prune.")
    elif not yes:
        print("`etl prune --yes` deletes them.")
