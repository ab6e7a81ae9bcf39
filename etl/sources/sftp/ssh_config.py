"""Reads one host's settings from an ssh config. OpenSSH itself does the parsing, by `ssh -G`."""

import getpass
import hashlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from etl.core.errors import EtlError

# Appended to the config. ssh's own default files are in ~/.ssh, even if another folder is set.
_NO_DEFAULT_FILES = "\nHost *\nIdentityFile none\nUserKnownHostsFile none\n"
_INCLUDE = re.compile(r"^([ \t]*include[ \t=]+)(.*)", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class HostConfig:
    host: str
    port: int
    user: str
    host_key_alias: str | None
    user_known_hosts: list[Path]
    global_known_hosts: list[Path]
    key_files: list[Path]
    certificate_files: list[Path]
    # The path of the agent's socket, or None for no agent.
    agent: str | None
    proxy_jump: str | None
    proxy_command: str | None


def resolve(
    folder: Path, alias: str, port: int | None, user: str | None, timeout: float
) -> HostConfig:
    """Return a host's settings in `folder`/config. A given port or user overrides the file's."""
    found: dict[str, list[str]] = defaultdict(list)
    if (path := folder / "config").is_file():
        given = [*(["-p", str(port)] if port else []), *(["-l", user] if user else [])]
        for line in _ask_ssh(path, [*given, "--", alias], timeout).splitlines():
            keyword, _, value = line.partition(" ")
            found[keyword].append(value)

    def one(keyword: str, default: str = "") -> str:
        return next(iter(found[keyword]), default)

    host, port = one("hostname", alias.lower()), int(one("port", str(port or 22)))
    user = user or one("user") or getpass.getuser()
    tokens = _tokens(alias, host, port, user, one("hostkeyalias", alias))

    def paths(names: list[str]) -> list[Path]:
        named = (name for name in names if name not in ("", "none"))
        return [Path(os.path.expandvars(_expand(name, tokens))).expanduser() for name in named]

    def listed(keyword: str, default: str = "") -> list[Path]:
        # ssh prints these on one line with no quotes, though a path may have a space in it.
        return paths(re.split(r" (?=[/~])", one(keyword, default)))

    return HostConfig(
        host=host,
        port=port,
        user=user,
        host_key_alias=one("hostkeyalias") or None,
        user_known_hosts=listed("userknownhostsfile") or [folder / "known_hosts"],
        global_known_hosts=listed("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"),
        key_files=paths(found["identityfile"]),
        certificate_files=paths(found["certificatefile"]),
        agent=_agent(one("identityagent", "SSH_AUTH_SOCK")),
        proxy_jump=_expand(one("proxyjump"), tokens) or None,
        proxy_command=_command(one("proxycommand"), tokens) or None,
    )


def _ask_ssh(path: Path, arguments: list[str], timeout: float) -> str:
    if not (ssh := shutil.which("ssh")):
        raise EtlError(f"Reading {path} needs OpenSSH's `ssh`. Install openssh-client.")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            copy.write(_with_absolute_includes(text, path.parent) + _NO_DEFAULT_FILES)
            copy.flush()
            # A config may come from another system, with keywords such as macOS's UseKeychain.
            argv = [ssh, "-G", "-F", copy.name, "-o", "IgnoreUnknown=*", *arguments]
            done = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, check=False
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise EtlError(f"Cannot read {path}: {error}") from None
    if done.returncode:
        complaint = " ".join(os.fsdecode(done.stderr).replace(copy.name, path.name).split())
        raise EtlError(f"Cannot read {path}: {complaint}")
    return os.fsdecode(done.stdout)


def _with_absolute_includes(text: str, folder: Path) -> str:
    """Make Include paths absolute. ssh resolves them in ~/.ssh, wherever the config is."""

    def absolute(line: re.Match[str]) -> str:
        patterns = (Path(pattern).expanduser() for pattern in shlex.split(line[2], comments=True))
        return line[1] + " ".join(f'"{folder.absolute() / pattern}"' for pattern in patterns)

    return _INCLUDE.sub(absolute, text)


def _tokens(alias: str, host: str, port: int, user: str, key_alias: str) -> dict[str, str]:
    """The TOKENS of ssh_config(5), which `ssh -G` leaves as they are in most values."""
    local = socket.gethostname()
    return {
        "%": "%",
        "C": hashlib.sha1(f"{local}{host}{port}{user}".encode(), usedforsecurity=False).hexdigest(),
        "d": str(Path.home()),
        "h": host,
        "i": str(os.getuid()),
        "k": key_alias,
        "L": local.partition(".")[0],
        "l": local,
        "n": alias,
        "p": str(port),
        "r": user,
    }


def _expand(text: str, tokens: dict[str, str]) -> str:
    def value(token: re.Match[str]) -> str:
        # Looked up only when it is used: a container's user may have no name.
        return getpass.getuser() if token[1] == "u" else tokens.get(token[1], token[0])

    return re.sub(r"%(.)", value, text)


def _command(text: str, tokens: dict[str, str]) -> str:
    if "%r" in text and shlex.quote(tokens["r"]) != tokens["r"]:
        raise EtlError(
            f"The user name {tokens['r']!r} cannot go into a ProxyCommand, since a shell would "
            "interpret it. Write it there yourself, in place of %r."
        )
    return _expand(text, tokens)


def _agent(value: str) -> str | None:
    if value == "SSH_AUTH_SOCK" or value.startswith("$"):
        return os.environ.get(value.removeprefix("$"))
    return None if value == "none" else value
