"""Typed settings: defaults, then the TOML file, then the environment."""

import contextlib
import difflib
import functools
import importlib.util
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from etl.core import observation, run, source_code
from etl.core.digests import input_digest, is_secret
from etl.core.errors import EtlError
from etl.core.masking import remember_secret
from etl.core.registry import installed_pipelines

DEFAULT_FILE = Path("config/etl.toml")
MAX_FILE_BYTES = 1 << 20

# Sections that only the `etl` command reads must be known to the `luigi` command too.
RESERVED_SECTIONS = ("alerts", "dashboard", "http", "pipelines", "prune", "s3", "ssh")
_declared = set(RESERVED_SECTIONS)
# These say where and how outputs are made, not what they hold.
_NEVER_INPUTS = ("data_dir", "warehouse", "memory")


def _web_address(url: str) -> str:
    url = url.strip()
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("should start with http:// or https://")
    return url.rstrip("/")


def _posix_path(path: Path) -> Path:
    # Between double quotes, TOML reads the \t of C:\temp as a tab.
    if re.search(r"^[A-Za-z]:/|[\\\0-\x1f]", str(path)):
        raise ValueError("looks like a Windows path. Write it with /, such as /mnt/c/data in WSL")
    return path


def _enough_memory(size: ByteSize) -> ByteSize:
    if size < 100_000_000:
        raise ValueError('should be at least 100MB, and have its unit, as in "4GB"')
    return size


