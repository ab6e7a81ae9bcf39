"""A task's code fingerprint: its class, and the definitions and .sql files that it reaches.

The source is read, not run, so imports inside functions count without being paid for. Comments,
docstrings and layout do not count, nor does anything outside the pipeline. Of other tasks, only
the methods that it calls do.
"""

import ast
import functools
import glob
import importlib.util
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import luigi

from etl.core.receipt import digest
from etl.core.settings import Options

_FRAMEWORK = ("etl.core.", "etl.sources.", "etl.stage.", "etl.warehouse.", "luigi.", "builtins")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Code:
    python: str
    sql_files: tuple[Path, ...]


@functools.cache
def code_of(task_class: type) -> Code:
    """Read once per process, as Python reads the code that it runs."""
    shapes: list[str] = []
    sql_files: set[Path] = set()
    for cls in task_class.__mro__:
        if cls.__module__.startswith(_FRAMEWORK):
            continue
        module = _loaded(cls.__module__)
        if module and (nodes := module.classes(cls.__qualname__)):
            reach = _Reach(module)
            reach.follow(nodes)
            shapes += reach.shapes
            sql_files |= reach.sql_files
        else:
            # A notebook has no source file.
            members = (getattr(member, "__code__", None) for member in vars(cls).values())
            shapes += [_bytecode(code) for code in members if code]
        if "<locals>" in cls.__qualname__:
            shapes += _factory_arguments(cls)
    return Code(digest(sorted(shapes)), tuple(sorted(sql_files)))


def _factory_arguments(cls: type) -> Iterator[str]:
    """The plain values that a class made by a function has been given."""
    for name, member in vars(cls).items():
        cells = getattr(member, "__closure__", None) or ()
        for value in [member, *(cell.cell_contents for cell in cells)]:
            if isinstance(value, str | int | float | tuple | list | dict) and name[0] != "_":
                yield json.dumps([name, value], default=lambda _: None, skipkeys=True)


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return digest([code.co_code.hex(), code.co_names, constants])


