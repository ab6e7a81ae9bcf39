"""Finds the code that a task uses, and makes a digest of it.

That is the task's class, and every definition in the pipeline that the class refers to, directly or
not. Of other tasks, only the methods that it calls count. Comments, docstrings and layout do not
count. The source is parsed and not run, so an import inside a function counts without being
executed.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType

import luigi

from etl.core import observation, receipt, source_code
from etl.core.digests import digest, input_digest, is_secret_variable
from etl.core.settings import Options, Section
from etl.core.source_code import Module

# The strings in these methods name outputs and sources, and not files that the task reads.
_GRAPH_METHODS = ("requires", "expand", "output", "byproducts", "reads")


@dataclass(frozen=True)
class Code:
    """The digest of a task's code, and the names and strings in that code."""

    digest: str
    # The folder that holds the pipeline's package.
    project: Path
    modules: frozenset[Module]
    # The top-level statements whose results it may use.
    statements: tuple[ast.stmt, ...]
    # The environment variables that it names, without secrets.
    variables: tuple[str, ...]
    # Its strings, which may name a file or a folder. Each comes with the folder of its module.
    texts: tuple[tuple[Path, str], ...]
    # The classes of settings that it names: etl's sections, and subclasses of `luigi.Config`.
    settings: frozenset[type]
    # Every name and attribute that it mentions.
    names: frozenset[str]


_cache: dict[type, Code] = {}


def code_of(task_class: type) -> Code:
    """Return a task class's code. It is cached until one of its modules is imported again."""
    code = _cache.get(task_class)
    if code is None or not all(module.is_as_imported for module in code.modules):
        code = _cache[task_class] = _read(task_class)
    return code


def users_classes(task_class: type) -> list[type]:
    """Return the class and its ancestors, without Python's, Luigi's and etl's own."""

    def is_users(cls: type) -> bool:
        # A class that `type()` makes may carry the name of the module of Luigi's metaclass.
        is_defined_there = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
        is_library = source_code.is_framework(cls.__module__) or cls.__module__ in (
            "builtins",
            "typing",
        )
        return not (is_library and is_defined_there)

    return list(filter(is_users, task_class.__mro__))


def _read(task_class: type) -> Code:
    followed: list[_References] = []
    digests: list[str] = []
    for cls in users_classes(task_class):
        module = source_code.loaded(cls.__module__)
        named = module and module.statements.get(cls.__qualname__.partition(".")[0])
        if module:
            followed.append(references := _References(module))
            references.follow(named or _generating_statements(module))
        if not named:
            # A notebook has no source file.
            members = (getattr(member, "__code__", None) for member in vars(cls).values())
            digests += [_bytecode(code) for code in members if code]
        digests += _closures(cls)
    visited = {
        statement: module for references in followed for statement, module in references.visited
    }
    summaries = {statement: _summarize(statement) for statement in visited}
    modules = frozenset([*visited.values(), *(references.home for references in followed)])
    # A top-level call, such as `load_tables()`, may change any variable of its module.
    calls = (s for module in modules for s in module.tree.body if isinstance(s, ast.Expr))
    return Code(
        # Receipts of an earlier format lack inputs that now count, so none of them may match.
        digest([receipt.FORMAT, sorted([*digests, *(each.digest for each in summaries.values())])]),
        followed[0].home.root if followed else Path.cwd(),
        modules,
        (*(visited[s].statement_at(s.lineno) or s for s in visited), *calls),
        _variables(list(summaries.values())),
        tuple(
            (visited[statement].path.parent, text)
            for statement, summary in summaries.items()
            for text in summary.texts
        ),
        frozenset(cls for references in followed for cls in references.settings),
        frozenset(
            name for summary in summaries.values() for chain in summary.chains for name in chain
        ),
    )


def _generating_statements(module: Module) -> list[ast.stmt]:
    """Return the statements that make a class by calling `type()`."""

    def makes_a_class(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="type"), args=[_, _, _]):
                return True
        return False

    return [s for s in module.tree.body if any(map(makes_a_class, ast.walk(s)))]


def _variables(summaries: "list[_Summary]") -> tuple[str, ...]:
    """Return the environment variables that the code may read, without secrets."""
    if not any(summary.reads_environment for summary in summaries):
        return ()
    named = {name for summary in summaries for name in summary.variables}
    # A name may also reach `os.environ` through a constant or an argument.
    named |= {t for s in summaries for t in s.texts if re.fullmatch(r"[A-Z][A-Z0-9_]+", t)}
    return tuple(sorted(name for name in named if not is_secret_variable(name)))


def _closures(cls: type) -> Iterator[str]:
    """Yield a digest of the plain values that each method has captured in its closure."""
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and member.__closure__:
            cells = zip(member.__code__.co_freevars, member.__closure__, strict=True)
            values = {variable: cell.cell_contents for variable, cell in cells}
            yield input_digest([name, values], plain_data_only=True)


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return digest([code.co_code.hex(), code.co_names, constants])


