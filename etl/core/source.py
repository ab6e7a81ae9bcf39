"""The source of the user's modules, as it was when Python imported them."""

import ast
import contextlib
import functools
import importlib.util
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_LAYERS = ("core", "storage", "engine", "sources", "stage", "warehouse", "operate", "cli")
_FRAMEWORK = (*(f"etl.{layer}." for layer in _LAYERS), "luigi.")
_PYTHON_FOLDERS = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "scripts"))

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_sources: dict[str, bytes] = {}


def is_framework(module: str) -> bool:
    """Whether a module is Luigi's, or etl's own and no pipeline's."""
    return module == "etl" or f"{module}.".startswith(_FRAMEWORK)


def is_installed(path: str) -> bool:
    """Whether a file is part of Python or of an installed package."""
    folders = ("/site-packages/", "/dist-packages/")
    return path.startswith(_PYTHON_FOLDERS) or any(folder in path for folder in folders)


def is_users(module: str, file: str) -> bool:
    return file.endswith(".py") and not is_installed(file) and not is_framework(module)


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

    @property
    def is_as_imported(self) -> bool:
        """False once the module has been imported again, or at last, from another source."""
        return module_at(self.name, self.path) is self

    @property
    def root(self) -> Path:
        """The folder that holds its top-level package."""
        return self.path.parents[self.name.count(".") + (self.path.stem == "__init__")]

    def _registries(self, statement: ast.stmt) -> set[str]:
        """The variables in which a decorator of this module may keep what it decorates."""
        names = set()
        for decorator in getattr(statement, "decorator_list", []):
            root = _root_name(decorator) or ""
            code = [decorator, *self.statements.get(root, [])[:1]]
            names |= {n.id for part in code for n in ast.walk(part) if isinstance(n, ast.Name)}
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

    def is_memoising(self, line: int) -> bool:
        """Whether the line is in a function that keeps what it has read for later callers."""
        return any(line in lines for lines in self._memoising_functions)

    @functools.cached_property
    def _memoising_functions(self) -> list[range]:
        outer = self.tree.body
        methods = [m for node in outer if isinstance(node, ast.ClassDef) for m in node.body]
        return [
            range(function.lineno, (function.end_lineno or 0) + 1)
            for function in (*outer, *methods)
            if isinstance(function, ast.FunctionDef) and self._memoises(function)
        ]

    def _memoises(self, function: ast.FunctionDef) -> bool:
        if any("cache" in ast.unparse(decorator) for decorator in function.decorator_list):
            return True
        return any(
            isinstance(node, ast.Global)
            or (
                isinstance(node, ast.Subscript | ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and (self._is_variable(root := _root_name(node)) or root == "cls")
            )
            for node in ast.walk(function)
        )


def _altered(statement: ast.stmt) -> Iterator[str]:
    """Names bound or changed by a statement such as `X = 1`, `X["a"] = 1` or `X.append(1)`."""
    for node in ast.walk(statement):
        if isinstance(node, Definition):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, ast.Expr):
            yield from filter(None, [_root_name(node)])


def _globals_set(statement: ast.stmt) -> set[str]:
    return {name for n in ast.walk(statement) if isinstance(n, ast.Global) for name in n.names}


def _root_name(node: object) -> str | None:
    while node is not None and not isinstance(node, ast.Name):
        node = getattr(node, "func", None) or getattr(node, "value", None)
    return node.id if node else None
