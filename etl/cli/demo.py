"""`etl demo`"""

import contextlib
import shlex
import shutil
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from etl.cli.run import heading, run_job
from etl.engine import command
from etl.operate.pipelines import Job
from etl.storage import disk

_NEXT = """\
All of this is invented data, kept in {folder}. Next:
{activate}\
  etl dashboard --demo                 see it in a browser (or: make dashboard ARGS=--demo)
  etl demo --serve                     keep the invented sources up, to run tasks yourself
  luigi --module etl.mlb WriteReport   fetch real data
  etl new orders                       start a pipeline of your own"""

_SERVING = """\
Serving invented data until Ctrl-C. In another terminal:
  export ETL_CONFIG={config}
  luigi --module etl.mlb WriteReport"""


def demo(
    pipelines: Annotated[
        list[str] | None, typer.Argument(help="The pipelines to run. Default: all.")
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Only serve the invented sources, until Ctrl-C.")
    ] = False,
) -> None:
    """Run the pipelines offline on invented data, into data/demo.

    Example: etl demo mlb
    """
    from etl.demo import session

    with session.services(pipelines or []) as demos:
        if serve:
            print(_SERVING.format(config=shlex.quote(str(session.config_file()))), flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
            return
        command.configure(quiet=True)
        for name, module in demos.items():
            summary = run_job(Job(name))
            print(f"== {heading(summary)} ==\n", flush=True)
            if summary["status"] != "succeeded":
                raise typer.Exit(1)
            print(f"{module.results().strip()}\n", flush=True)
    print(_NEXT.format(folder=session.FOLDER, activate=_activation()))


def _activation() -> str:
    """Return a line that activates the virtual environment, if `etl` is not on the user's PATH."""
    script = Path(sys.executable).with_name("activate")
    return f"  . {disk.shown(script)}\n" if script.exists() and not shutil.which("etl") else ""
