"""Writes docs/reference.md from the code: python -m tests.whole.reference"""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
import typing

import typer

import etl
from etl.cli.main import app
from etl.core.registry import installed_pipelines
from etl.core.settings import Section
from etl.operate.pipelines import Pipeline
from tests.support.running import REPOSITORY

PAGE = REPOSITORY / "docs/reference.md"
MODULES = ["etl", "etl.sources.api", "etl.sources.tables", "etl.stage", "etl.testing"]
# Names that are values, which can have no docstring.
VALUES = {
    "__version__": "The release of etl.",
    "DELETED": "The name of the column that marks a row as the deletion of its key.",
    "log": "The logger whose messages a run prints.",
    "Many": "For a setting: a list, or one text by itself.",
    "Url": "For a setting: a web address.",
}
HEAD = """# Reference

Every [command](#commands), [public name](#public-names) and [setting](#settings).
`make docs` writes this page from the code.
"""


def page():
    return re.sub("\n{3,}", "\n\n", "\n".join([HEAD, *commands(), *names(), *settings()]))


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells) if rows else ""


def commands(group=None, prefix="etl"):
    yield "## Commands\n" * (group is None)
    for name, each in sorted((group or typer.main.get_command(app)).commands.items()):
        about = inspect.cleandoc(each.help).replace("\b\n", "")
        yield f"### {prefix} {name}\n"
        yield re.sub(r"Example: (.*)", r"Example: `\1`", about) + "\n"
        shown = (p for p in each.params if not getattr(p, "hidden", False))
        yield table(["Option", "Meaning"], [[f"`{_flag(p)}`", p.help or ""] for p in shown])
        if hasattr(each, "commands"):
            yield from commands(each, f"{prefix} {name}")


def _flag(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    return parameter.opts[0] + ("" if parameter.is_flag else f" {parameter.metavar}")


def names():
    yield "## Public names\n"
    for module in map(importlib.import_module, MODULES):
        found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        if module is not etl:
            found = {n: value for n, value in found.items() if value is not getattr(etl, n, None)}
        classes = {name: cls for name, cls in found.items() if _is_task(cls)}
        rest = {name: value for name, value in found.items() if name not in classes}
        yield f"### {module.__name__}\n"
        yield table(
            ["Name", "Is"], [[_call(n, v), VALUES.get(n) or _about(v)] for n, v in rest.items()]
        )
        for name, cls in classes.items():
            yield from _task(name, cls, classes)


def _is_task(value):
    return isinstance(value, type) and issubclass(value, etl.Task)


def _task(name, cls, public):
    """With the members that it does not have from another public class."""
    parent = next((base for base in cls.__mro__[1:] if base in public.values()), None)
    own = [c for c in cls.__mro__ if c.__module__.startswith("etl.")]
    members = {}
    for base in reversed([c for c in own if not (parent and issubclass(parent, c))]):
        for member, about in _members(base).items():
            members[member] = about or members.get(member, "")
    yield f"#### etl.{name}\n"
    yield _about(cls) + (f" It is an `etl.{parent.__name__}`." if parent else "") + "\n"
    rows = [[_call(m, getattr(cls, m, None)), about] for m, about in members.items() if about]
    yield table(["Member", "Meaning"], rows)


def _members(cls):
    """Each public method's first paragraph, and the comment above each public attribute."""
    lines = textwrap.dedent(inspect.getsource(cls)).splitlines()
    found = {}
    for node in ast.parse("\n".join(lines)).body[0].body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = (ast.get_docstring(node) or "").partition("\n\n")[0]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            above = map(str.strip, reversed(lines[: node.lineno - 1]))
            comment = list(itertools.takewhile(lambda line: line.startswith("#"), above))
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[target.id] = " ".join(line[2:] for line in reversed(comment))
    return {name: about for name, about in found.items() if not name.startswith("_")}


def _call(name, value):
    if not inspect.isfunction(inspect.unwrap(value) if callable(value) else value):
        return f"`{name}`"
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    spelled = re.sub("<function .*? at 0x[0-9a-f]+>", "...", str(inspect.Signature(parameters)))
    return f"`{name}{spelled}`".replace("datetime.", "")


def _about(value):
    home = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    is_ours = home.startswith("etl.") and (callable(value) or inspect.ismodule(value))
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split()) if is_ours else ""


def settings():
    for name in [*installed_pipelines(), "dashboard.settings", "sources.folders.addresses"]:
        importlib.import_module(f"etl.{name}")
    yield "## Settings\n"
    yield "[Settings](settings.md) says where to put them. A pipeline's page explains its own.\n"
    sections = {cls.section: cls for cls in _ours(Section) if hasattr(cls, "section")}
    sections["pipelines.NAME"] = Pipeline
    rows = (_keys(cls, f"{name}.".lstrip(".")) for name, cls in sorted(sections.items()))
    yield table(["Setting", "Default"], list(itertools.chain(*rows)))


def _ours(base):
    children = [cls for cls in base.__subclasses__() if cls.__module__.startswith("etl.")]
    return set(children).union(*map(_ours, children))


def _keys(model, prefix):
    for key, field in model.model_fields.items():
        kind = field.annotation
        if not typing.get_args(kind) and isinstance(kind, type) and issubclass(kind, etl.Options):
            yield from _keys(kind, f"{prefix}{key}.")
        else:
            yield [f"`{prefix}{key}`", _default(field)]


def _default(field):
    if field.is_required():
        return "required"
    if field.default_factory or len(text := str(field.default)) > 60:
        return "see its page"
    if field.default in (None, "", (), [], {}):
        return "none"
    return f"`{text.lower() if isinstance(field.default, bool) else text}`"


if __name__ == "__main__":
    PAGE.write_text(page())
