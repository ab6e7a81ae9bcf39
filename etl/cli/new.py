"""`etl new`"""

import importlib.util
import keyword
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from etl.core.errors import EtlError
from etl.core.registry import installed_pipelines
from etl.core.settings import RESERVED_SECTIONS, config_path, section_values

_FILES = {
    "__init__.py": "pipeline.template",
    "sample.csv": "sample.template",
    "test_$name.py": "test.template",
}
_SETTINGS = """
[pipelines.$name]
task = "$name:Load$Name"
# cron = "0 6 * * *"

[$name]
# source = "https://example.com/$name.csv"
"""
_NEXT = """\
Wrote $name/ and added it to $config. It loads $name/sample.csv, which is invented. Next:
  etl run $name
  etl sql "SELECT * FROM $name"
  python -m pytest $name"""


def new(name: Annotated[str, typer.Argument(help="Names the package and its table.")]) -> None:
    """Write a working fetch, check and load pipeline into a new folder here.

    Example: etl new orders
    """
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

    Path(name).mkdir()
    for file, template in _FILES.items():
        text = resources.files("etl.cli").joinpath("template", template).read_text("utf-8")
        Path(name, filled(file)).write_text(filled(text), encoding="utf-8")
    config_path().parent.mkdir(parents=True, exist_ok=True)
    with config_path().open("a", encoding="utf-8") as settings:
        settings.write(filled(_SETTINGS))
    print(filled(_NEXT))