def _is_task_or_settings(module: Module, name: str) -> bool:
    """Such classes are not followed: tasks count by their outputs, and settings by their values."""
    return _is_subclass(module, name, luigi.Task, Options)


def _is_subclass(module: Module, name: str, *of: type) -> bool:
    value = getattr(sys.modules.get(module.name), name, None)
    return isinstance(value, type) and issubclass(value, of)


@functools.cache
def _helper_members(module: Module) -> list[tuple[str, ast.stmt]]:
    """Return the methods and constants that a module's tasks and settings add to etl's."""
    found = []
    for node in module.tree.body:
        if isinstance(node, ast.ClassDef) and _is_task_or_settings(module, node.name):
            cls = getattr(sys.modules[module.name], node.name)
            framework = set(cls.__mro__) - set(users_classes(cls))
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                name = getattr(targets[0], "name", "") or getattr(targets[0], "id", "")
                # Parameters and settings are not constants. They count by their values.
                is_constant = name in vars(cls) and not isinstance(vars(cls)[name], luigi.Parameter)
                if is_constant and not any(hasattr(ancestor, name) for ancestor in framework):
                    found.append((name, member))
    return found


class _References:
    """Collects the statements of one pipeline that some statements refer to, directly or not."""

    def __init__(self, home: Module) -> None:
        self.home = home
        self.visited: list[tuple[ast.stmt, Module]] = []
        self.settings: set[type] = set()
        self._seen: set[object] = set()
        self._attributes: set[str] = set()
        self._modules = {home}
        self._todo: list[tuple[Module, ast.stmt]] = []
        parts = home.name.split(".")
        # A user's own folder counts whole; of an installed package, only the pipeline.
        installed = parts[0] == "etl" or source_code.is_installed(str(home.path))
        self._prefix = parts[: 2 if parts[0] == "etl" else 1] if installed else []

    def follow(self, statements: list[ast.stmt]) -> None:
        self._todo += [(self.home, statement) for statement in statements]
        while self._todo:
            module, statement = self._todo.pop()
            if statement not in self._seen:
                self._seen.add(statement)
                self._visit(module, statement)
            if not self._todo:
                self._todo += [*self._members_used(), *self._registered()]

    def _members_used(self) -> list[tuple[Module, ast.stmt]]:
        """Return the helper members whose names the code uses as attributes.

        They are matched by name, because the class behind `self.requires().club()` is not known.
        """
        return [
            (module, member)
            for module in self._modules
            for name, member in _helper_members(module)
            if name in self._attributes and member not in self._seen
        ]

    def _registered(self) -> Iterator[tuple[Module, ast.stmt]]:
        """Yield the definitions that an imported decorator adds to a variable in use."""
        if not any(statement in module.registrars for statement, module in self.visited):
            return
        modules = {module for _, module in self.visited}
        # A module of plugins may be imported only so that its decorators run.
        imported = {dotted for m in modules for names in m.imports.values() for dotted in names}
        modules |= {found for d in imported if (found := self._resolve(d.split("."))[0])}
        for module in modules:
            for statement in module.tree.body:
                decorators = getattr(statement, "decorator_list", ())
                if statement not in self._seen and any(
                    self._registers_in_used_variable(module, d) for d in decorators
                ):
                    yield module, statement

    def _registers_in_used_variable(self, module: Module, decorator: ast.expr) -> bool:
        first, *rest = source_code.dotted_name(decorator)
        for dotted in module.imports.get(first, []):
            home, names = self._resolve([*dotted.split("."), *rest])
            if home and names and (own := home.statements.get(names[0])):
                kept_in = home.variables_in(own[0]) | set(names[:1] if names[1:] else ())
                if any(home.statements[name][0] in self._seen for name in kept_in):
                    return True
        return False

    def _visit(self, module: Module, statement: ast.stmt) -> None:
        summary = _summarize(statement)
        self.visited.append((statement, module))
        if isinstance(statement, ast.ClassDef):
            self._seen.update(statement.body)
        local = [pair for node in summary.imports for pair in module.imported(node)]
        for first, *rest in summary.chains:
            if not first:
                self._attributes.update(rest)
                continue
            self._use(module, first, rest)
            for alias, dotted in local:
                if alias == first:
                    self._use_dotted([*dotted.split("."), *rest])

    def _use(self, module: Module, name: str, attributes: list[str]) -> None:
        if (key := (module, name, *attributes[:3])) in self._seen:
            return
        self._seen.add(key)
        if _is_subclass(module, name, luigi.Config, Section):
            self.settings.add(getattr(sys.modules[module.name], name))
        if _is_task_or_settings(module, name) and attributes in ([], ["load"]):
            home = getattr(sys.modules[module.name], name).__module__
            if not source_code.is_framework(home) and (defining := source_code.loaded(home)):
                self._modules.add(defining)
            return
        self._todo += [(module, statement) for statement in module.statements.get(name, [])]
        starred = [dotted.replace("*", name) for dotted in module.imports.get("*", [])]
        for dotted in module.imports.get(name, []) + starred:
            self._use_dotted([*dotted.split("."), *attributes])

    def _use_dotted(self, parts: list[str]) -> None:
        module, names = self._resolve(parts)
        for name in names[:1] or list(module.statements if module else ()):
            assert module
            self._use(module, name, names[1:])

    def _resolve(self, parts: list[str]) -> tuple[Module | None, list[str]]:
        """Return the pipeline's module that a dotted name starts with, and the rest of the name."""
        if parts[: len(self._prefix)] != self._prefix or (parts[0] == "etl" and not self._prefix):
            return None, []
        for root in filter(None, [self.home.root, None if self._prefix else _root_of(parts[0])]):
            for length in range(len(parts), max(len(self._prefix) - 1, 0), -1):
                if module := _find(root, tuple(parts[:length])):
                    return module, parts[length:]
        return None, []


