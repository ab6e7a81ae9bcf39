"""`etl plan`"""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import luigi
import typer
from luigi.task import flatten

from etl.cli.environments import Env
from etl.cli.output import Json, print_json
from etl.cli.targets import Force, Targets, known_tasks, parse
from etl.core import run
from etl.core.errors import printable
from etl.engine.definition import TaskDefinition, label
from etl.engine.verdict import State
from etl.engine.walk import Walk
from etl.operate import stored
from etl.warehouse import partitions
from etl.warehouse.table import Table


def plan(
    targets: Targets = None,
    force: Force = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Show what a run with --offline would build.")
    ] = False,
    env: Env = None,
    as_json: Json = False,
) -> None:
    """Show which tasks a run would build, and why. Changes nothing and contacts no source.

    Example: etl plan taxi --start 2024-01 --end 2024-06
    """
    jobs, options = parse(targets, env=env)
    with run.pinned(run.RunOptions.given(force=known_tasks(force, jobs), offline=offline)):
        roots = [job.task(options) for job in jobs]
        walk = Walk.over(*roots)
        for task, verdict in list(walk.verdicts.items()):
            is_due = verdict.state is State.WILL_RUN
            if is_due and isinstance(task, TaskDefinition) and walk.needs_no_own_copy(task):
                verdict.reason = "only to drop its copy: production's is up to date"
        outputs = flatten([task.output() for task in walk.verdicts])
        tables = {
            (t.warehouse.pipeline, t.name) for t in outputs if isinstance(t, Table) and t.values
        }
        stale = [
            s for pipeline, name in sorted(tables) for s in partitions.stale(pipeline or "", name)
        ]
        # Those in the graph are shown there.
        notes = stored.describe_stale(each for each in stale if each.task not in walk.verdicts)
    if as_json:
        for note in notes:
            print(printable(note), file=sys.stderr)
        print_json(
            [
                {
                    "task": label(task),
                    "state": verdict.state,
                    "reason": verdict.reason,
                    "requires": [label(needed) for needed in verdict.inputs],
                }
                for task, verdict in walk.verdicts.items()
            ]
        )
        return
    print(printable("\n".join(_tree(walk, roots))))
    counts = Counter(verdict.state for verdict in walk.verdicts.values())
    states = (State.WILL_RUN, State.MAY_RUN, State.COMPLETE)
    print("\n" + ", ".join(f"{counts[state]} {state}" for state in states))
    for note in notes:
        print(printable(note))


def _tree(walk: Walk, roots: list[luigi.Task]) -> Iterator[str]:
    shown: set[luigi.Task] = set()
    stack = [(root, 0) for root in reversed(roots)]
    while stack:
        task, depth = stack.pop()
        verdict = walk.verdicts[task]
        remark = "as above" if task in shown else verdict.reason
        yield f"{verdict.state:<9} {'  ' * depth}{label(task)}{remark and f'  [{remark}]'}"
        if task not in shown:
            shown.add(task)
            stack += [(needed, depth + 1) for needed in reversed(verdict.inputs)]
