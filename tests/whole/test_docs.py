"""The manual covers every command and setting, and its commands work."""

import importlib
import re
import shlex
import tomllib
import typing
from collections import Counter
from pathlib import Path

import pytest
import typer
from luigi.task_register import Register

import etl
from etl.cli.main import app
from etl.core.registry import installed_pipelines
from etl.core.settings import Section
from etl.operate.pipelines import Pipeline
from tests.support.running import REPOSITORY, command

PAGES = {
    path: path.read_text() for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
}
MANUAL = "\n".join(PAGES.values())
COMMANDS = typer.main.get_command(app).commands
for name in [*installed_pipelines(), "dashboard.settings"]:
    importlib.import_module(f"etl.{name}")


def ours(base):
    children = [cls for cls in base.__subclasses__() if cls.__module__.startswith("etl.")]
    return set(children).union(*map(ours, children))


def shell_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[REPOSITORY / page], re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def anchors(text):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_an_example_and_is_in_the_manual(name):
    assert f"Example: etl {name}" in COMMANDS[name].help
    assert f"`etl {name}" in PAGES[REPOSITORY / "docs/operating.md"]
    options = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
    assert not [flag for flag in options if flag.startswith("--") and flag not in MANUAL]


def test_every_setting_is_in_the_manual():
    def keys(model, prefix):
        for key, field in model.model_fields.items():
            kinds = [field.annotation, *typing.get_args(field.annotation)]
            inner = [k for k in kinds if isinstance(k, type) and issubclass(k, etl.Options)]
            if inner and inner[0] is field.annotation:
                yield from keys(inner[0], f"{prefix}{key}.")
            elif key != "warehouse" or not prefix:
                yield prefix + key

    sections = [cls for cls in ours(Section) if hasattr(cls, "section")]
    names = [name for cls in sections for name in keys(cls, f"{cls.section}.".lstrip("."))]
    assert len(names) > 40
    assert not [name for name in [*names, *Pipeline.model_fields] if f"`{name}`" not in MANUAL]


def test_the_sample_settings_are_valid_when_uncommented(monkeypatch):
    text = (REPOSITORY / "config/etl.toml").read_text()
    live = re.sub(r"^# (\[[\w.]+\]|\w+ = .*)$", r"\1", text, flags=re.MULTILINE)
    Path("live.toml").write_text(live)
    monkeypatch.setenv("ETL_CONFIG", "live.toml")
    sections = {cls.section: cls for cls in ours(Section) if hasattr(cls, "section")}
    assert sections.keys() - tomllib.loads(live).keys() == {""}
    for section in sections.values():
        section.load()


def test_links_between_pages_lead_somewhere():
    broken = []
    for path in [*PAGES, *REPOSITORY.glob("examples/*/*.md")]:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / link if link else path
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{path.name}: {link}#{anchor}")
    assert not broken
    listed = PAGES[REPOSITORY / "README.md"]
    assert not [
        path.name for path in REPOSITORY.glob("docs/*.md") if f"docs/{path.name}" not in listed
    ]


def test_every_documented_task_and_option_exists():
    documented = re.findall(r"luigi --module (etl\.\w+) (\w+)((?: +[^\n`|]*)?)", MANUAL)
    assert len(documented) > 10
    for module, family, rest in documented:
        task = getattr(importlib.import_module(module), family, None) or Register.get_task_cls(
            family
        )
        taken = {*dict(task.get_params()), *dict(Register.get_task_cls("core").get_params())}
        assert {flag.replace("-", "_") for flag in re.findall(r" --([a-z-]+)", rest)} <= taken


def test_task_names_are_unique():
    """Luigi finds a task by its bare name, and takes two with equal parameters for one."""
    names = Counter(cls.__name__ for cls in ours(etl.Task) if not cls.__name__.startswith("_"))
    assert names.most_common(1)[0][1] == 1


def test_the_readmes_commands(sources):
    lines = [words for words in shell_lines("README.md") if words[0] in ("etl", "luigi")]
    assert len(lines) > 5
    for words in lines:
        command(*words)


@pytest.mark.parametrize(
    ("pipeline", "shown"),
    [
        ("mlb", "report.txt"),
        ("taxi", "yellow  2020-11-01"),
        ("weather", "report.txt"),
        ("sfgov", "Closed"),
        ("logs", "2026-03-01  1"),
    ],
)
def test_the_first_example_of_a_pipelines_page(sources, pipeline, shown):
    Path("logs").mkdir()
    Path("logs/shop.log").write_text("2026-03-01 10:00:05,000 ERROR [main] a.B: Boom\n")
    block = re.search(r"```sh\n(.*?)```", PAGES[REPOSITORY / f"docs/{pipeline}.md"], re.DOTALL)[1]
    # The invented league has clubs of its own.
    demo, *lines = block.replace("Mets", "Herons").replace("/var/log/shop", "logs").splitlines()
    # The demo has tests of its own.
    assert demo.startswith(f"etl demo {pipeline} ")
    assert shown in "".join(command(*shlex.split(line, comments=True)) for line in lines)
