"""The address of an SFTP server, and the options for logging in to it."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr

from etl.core.errors import EtlError
from etl.core.settings import Options


class SshOptions(Options):
    """How to log in to an SFTP server. The settings under [ssh] have the same names."""

    # Holds `config`, `known_hosts` and the usual key files.
    folder: Path = Path("~/.ssh")
    known_hosts: Path | None = None
    key_file: Path | None = None
    passphrase: SecretStr | None = None
    password: SecretStr | None = None
    agent: bool = True
    timeout_seconds: float = Field(default=30, gt=0, le=3600)


@dataclass(frozen=True)
class Address:
    host: str
    port: int | None = None
    user: str | None = None
    path: str = "."
    password: str | None = field(default=None, repr=False)
    # The host as it was typed. Letter case matters in an ssh config's `Host` lines.
    alias: str = field(default="", compare=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse `sftp://user@host:port/folder`. A folder under `/~/` is in the user's home."""
        with contextlib.suppress(ValueError):
            parts = urlsplit(url, allow_fragments=False)
            if parts.scheme == "sftp" and re.fullmatch(r"[\w:][\w.:%-]*", parts.hostname or ""):
                path = unquote(parts.path + (f"?{parts.query}" if parts.query else ""))
                user, password = (
                    text and unquote(text) for text in (parts.username, parts.password)
                )
                path = re.sub(r"^/~(/|$)", "", path) or "."
                host = str(parts.hostname)
                alias = parts.netloc.rpartition("@")[2].lstrip("[")[: len(host)]
                return cls(host, parts.port, user, path, password, alias)
        raise EtlError("An SFTP address should look like sftp://user@host:port/folder.")

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" if self.port else self.host
