"""Opens the folder that an address names."""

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
    """Yield the folder at a path or an `sftp://` or `s3://` address. It connects on first use."""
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
            # Copy the settings, so that reading them later does not make them a task's input.
            options = (
                login if isinstance(login, SshOptions) else SshOptions(**dict(SshSettings.load()))
            )
        with contextlib.ExitStack() as stack:
            yield Sftp(server, options, stack)
    else:
        yield _local(address)


def identity(address: str | os.PathLike[str], login: Login = None) -> str:
    """Return a text that identifies the folder, and holds no secret."""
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
    """Decode the percent escapes in a part of an address. S3 addresses and paths have none."""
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
