"""`etl new`"""

import importlib.util
import keyword
import os
import re
import time
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from etl.core.errors import EtlError
from etl.core.registry import installed_pipelines
from etl.core.settings import RESERVED_SECTIONS, config_path, section_values

# Each folder here is a kind of source. Its files are written under their names, less `.template`.
_TEMPLATES = resources.files("etl.cli") / "template"
_RENAMED = {"pipeline": "__init__.py", "test": "test_$name.py"}
# The template `settings` goes into the settings file, below these lines.
_SETTINGS = """
[pipelines.$name]
task = "$name:Load$Name"
# cron = "0 6 * * *"

[$name]
"""
_NEXT = """\
Wrote $name/ and added it to $config. It loads a sample, which is invented. Next:
  etl run $name
  etl sql "SELECT * FROM $name"
  python -m pytest $name"""


def new(
    name: Annotated[str, typer.Argument(help="The name of the new package, and of its table.")],
    kind: Annotated[
        str,
        typer.Option(
            "--from", metavar="KIND", help="The kind of source: file, api, database or folder."
        ),
    ] = "file",
) -> None:
    """Write a working fetch, check and load pipeline into a new folder here.

    Example: etl new orders --from database
    """
    if kind not in (kinds := sorted(folder.name for folder in _TEMPLATES.iterdir())):
        raise EtlError(f"--from takes one of {', '.join(kinds)}.")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > 40:
        raise EtlError("A name is up to 40 lower-case letters, digits and _, such as web_orders.")
    taken = {
        *installed_pipelines(),
        *RESERVED_SECTIONS,
        "config",
        "data",
        "warehouse",
        *keyword.kwlist,
    }
    is_module = importlib.util.find_spec(name) or Path(f"{name}.py").exists()
    is_configured = name in section_values("pipelines") or section_values(name)
    if name in taken or is_module or is_configured or Path(name).exists():
        raise EtlError(f"The name {name} is taken, by a folder, a module or a setting.")

    def filled(text: str) -> str:
        title = name.title().replace("_", "")
        return Template(text).substitute(
            name=name, Name=title, NAME=name.upper(), config=config_path()
        )

    texts = {
        template.name.removesuffix(".template"): filled(template.read_text("utf-8"))
        for template in (_TEMPLATES / kind).iterdir()
    }
    own_settings = texts.pop("settings")
    Path(name).mkdir()
    for file, text in texts.items():
        path = Path(name, filled(_RENAMED.get(file, file)))
        path.write_text(text, encoding="utf-8")
        if file.startswith("sample"):
            # A folder's fetch skips a file under a minute old, in case it is still being written.
            an_hour_ago = time.time() - 3600
            os.utime(path, (an_hour_ago, an_hour_ago))
    config_path().parent.mkdir(parents=True, exist_ok=True)
    with config_path().open("a", encoding="utf-8") as settings:
        settings.write(filled(_SETTINGS) + own_settings)
    print(filled(_NEXT))
