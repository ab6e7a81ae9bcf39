"""`etl demo`"""

import contextlib
import shlex
import threading
from typing import Annotated

import luigi
import typer

from etl.core import command, disk
from etl.core.errors import EtlError
from etl.demo import session
from etl.operate.pipelines import BUILT_IN, Job

_NEXT = """\
All of this is invented data, kept in {folder}. Next:
  etl dashboard --demo                 see it in a browser
  etl demo --serve                     keep the invented sources up, to run tasks yourself
  luigi --module etl.mlb WriteReport   fetch real data
  etl new orders                       start a pipeline of your own"""

_SERVING = """\
Serving invented data until Ctrl-C. In another terminal:
  export ETL_CONFIG={config}
  luigi --module etl.mlb WriteReport"""


def demo(
    pipelines: Annotated[list[str] | None, typer.Argument(help="Default: all of them.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Only keep the sources up.")] = False,
) -> None:
    """Run the pipelines offline on invented data, into data/demo.

    Example: etl demo mlb
    """
    names = pipelines or list(BUILT_IN)
    if unknown := [name for name in names if name not in BUILT_IN]:
        raise EtlError(f"The demo has no {unknown[0]}. It has {', '.join(BUILT_IN)}.")
    with session.services(names):
        if serve:
            print(_SERVING.format(config=shlex.quote(str(session.config_file()))), flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
            return
        command.configure()
        for name in names:
            if not luigi.build([Job(name).task()]):
                raise typer.Exit(1)
            print(f"\n== {name} ==\n{session.results(name)}", flush=True)
    print(_NEXT.format(folder=disk.shown(session.FOLDER)))