def _root_of(package: str) -> Path | None:
    """Return the folder that holds a user's package, on PYTHONPATH or installed as editable."""
    spec = None if package in sys.stdlib_module_names else _spec(package, tuple(sys.path))
    place = next(iter(spec.submodule_search_locations or []), spec.origin or "") if spec else ""
    return Path(place).parent if "/" in place and not source_code.is_installed(place) else None


@functools.cache
def _spec(package: str, search_path: tuple[str, ...]) -> ModuleSpec | None:
    # A module that was made without a spec raises.
    with contextlib.suppress(ValueError), observation.untracked():
        return importlib.util.find_spec(package)
    return None


def _find(root: Path, parts: tuple[str, ...]) -> Module | None:
    base = root.joinpath(*parts)
    for path in (base / "__init__.py", base.with_suffix(".py")):
        if path.is_file():
            return source_code.module_at(".".join(parts), path)
    return None


@dataclass
class _Summary:
    """The digest of one statement, and the names, imports and strings in it."""

    # Of its syntax tree, without docstrings.
    digest: str = ""
    # The dotted names that it reads. Each attribute is also listed alone, as ("", name).
    chains: set[tuple[str, ...]] = field(default_factory=set)
    imports: list[ast.AST] = field(default_factory=list)
    texts: set[str] = field(default_factory=set)
    reads_environment: bool = False
    # The names that it looks up in the environment.
    variables: set[str] = field(default_factory=set)


@functools.cache
def _summarize(statement: ast.stmt) -> _Summary:
    summary, graph_method_depth = _Summary(), 0

    def normalized(node: object, attributes: tuple[str, ...] = ()) -> object:
        nonlocal graph_method_depth
        if isinstance(node, list):
            return [normalized(item) for item in node if not _is_docstring(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.Name):
            summary.chains.add((node.id, *attributes))
            return node.id
        if isinstance(node, ast.Attribute):
            summary.chains.add(("", node.attr))
            return [normalized(node.value, (node.attr, *attributes)), node.attr]
        if isinstance(node, ast.Import | ast.ImportFrom):
            summary.imports.append(node)
        if isinstance(node, ast.Constant):
            if isinstance(node.value, str) and not graph_method_depth:
                summary.texts.add(node.value)
            return repr(node.value)
        if isinstance(node, ast.Subscript | ast.Call) and not graph_method_depth:
            summary.variables.update(_looked_up(node))
        is_graph_method = isinstance(node, ast.FunctionDef) and node.name in _GRAPH_METHODS
        graph_method_depth += is_graph_method
        # Empty fields are left out because each Python release adds a few.
        fields = {name: normalized(value) for name, value in ast.iter_fields(node) if value}
        graph_method_depth -= is_graph_method
        return [type(node).__name__, fields]

    summary.digest = digest(normalized(statement))
    summary.reads_environment = any(_is_environment(chain) for chain in summary.chains)
    return summary


def _looked_up(node: ast.Subscript | ast.Call) -> list[str]:
    """Return the NAME of `os.environ["NAME"]`, `os.environ.get("NAME")` or `os.getenv("NAME")`."""
    match node:
        case (
            ast.Call(func=holder, args=[ast.Constant(value=str(key)), *_])
            | ast.Subscript(value=holder, slice=ast.Constant(value=str(key)))
        ):
            names = (getattr(n, "attr", "") or getattr(n, "id", "") for n in ast.walk(holder))
            return [key] if _is_environment(tuple(names)) else []
    return []


def _is_environment(names: tuple[str, ...]) -> bool:
    return "environ" in names or "getenv" in names


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