class _Module:
    """A source file's top-level statements, by the names that they define or alter."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.tree = ast.parse(path.read_bytes())
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: dict[str, list[str]] = defaultdict(list)
        for statement in self.tree.body:
            if isinstance(statement, _Definition):
                self.statements[statement.name].append(statement)
                continue
            for node in ast.walk(statement):
                for alias, dotted in self.imported(node):
                    self.imports[alias].append(dotted)
            for name_altered in set(_altered(statement)):
                self.statements[name_altered].append(statement)
        for statement in self.tree.body:
            for registry in self._registries(statement):
                self.statements[registry].append(statement)

    def _registries(self, statement: ast.stmt) -> set[str]:
        """The variables in which a decorator of this module may keep what it decorates."""
        names = set()
        for decorator in getattr(statement, "decorator_list", []):
            root = _root_name(decorator) or ""
            code = [decorator, *self.statements.get(root, [])[:1]]
            names |= {n.id for part in code for n in ast.walk(part) if isinstance(n, ast.Name)}
        first = {name: self.statements[name][0] for name in names & self.statements.keys()}
        return {name for name in first if isinstance(first[name], ast.Assign | ast.AnnAssign)}

    @functools.cached_property
    def helper_methods(self) -> list[ast.FunctionDef]:
        """Methods of this module's tasks and settings that neither Luigi nor etl defines."""
        found = []
        for node in self.tree.body:
            if isinstance(node, ast.ClassDef) and self.is_wiring(node.name):
                ancestors = getattr(sys.modules[self.name], node.name).__mro__
                framework = [cls for cls in ancestors if cls.__module__.startswith(_FRAMEWORK)]
                found += [
                    method
                    for method in node.body
                    if isinstance(method, ast.FunctionDef)
                    and not any(hasattr(cls, method.name) for cls in framework)
                ]
        return found

    def imported(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        """The local names that an import binds, each with the dotted name it stands for."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom) and (self.package or not node.level):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, self.package)
            for alias in node.names:
                yield alias.asname or alias.name, f"{base}.{alias.name}"

    def classes(self, qualified_name: str) -> list[ast.stmt]:
        outermost = qualified_name.partition(".")[0]
        return self.statements.get(outermost, [])

    def is_wiring(self, name: str) -> bool:
        """Other tasks count through their outputs, and settings through their values."""
        value = getattr(sys.modules.get(self.name), name, None)
        return isinstance(value, type) and issubclass(value, luigi.Task | Options)


_parse = functools.cache(_Module)


def _loaded(name: str) -> _Module | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return _parse(name, Path(file)) if file and file.endswith(".py") else None


def _altered(statement: ast.stmt) -> Iterator[str]:
    """Names bound or changed by a statement such as `X = 1`, `X["a"] = 1` or `X.append(1)`."""
    for node in ast.walk(statement):
        if isinstance(node, _Definition):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, ast.Expr):
            yield from filter(None, [_root_name(node)])


def _root_name(node: object) -> str | None:
    while node is not None and not isinstance(node, ast.Name):
        node = getattr(node, "func", None) or getattr(node, "value", None)
    return node.id if node else None


class _Reach:
    """Collects all that some statements refer to within one pipeline."""

    def __init__(self, home: _Module) -> None:
        self.shapes: list[str] = []
        self.sql_files: set[Path] = set()
        self._home = home
        self._seen: set[object] = set()
        self._attributes: set[str] = set()
        self._modules = {home}
        self._todo: list[tuple[_Module, ast.stmt]] = []
        parts = home.name.split(".")
        self._root = home.path.parents[len(parts) - (home.path.stem != "__init__")]
        # A user's own folder counts whole; of an installed package, only the pipeline.
        installed = parts[0] == "etl" or self._root.name in ("site-packages", "dist-packages")
        self._prefix = parts[: 2 if parts[0] == "etl" else 1] if installed else []

    def follow(self, statements: list[ast.stmt]) -> None:
        self._todo += [(self._home, statement) for statement in statements]
        while self._todo:
            module, statement = self._todo.pop()
            if statement not in self._seen:
                self._seen.add(statement)
                self._visit(module, statement)
            if not self._todo:
                self._todo += self._methods_called()

    def _methods_called(self) -> list[tuple[_Module, ast.stmt]]:
        """The class behind `self.requires().club()` is not known, so its name has to do."""
        return [
            (module, method)
            for module in self._modules
            for method in module.helper_methods
            if method.name in self._attributes and method not in self._seen
        ]

    def _visit(self, module: _Module, statement: ast.stmt) -> None:
        shape, chains, imports, sql_names = _survey(statement)
        self.shapes.append(shape)
        if isinstance(statement, ast.ClassDef):
            self._seen.update(statement.body)
        for name in sql_names:
            self.sql_files.update(_sql_files(module.path.parent, name))
        local = [pair for node in imports for pair in module.imported(node)]
        for first, *rest in chains:
            if not first:
                self._attributes.update(rest)
                continue
            self._use(module, first, rest)
            for alias, dotted in local:
                if alias == first:
                    self._use_dotted([*dotted.split("."), *rest])

    def _use(self, module: _Module, name: str, attributes: list[str]) -> None:
        if (key := (module, name, *attributes[:3])) in self._seen:
            return
        self._seen.add(key)
        if module.is_wiring(name) and attributes in ([], ["load"]):
            home = _loaded(getattr(sys.modules[module.name], name).__module__)
            if home and not home.name.startswith(_FRAMEWORK):
                self._modules.add(home)
            return
        self._todo += [(module, statement) for statement in module.statements.get(name, [])]
        starred = [dotted.replace("*", name) for dotted in module.imports.get("*", [])]
        for dotted in module.imports.get(name, []) + starred:
            self._use_dotted([*dotted.split("."), *attributes])

    def _use_dotted(self, parts: list[str]) -> None:
        if parts[: len(self._prefix)] != self._prefix or (parts[0] == "etl" and not self._prefix):
            return
        for length in range(len(parts), max(len(self._prefix) - 1, 0), -1):
            if module := _find(self._root, tuple(parts[:length])):
                for name in parts[length : length + 1] or list(module.statements):
                    self._use(module, name, parts[length + 1 :])
                return


def _sql_files(folder: Path, name: str) -> list[Path]:
    """The file beside the module; else any whose path may end so, as in `HERE / "sql" / name`."""
    if (folder / name).is_file():
        return [folder / name]
    ending = glob.escape(name.rpartition("/")[2])
    return [path for depth in range(3) for path in folder.glob(f"{'*/' * depth}*{ending}")]


def _find(root: Path, parts: tuple[str, ...]) -> _Module | None:
    base = root.joinpath(*parts)
    for path in (base / "__init__.py", base.with_suffix(".py")):
        if path.is_file():
            return _parse(".".join(parts), path)
    return None


@functools.cache
def _survey(statement: ast.stmt) -> tuple[str, set[tuple[str, ...]], list[ast.AST], set[str]]:
    """A statement's digest, the dotted names it reads, its imports and the .sql files it names.

    Each attribute is also a dotted name by itself, with "" as its first part.
    """
    chains: set[tuple[str, ...]] = set()
    imports: list[ast.AST] = []
    sql_names: set[str] = set()

    def shape(node: object, attributes: tuple[str, ...] = ()) -> object:
        if isinstance(node, list):
            return [shape(item) for item in node if not _is_docstring(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.Name):
            chains.add((node.id, *attributes))
            return node.id
        if isinstance(node, ast.Attribute):
            chains.add(("", node.attr))
            return [shape(node.value, (node.attr, *attributes)), node.attr]
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports.append(node)
        if isinstance(node, ast.Constant):
            if isinstance(node.value, str) and node.value.endswith(".sql"):
                sql_names.add(node.value)
            return repr(node.value)
        # Empty fields are left out because each Python release adds a few.
        fields = {name: shape(value) for name, value in ast.iter_fields(node) if value}
        return [type(node).__name__, fields]

    return digest(shape(statement)), chains, imports, sql_names


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
