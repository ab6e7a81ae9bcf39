"""The source of the user's modules, as it was when Python imported them."""

import ast
import contextlib
import functools
import importlib.util
import os
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_LAYERS = ("core", "storage", "engine", "sources", "stage", "warehouse", "operate", "cli")
_FRAMEWORK = (*(f"etl.{layer}." for layer in _LAYERS), "luigi.")
_PYTHON_FOLDERS = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "scripts"))

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_MUTATORS = ("update", "setdefault", "append", "extend", "insert", "add")

_sources: dict[str, bytes] = {}
# The top-level packages that define tasks or settings. They are the user's even when installed.
_pipeline_packages: set[str] = set()


def is_framework(module: str) -> bool:
    """Whether a module is Luigi's, or etl's own and no pipeline's."""
    return module == "etl" or f"{module}.".startswith(_FRAMEWORK)


def is_installed(path: str) -> bool:
    """Whether a file is part of Python or of an installed package."""
    folders = ("/site-packages/", "/dist-packages/")
    return path.startswith(_PYTHON_FOLDERS) or any(folder in path for folder in folders)


def is_users(module: str, file: str) -> bool:
    is_own = module.partition(".")[0] in _pipeline_packages or not is_installed(file)
    return file.endswith(".py") and is_own and not is_framework(module)


def note_pipeline_module(module: str) -> None:
    if not is_framework(module):
        _pipeline_packages.add(module.partition(".")[0])


def importable_name(module: str) -> str:
    """The name by which another process finds a module, even the script that is running."""
    if module not in ("__main__", "__mp_main__"):
        return module
    script = loaded(module)
    # Importing a script that has no such guard would run it.
    if not (script and any(map(is_main_guard, script.tree.body))):
        return "__main__"
    spec = getattr(sys.modules[module], "__spec__", None)
    return str(spec.name) if spec else script.path.stem


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def keep(file: str) -> None:
    """Keep the source of a module that is being imported. A later edit then changes nothing."""
    with contextlib.suppress(OSError):
        _sources[os.path.abspath(file)] = Path(file).read_bytes()  # noqa: PTH100


