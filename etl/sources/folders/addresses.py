"""From an address to its folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import ClassVar
from urllib.parse import unquote

from etl.core import observation
from etl.core.errors import EtlError
from etl.core.masking import remember_secret
from etl.core.settings import Section
from etl.sources import sftp, urls
from etl.sources.folders.base import Folder
from etl.sources.folders.local import Local
from etl.sources.folders.s3 import S3, S3Options, endpoint_of
from etl.sources.folders.sftp import Sftp
from etl.sources.sftp import SshOptions

# None stands for the settings under [ssh] or [s3].
Login = SshOptions | S3Options | None


class SshSettings(Section, SshOptions):
    section: ClassVar[str] = "ssh"


class S3Settings(Section, S3Options):
    section: ClassVar[str] = "s3"


@contextlib.contextmanager
def opened(address: str | os.PathLike[str], login: Login = None) -> Iterator[Folder]:
    """The folder at a path, `sftp://` or `s3://`. Nothing is contacted until it is asked."""
    address = os.fspath(address)
    if address.startswith("s3://"):
        with observation.untracked():
            bucket = S3(address, _s3_options(login))
        with contextlib.closing(bucket):
            yield bucket
    elif address.lower().startswith("sftp://"):
        server = sftp.Address.parse(address)
        remember_secret(server.password or "")
        with observation.untracked():
            # A copy, as the way to log in is no input of a task.
            options = (
                login if isinstance(login, SshOptions) else SshOptions(**dict(SshSettings.load()))
            )
        with contextlib.ExitStack() as stack:
            yield Sftp(server, options, stack)
    else:
        yield _local(address)


def identity(address: str | os.PathLike[str], login: Login = None) -> str:
    """Tells one folder from another, and holds no secret."""
    address = os.fspath(address)
    if address.startswith("s3://"):
        with observation.untracked():
            endpoint = urls.without_secrets(endpoint_of(_s3_options(login)) or "")
        return f"{endpoint.rstrip('/')} {address.rstrip('/')}".lstrip()
    if address.lower().startswith("sftp://"):
        server = sftp.Address.parse(address)
        # On many servers, each user has a root of their own.
        user = f"{server.user}@" if server.user else ""
        return f"sftp://{user}{server.host}:{server.port or 22} {server.path.rstrip('/')}"
    return _local(address).path


def unescaped(part: str, address: str) -> str:
    """A part of an address, as the folder spells it. An S3 key is written with no escapes."""
    return unquote(part) if address.lower().startswith(("sftp://", "file://")) else part


def _s3_options(login: Login) -> S3Options:
    return login if isinstance(login, S3Options) else S3Settings.load()


def _local(address: str) -> Local:
    if address.startswith("file:///"):
        return Local(unquote(address.removeprefix("file://")))
    if not address.strip() or re.match(r"\s*(\w+:/|\w+;?//.*@|[^/]+@[^/]+:|[^/]+:[^/]*@)", address):
        # The address is left out, as a mistyped one may show its password.
        raise EtlError(
            "A folder's address should be a path, sftp://user@host:port/folder or "
            "s3://bucket/prefix."
        )
    return Local(address)
