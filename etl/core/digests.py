"""Digests of values and files, and the rules that keep secrets out of them."""

import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath

from pydantic import BaseModel, SecretBytes, SecretStr

from etl.core.masking import SECRET_WORDS, hide_passwords

# Only at the end of a word: `PGPASSWORD` is a secret, and `tokenizer` is not.
_SECRET_NAME = re.compile(rf"(?i:{SECRET_WORDS})s?(?![a-z])(?!(?<=[A-Z])[A-RT-Z])")
# In code and settings, a bare "key" is usually a table's. In the environment it is a secret.
_KEY = re.compile(r"(?<![a-z])keys?(?![a-z])", re.IGNORECASE)
_SECRET_IN_QUERY = re.compile(rf"([?&][\w-]{{0,30}}{SECRET_WORDS}=)[^&\s]+", re.IGNORECASE)
# A shorter secret would also match innocent text.
_SHORTEST_SECRET = 8
_SCALARS = (
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(decimal.Decimal, enum.Enum, PurePath, bytes, range, re.Pattern),
)


def digest(value: object) -> str:
    """Return a short hash of a value. Types that JSON lacks count by their `str`."""
    text = json.dumps(value, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. It is cached until the file is written or replaced."""
    # A cached digest does not open the file, so the audit hook has to be told of the read.
    sys.audit("etl.file_digest", path)
    return _sha256(path, file_version(path))


def file_version(path: Path) -> tuple[int, ...]:
    """Return a value that changes whenever the file is written or replaced."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@functools.lru_cache(maxsize=4096)
def _sha256(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def is_secret_variable(name: str) -> bool:
    """Whether the name of an environment variable or a file marks it as a secret."""
    return bool(_SECRET_NAME.search(name) or _KEY.search(name))


def is_secret(name: str, value: object) -> bool:
    """Whether a setting or an attribute is a secret, by its type or else by its name."""
    if isinstance(value, SecretStr | SecretBytes):
        return True
    return isinstance(value, str | None) and bool(_SECRET_NAME.search(name))


def input_digest(value: object, *, plain_data_only: bool = False) -> str:
    """Return the digest of a task's input. It stays the same when a secret in it is changed.

    Objects that are not plain data count by their `str`, or with `plain_data_only` not at all.
    """
    text = json.dumps(_without_secrets(value, plain_data_only, ()))
    # A secret may sit inside another value, as in `f"Bearer {token}"`.
    for name in filter(is_secret_variable, os.environ):
        if len(secret := os.environ[name]) >= _SHORTEST_SECRET:
            text = text.replace(json.dumps(secret)[1:-1], "***")
    return digest(text)


def _without_secrets(value: object, plain_only: bool, parents: tuple[int, ...]) -> object:
    """Return the value in JSON's types, with secrets masked or left out. `parents` stops cycles."""
    if isinstance(value, str):
        text = hide_passwords(value)
        return _SECRET_IN_QUERY.sub(r"\1***", text) if "=" in text else text
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, _SCALARS):
        return repr(value)
    if id(value) in parents:
        return None
    inner = functools.partial(
        _without_secrets, plain_only=plain_only, parents=(*parents, id(value))
    )
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        value = {name: getattr(value, name) for name in fields}
    if isinstance(value, Mapping):
        return [[inner(k), inner(v)] for k, v in value.items() if not is_secret(str(k), v)]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, map(inner, value)))
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    return None if plain_only else hide_passwords(str(value))