def keep_imported() -> None:
    """Keep the source of the modules that were imported before etl was."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_users(name, file):
            keep(file)


def module_at(name: str, path: Path) -> "Module":
    """A module as it was imported, or else as it was when first asked for."""
    file = os.path.abspath(path)  # noqa: PTH100
    if file not in _sources:
        keep(file)
    return _parsed(name, file, _sources.get(file, b""))


def loaded(name: str) -> "Module | None":
    file = getattr(sys.modules.get(name), "__file__", None)
    return module_at(name, Path(file)) if file and file.endswith(".py") else None


@functools.cache
def _parsed(name: str, file: str, source: bytes) -> "Module":
    return Module(name, Path(file), source)


class Module:
    """A source file's top-level statements, by the names that they define or alter."""

    def __init__(self, name: str, path: Path, source: bytes) -> None:
        self.name = name
        self.path = path
        self.package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.tree = ast.parse(source, path)
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: dict[str, list[str]] = defaultdict(list)
        # The functions through which other modules may add to something of this one's.
        self.registrars: set[ast.stmt] = set()
        for statement in self.tree.body:
            if isinstance(statement, Definition):
                self.statements[statement.name].append(statement)
                continue
            for node in ast.walk(statement):
                for alias, dotted in self.imported(node):
                    self.imports[alias].append(dotted)
            for name_altered in set(_altered(statement)):
                self.statements[name_altered].append(statement)
        for statement in self.tree.body:
            for variable in self._registries(statement):
                self.statements[variable].append(statement)
            for variable in _globals_set(statement) if b"global " in source else ():
                self.statements[variable].append(statement)
        self._add_changing_functions(source.splitlines())

    def _add_changing_functions(self, lines: list[bytes]) -> None:
        """A variable is also made by each function that changes it, and by bare calls of that."""
        variables = "|".join(filter(self._is_variable, self.statements)) or "$^"
        # Searching the text is far quicker than walking every function.
        may_change = re.compile(
            rf"\b({variables})(\[|\.({'|'.join(_MUTATORS)})|\.\w+ ?.?=)".encode()
        )
        for function in (s for s in self.tree.body if isinstance(s, ast.FunctionDef)):
            if any("singledispatch" in ast.unparse(d) for d in function.decorator_list):
                self.registrars.add(function)
            if may_change.search(b"\n".join(lines[function.lineno - 1 : function.end_lineno])):
                for variable in filter(self._is_variable, _changed_by(function)):
                    self.statements[variable] += self.statements[function.name]
                    self.registrars.add(function)

    @property
    def is_as_imported(self) -> bool:
        """False once the module has been imported again, or at last, from another source."""
        return module_at(self.name, self.path) is self

    @property
    def root(self) -> Path:
        """The folder that holds its top-level package."""
        return self.path.parents[self.name.count(".") + (self.path.stem == "__init__")]

    def _registries(self, statement: ast.stmt) -> set[str]:
        """The names under which a decorator of this module may keep what it decorates."""
        names = set()
        for decorator in getattr(statement, "decorator_list", []):
            root = _root_name(decorator) or ""
            names |= self.variables_in(decorator, *self.statements.get(root, [])[:1])
            # As in `@clean.register`.
            if isinstance(getattr(decorator, "func", decorator), ast.Attribute):
                names |= {root} & self.statements.keys()
        return names

    def variables_in(self, *code: ast.AST) -> set[str]:
        """The module's variables that this code mentions."""
        names = {node.id for part in code for node in ast.walk(part) if isinstance(node, ast.Name)}
        return set(filter(self._is_variable, names))

    def _is_variable(self, name: str | None) -> bool:
        statements = self.statements.get(name or "")
        return bool(statements and isinstance(statements[0], ast.Assign | ast.AnnAssign))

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

    def statement_at(self, line: int) -> ast.stmt | None:
        return next((s for s in self.tree.body if line <= (s.end_lineno or 0)), None)

    def is_memoising(self, line: int, *, in_objects: bool) -> bool:
        """Whether the line is in a function that keeps what it has read for later callers.

        With `in_objects`, one that keeps it on `self` counts too.
        """
        statement = self.statement_at(line)
        for function in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if isinstance(function, ast.FunctionDef) and line in _lines(function):
                return (in_objects and "self" in _changed_by(function)) or self._shares(function)
        return False

    def _shares(self, function: ast.FunctionDef) -> bool:
        return (
            any("cache" in ast.unparse(decorator) for decorator in function.decorator_list)
            or bool(_globals_set(function))
            or any(name == "cls" or self._is_variable(name) for name in _changed_by(function))
        )


def _lines(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or 0) + 1)


@functools.cache
def _changed_by(function: ast.FunctionDef) -> set[str]:
    """The names whose objects it changes, as by `X["a"] = 1`, `X.a = 1` or `X.update(a=1)`."""
    return {
        name
        for node in ast.walk(function)
        if isinstance(node, ast.Subscript | ast.Attribute)
        and (isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _MUTATORS)
        and (name := _root_name(node))
    }


def _altered(statement: ast.stmt) -> Iterator[str]:
    """Names bound or changed by a statement such as `X = 1`, `X["a"] = 1` or `X.append(1)`."""
    for node in ast.walk(statement):
        if isinstance(node, Definition):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, ast.Expr):
            yield from filter(None, [_root_name(node)])
        # As in `fill(RATES)`.
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield from (given.id for given in node.value.args if isinstance(given, ast.Name))


@functools.cache
def _globals_set(statement: ast.stmt) -> set[str]:
    return {name for n in ast.walk(statement) if isinstance(n, ast.Global) for name in n.names}


def dotted_name(node: ast.expr) -> list[str]:
    """The parts of `a.b` or `a.b(...)`."""
    return ast.unparse(getattr(node, "func", node)).split(".")


def _root_name(node: object) -> str | None:
    while node is not None and not isinstance(node, ast.Name):
        node = getattr(node, "func", None) or getattr(node, "value", None)
    return node.id if node else None
