"""Keeps the source of the user's modules as it was at import, and indexes their statements."""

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
    """Whether a module is the user's, and not Python's, a library's or the framework's."""
    is_own = module.partition(".")[0] in _pipeline_packages or not is_installed(file)
    return file.endswith(".py") and is_own and not is_framework(module)


def note_pipeline_module(module: str) -> None:
    """Record that a module defines a task or settings, which makes its package the user's."""
    if not is_framework(module):
        _pipeline_packages.add(module.partition(".")[0])


def importable_name(module: str) -> str:
    """Return the name by which another process can import a module, even the running script."""
    if module not in ("__main__", "__mp_main__"):
        return module
    script = loaded(module)
    # Importing a script that has no `__main__` guard would run it.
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
    """Return a module's source as it was at import, or else when it was first asked for."""
    file = os.path.abspath(path)  # noqa: PTH100
    if file not in _sources:
        keep(file)
    return _parsed(name, file, _sources.get(file, b""))


def loaded(name: str) -> "Module | None":
    """Return the source of an imported module. None if it has no .py file."""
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
        self._source = source
        self.package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.tree = ast.parse(source, path)
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imports: dict[str, list[str]] = defaultdict(list)
        # The functions with which other modules can add to a variable of this module.
        self.registrars: set[ast.stmt] = set()
        for statement in self.tree.body:
            if isinstance(statement, Definition):
                self.statements[statement.name].append(statement)
                continue
            for node in ast.walk(statement):
                for alias, dotted in self.imported(node):
                    self.imports[alias].append(dotted)
            for changed in set(_names_changed_by(statement)):
                self.statements[changed].append(statement)
        for statement in self.tree.body:
            for variable in self._registries(statement):
                self.statements[variable].append(statement)
            for variable in _globals_set(statement) if b"global " in source else ():
                self.statements[variable].append(statement)
        self._add_changing_functions(source.splitlines())

    def _add_changing_functions(self, lines: list[bytes]) -> None:
        """Index each function that changes a module variable, and its calls, under that name."""
        variables = "|".join(filter(self._is_variable, self.statements)) or "$^"
        # Searching the text is far quicker than walking every function.
        may_change = re.compile(
            rf"\b({variables})(\[|\.({'|'.join(_MUTATORS)})|\.\w+ ?.?=)".encode()
        )
        for function in (s for s in self.tree.body if isinstance(s, ast.FunctionDef)):
            if any("singledispatch" in ast.unparse(d) for d in function.decorator_list):
                self.registrars.add(function)
            if may_change.search(b"\n".join(lines[function.lineno - 1 : function.end_lineno])):
                for variable in filter(self._is_variable, _objects_changed_by(function)):
                    self.statements[variable] += self.statements[function.name]
                    self.registrars.add(function)

    @property
    def is_as_imported(self) -> bool:
        """False once the module has been imported with a source other than this one."""
        # This is asked for each task, and the first test is many times quicker than the second.
        return (
            _sources.get(str(self.path)) is self._source or module_at(self.name, self.path) is self
        )

    @property
    def root(self) -> Path:
        """The folder that holds its top-level package."""
        return self.path.parents[self.name.count(".") + (self.path.stem == "__init__")]

    def _registries(self, statement: ast.stmt) -> set[str]:
        """Return the module variables in which the statement's decorators may register it."""
        names = set()
        for decorator in getattr(statement, "decorator_list", []):
            root = _root_name(decorator) or ""
            names |= self.variables_in(decorator, *self.statements.get(root, [])[:1])
            # As in `@clean.register`.
            if isinstance(getattr(decorator, "func", decorator), ast.Attribute):
                names |= {root} & self.statements.keys()
        return names

    def variables_in(self, *code: ast.AST) -> set[str]:
        """Return the module's variables that this code mentions."""
        names = {node.id for part in code for node in ast.walk(part) if isinstance(node, ast.Name)}
        return set(filter(self._is_variable, names))

    def _is_variable(self, name: str | None) -> bool:
        statements = self.statements.get(name or "")
        return bool(statements and isinstance(statements[0], ast.Assign | ast.AnnAssign))

    def imported(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        """Yield each local name that an import binds, with the dotted name that it stands for."""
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
                return (
                    in_objects and "self" in _objects_changed_by(function)
                ) or self._keeps_results(function)
        return False

    def _keeps_results(self, function: ast.FunctionDef) -> bool:
        return (
            any("cache" in ast.unparse(decorator) for decorator in function.decorator_list)
            or bool(_globals_set(function))
            or any(
                name == "cls" or self._is_variable(name) for name in _objects_changed_by(function)
            )
        )


def _lines(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or 0) + 1)


@functools.cache
def _objects_changed_by(function: ast.FunctionDef) -> set[str]:
    """Return each X that a function changes, as by `X["a"] = 1`, `X.a = 1` or `X.update(a=1)`."""
    return {
        name
        for node in ast.walk(function)
        if isinstance(node, ast.Subscript | ast.Attribute)
        and (isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _MUTATORS)
        and (name := _root_name(node))
    }


def _names_changed_by(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that a statement binds or changes, as by `X = 1` or `X.append(1)`."""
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
    """Return the parts of `a.b` or `a.b(...)`."""
    return ast.unparse(getattr(node, "func", node)).split(".")


def _root_name(node: object) -> str | None:
    while node is not None and not isinstance(node, ast.Name):
        node = getattr(node, "func", None) or getattr(node, "value", None)
    return node.id if node else None
