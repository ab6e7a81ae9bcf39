"""The `etl` command: each subcommand lives in a module of its own."""

import io
import sys

import typer

from etl.core.errors import EtlError, printable
from etl.core.imports import collector_paused

with collector_paused():
    from etl.cli import (
        backfill,
        dashboard,
        demo,
        diff,
        doctor,
        environments,
        history,
        new,
        plan,
        prune,
        run,
        schedule,
        sql,
        status,
        ui,
        verify,
    )
    from etl.cli.targets import TAKES_TASK_OPTIONS
    from etl.engine import error_text

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback()
def about(context: typer.Context) -> None:
    """Luigi batch pipelines that rebuild only what changed, and land every row once."""
    environments.refuse_if_production_only(context.invoked_subcommand)


for command in (run.run, plan.plan, backfill.backfill, ui.graph):
    app.command(context_settings=TAKES_TASK_OPTIONS)(command)
for plain_command in (
    demo.demo,
    dashboard.dashboard,
    sql.sql,
    diff.diff,
    status.status,
    history.history,
    schedule.schedule,
    ui.ui,
    doctor.doctor,
    verify.verify,
    prune.prune,
    new.new,
):
    app.command()(plain_command)
app.add_typer(environments.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (EtlError, OSError) as error:
        sys.exit(printable(str(error)))
    # Python's own traceback would show secrets, and bury the user's lines under etl's.
    except Exception as error:
        sys.exit(printable(error_text.trace(error)))