T = TypeVar("T")
Url = Annotated[str, AfterValidator(_web_address)]
# A list, or one text by itself.
Many = Annotated[tuple[T, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def revealed(value: str | os.PathLike[str] | SecretStr) -> str:
    """Return an address as text. It may be a `SecretStr`, if it has a password."""
    return value.get_secret_value() if isinstance(value, SecretStr) else os.fspath(value)


class Options(BaseModel):
    """A table of settings. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _decode_variables(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kinds = {key: field.annotation for key, field in cls.model_fields.items()}
        return {key: _decoded(value, kinds.get(key)) for key, value in values.items()}

    def model_post_init(self, context: Any, /) -> None:
        for value in object.__getattribute__(self, "__dict__").values():
            if isinstance(value, SecretStr):
                remember_secret(value.get_secret_value())


class Section(Options):
    """The settings under one `[section]` of the file."""

    section: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _declared.add(getattr(cls, "section", ""))
        _classes[_import_path(cls)] = cls
        source_code.note_pipeline_module(cls.__module__)

    @classmethod
    def load(cls) -> Self:
        """Return this run's settings. Each one that a build reads becomes an input of its task."""
        return run.current().once(cls, cls._read)

    @classmethod
    def _read(cls) -> Self:
        with observation.untracked():
            return cls._checked(cls._given(), "Setting")

    # Hidden from mypy, which would let any name pass.
    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            fields = type(self).__pydantic_fields__
            if name in fields:
                _note_read(self, [name])
            elif name == "__dict__":
                # This is how pydantic reads them all, as for `dict(settings)`.
                _note_read(self, fields)
            return super().__getattribute__(name)

        def model_dump(self, **options: Any) -> dict[str, Any]:
            with observation.untracked():
                dumped = super().model_dump(**options)
            _note_read(self, options.get("include") or type(self).__pydantic_fields__)
            return dumped

    def overridden(self, options: Mapping[str, object]) -> Self:
        """Return a copy with a task's options in place of the settings, and validate it."""
        if not options:
            return self
        # Defaults are left out, since one may follow from another setting.
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self._checked({**given, **options}, "Option")

    @classmethod
    def _given(cls) -> dict[str, Any]:
        return section_values(cls.section)

    @classmethod
    def _checked(cls, values: Mapping[str, object], kind: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            # Leave out the defaults that failed only because they depend on a bad setting.
            causes = [f for f in error.errors() if f["type"] != "default_factory_not_called"]
            messages = [cls._explain(problem, kind) for problem in causes]
            raise EtlError("\n".join(messages)) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any], kind: str) -> str:
        key = ".".join(map(str, problem["loc"]))
        name = flag(key) if kind == "Option" else f"{cls.section}.{key}".strip(".")
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            variable = f"ETL_{name.upper().replace('.', '__')}"
            return f"Setting {name} is required. Set it in {config_path()}, or as {variable}."
        if problem["type"] != "extra_forbidden":
            return f"{kind} {name}: {problem['msg'].removeprefix('Value error, ')}"
        close = difflib.get_close_matches(key, cls.model_fields, n=1)
        hint = f"Did you mean {close[0]}?" if close else "docs/settings.md lists the settings."
        return f"Unknown setting {name} in {config_path()} or the environment. {hint}"


_classes: dict[str, type[Section]] = {}


@dataclass(frozen=True)
class SettingRead(observation.Observation):
    kind = "setting"
    # The section's class, as MODULE:Class.
    declared_by: str

    def has_changed(self, reader: observation.Reader) -> bool:
        if self.declared_by not in _classes:
            with contextlib.suppress(ImportError):
                importlib.import_module(self.declared_by.partition(":")[0])
        section, key = _classes.get(self.declared_by), self.name.rpartition(".")[2]
        if section is None or key not in section.model_fields:
            return True
        now = run.current().once((section, key), lambda: input_digest(getattr(section.load(), key)))
        return now != self.digest


def _note_read(settings: Section, keys: Iterable[str]) -> None:
    section, values = type(settings), object.__getattribute__(settings, "__dict__")
    for key in keys:
        if key in values and key not in _NEVER_INPUTS and not is_secret(key, values[key]):
            name = f"{section.section}.{key}".lstrip(".")
            read = functools.partial(_setting_read, name, values[key], section)
            observation.note(SettingRead.kind, name, read)


def _setting_read(name: str, value: object, section: type[Section]) -> SettingRead:
    return SettingRead(name, input_digest(value), _import_path(section))


def _import_path(section: type) -> str:
    return f"{source_code.importable_name(section.__module__)}:{section.__qualname__}"


class PipelineSettings(Section):
    """The base class for a pipeline's settings. Set `section` to the name of its table."""

    warehouse: SecretStr | None = None


class Settings(Section):
    """The general settings, which stand above the first section of the file."""

    section: ClassVar[str] = ""

    data_dir: Annotated[Path, AfterValidator(_posix_path)] = Path("data")
    warehouse: SecretStr | None = None
    # The most that DuckDB may take in one process.
    memory: Annotated[ByteSize, AfterValidator(_enough_memory)] | None = None
    invented: bool = Field(False, description="Label every report as made of invented data.")

    @classmethod
    def _given(cls) -> dict[str, Any]:
        values = {}
        for key, value in _file().items():
            if key == "etl":
                raise EtlError(
                    f"In {config_path()}, leave out `etl`: write [taxi] for [etl.taxi], and put "
                    "the general settings above the first section."
                )
            if not isinstance(value, dict) or key in cls.model_fields or not _is_section(key):
                values[key] = value
            elif "data_dir" in value and (key in RESERVED_SECTIONS or key in installed_pipelines()):
                raise EtlError(
                    f"In {config_path()}, data_dir is under [{key}]. "
                    "Move it above the first section."
                )
        for key in cls.model_fields:
            if text := os.environ.get(f"ETL_{key.upper()}"):
                values[key] = text
        return values


def flag(name: str) -> str:
    """Return a task's parameter as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def data_dir() -> Path:
    """The data folder, as an absolute path."""
    return run.current().once("data_dir", lambda: Settings.load().data_dir.expanduser().resolve())


def warehouse_url(pipeline: str) -> str:
    """Return the pipeline's own warehouse, else the shared one, else DuckDB in the data folder."""

    def choose() -> str:
        if pipeline and (own := section_values(pipeline).get("warehouse")):
            return str(own)
        if shared := Settings.load().warehouse:
            return shared.get_secret_value()
        return f"duckdb:///{data_dir() / 'warehouse.duckdb'}"

    return run.current().once(("warehouse_url", pipeline), choose)


def config_path() -> Path:
    return Path(os.environ.get("ETL_CONFIG") or DEFAULT_FILE).expanduser()


def section_values(section: str) -> dict[str, Any]:
    """Return a section's unchecked values. `ETL_SECTION__KEY` variables override the file."""
    table = _file().get(section, {})
    if not isinstance(table, dict):
        raise EtlError(f"In {config_path()}, {section} should be a section: write [{section}].")
    values = dict(table)
    prefix = f"ETL_{section.upper()}__"
    for name, text in os.environ.items():
        if name.startswith(prefix) and text:
            *parents, key = name.removeprefix(prefix).lower().split("__")
            level = values
            for parent in parents:
                inner = level.get(parent)
                level[parent] = dict(inner) if isinstance(inner, dict) else {}
                level = level[parent]
            level[key] = _FromEnvironment(text)
    return values


class _FromEnvironment(str):
    """Text from an environment variable, in which a list or a table is written as JSON."""

    __slots__ = ()


def _decoded(value: object, annotation: object) -> object:
    if not isinstance(value, _FromEnvironment):
        return value
    is_text = annotation in (str, str | None, SecretStr, SecretStr | None)
    if value.startswith(("[", "{")) and not is_text:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return str(value)


def _file() -> dict[str, Any]:
    return run.current().once("settings file", _read_file)


def _read_file() -> dict[str, Any]:
    path = config_path()
    if not os.environ.get("ETL_CONFIG") and not path.exists():
        return {}
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        with observation.untracked():
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise EtlError(f"The settings file {path} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise EtlError(f"Cannot read the settings file {path}: {cause}") from None


def _is_section(name: str) -> bool:
    """Whether a table of the settings file belongs to some pipeline.

    A run imports only one pipeline, so the others are recognised by their modules or entry points.
    """
    if name in _declared:
        return True
    is_module = name.isidentifier() and bool(
        importlib.util.find_spec(name) or Path(name).is_dir() or Path(f"{name}.py").is_file()
    )
    return is_module or name in installed_pipelines()
