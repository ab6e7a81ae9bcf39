"""SFTP connections. The server's key is always verified, before any credential is sent."""

import contextlib
import logging
import re
import socket
import subprocess
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr

from etl.core.errors import EtlError
from etl.core.settings import Options
from etl.sources import ssh_config
from etl.sources.known_hosts import KnownHost
from etl.sources.ssh_config import HostConfig

if TYPE_CHECKING:
    from paramiko import PKey, SFTPClient, SFTPFile, Transport

_USUAL_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")
_FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")
_MAX_DEPTH = 8
# Far above what is ever in flight, so that it seldom has to be renewed.
_WINDOW = 64 << 20


class SshOptions(Options):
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
    # The host with its capitals, which count in an ssh config's `Host` lines.
    alias: str = field(default="", compare=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """`sftp://user@host:port/folder`, where a folder under `/~/` is in the user's home."""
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


@contextlib.contextmanager
def connect(address: Address, options: SshOptions) -> Iterator["SFTPClient"]:
    """A logged-in client. Faults of the connection, also within the block, raise EtlError.

    What the server says of a file (missing, forbidden) stays an OSError, for the caller to name.
    """
    import paramiko

    # paramiko would log a traceback of each fault that is reported here.
    logging.getLogger("paramiko").setLevel(logging.CRITICAL)
    faults = (paramiko.SSHException, paramiko.SFTPError, EOFError, ConnectionError, TimeoutError)
    with contextlib.ExitStack() as stack:
        try:
            transport = _open(address, options, stack)
            channel = transport.open_session(_WINDOW, timeout=options.timeout_seconds)
            channel.settimeout(options.timeout_seconds)
            channel.invoke_subsystem("sftp")
            client = paramiko.SFTPClient(channel)
        except (*faults, OSError) as error:
            raise EtlError(
                f"Cannot connect to {address}: {cause_of(error, options)}. "
                "Check the host and port, and that `sftp` can log in there."
            ) from None
        try:
            yield client
        except faults as error:
            raise EtlError(
                f"The connection to {address} broke: {cause_of(error, options)}. Run again."
            ) from None


def blocks(file: "SFTPFile", start: int, end: int) -> Iterator[bytes]:
    """A file's bytes between two offsets, or up to its end, with many requests in flight."""
    from etl.sources import sftp_prefetch

    return sftp_prefetch.blocks(file, start, end)


def cause_of(error: Exception, options: SshOptions) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {options.timeout_seconds:g} s"
    return str(getattr(error, "strerror", None) or error).strip(": .") or "it hung up"


def _open(
    address: Address, options: SshOptions, stack: contextlib.ExitStack, depth: int = 0
) -> "Transport":
    import paramiko

    folder, timeout = options.folder.expanduser(), options.timeout_seconds
    alias = address.alias or address.host
    config = ssh_config.resolve(folder, alias, address.port, address.user, timeout)
    host, port = config.host, config.port
    link: Any
    if jumps := config.proxy_jump:
        if depth == _MAX_DEPTH or "," in jumps:
            raise EtlError(f"Give each host one ProxyJump in {folder / 'config'}, with no circle.")
        # The password is the final host's, and no jump host's business.
        passwordless = options.model_copy(update={"password": None})
        jump = _open(Address.parse(f"sftp://{jumps}"), passwordless, stack, depth + 1)
        link = jump.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=timeout)
    elif config.proxy_command:
        link = stack.enter_context(_proxy(config.proxy_command))
    else:
        link = socket.create_connection((host, port), timeout)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    transport = stack.enter_context(paramiko.Transport(link))
    transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = timeout

    own = [options.known_hosts.expanduser()] if options.known_hosts else config.user_known_hosts
    name = (config.host_key_alias, 22) if config.host_key_alias else (host, port)
    known = KnownHost(*name, [*own, *config.global_known_hosts])
    security = transport.get_security_options()
    security.key_types = known.preferred(security.key_types)
    security.ciphers = sorted(security.ciphers, key=lambda cipher: cipher not in _FAST_CIPHERS)
    transport.start_client(timeout=timeout)
    known.verify(transport.get_remote_server_key())
    _log_in(transport, address, config, options)
    return transport


@contextlib.contextmanager
def _proxy(command: str) -> Iterator[socket.socket]:
    """A link through a ProxyCommand. paramiko's own uses no shell, and spins when it exits."""
    ours, theirs = socket.socketpair()
    with theirs:
        end = theirs.fileno()
        process = subprocess.Popen(f"exec {command}", shell=True, stdin=end, stdout=end)
    with process, ours:
        try:
            yield ours
        finally:
            process.kill()


def _log_in(
    transport: "Transport", address: Address, config: HostConfig, options: SshOptions
) -> None:
    import paramiko

    user = config.user
    password = address.password or (options.password and options.password.get_secret_value())
    tried: list[str] = []
    with contextlib.closing(_credentials(config, options, password or None, tried)) as credentials:
        for credential in credentials:
            with contextlib.suppress(paramiko.AuthenticationException):
                if isinstance(credential, str):
                    transport.auth_password(user, credential)
                else:
                    transport.auth_publickey(user, credential)
            if transport.is_authenticated() or not transport.is_active():
                break
    if not transport.is_authenticated():
        raise EtlError(
            f"{address} did not let {user} log in. Tried: {', '.join(tried) or 'nothing'}. "
            "Check the user, and set ssh.key_file or ssh.password, or add a key to the agent."
        )


def _credentials(
    config: HostConfig, options: SshOptions, password: str | None, tried: list[str]
) -> Generator["PKey | str", None, None]:
    """What was named comes first, as a server allows few attempts. Each is noted in `tried`."""
    if options.key_file and not options.key_file.expanduser().is_file():
        raise EtlError(f"There is no key file {options.key_file}. Correct ssh.key_file.")
    named = [options.key_file] if options.key_file else config.key_files
    yield from _with_certificates(_read_keys(named, options, tried), config)
    if password:
        tried.append("the password")
        yield password
    if options.agent and config.agent:
        yield from _with_certificates(_agent_keys(config.agent, options, tried), config)
    if not named:
        usual = [options.folder / name for name in _USUAL_KEYS]
        yield from _with_certificates(_read_keys(usual, options, tried), config)


def _with_certificates(keys: Iterator["PKey"], config: HostConfig) -> Iterator["PKey"]:
    """Each key with each of its certificates, and then alone."""
    import paramiko

    named = []
    for path in filter(Path.is_file, config.certificate_files):
        try:
            named.append(paramiko.pkey.PublicBlob.from_file(str(path)))
        except ValueError:
            raise EtlError(f"{path} is not an SSH certificate. Correct CertificateFile.") from None
    for key in keys:
        # A certificate holds its key's public numbers, which follow the name of the key's type.
        numbers = key.asbytes()[4 + len(key.get_name()) :]
        matching = [certificate for certificate in named if numbers in certificate.key_blob]
        # paramiko has read the one that lies beside the key's file.
        beside = [key.public_blob] if key.public_blob else []
        for certificate in [*(matching or beside), None]:
            key.public_blob = certificate
            yield key


def _agent_keys(path: str, options: SshOptions, tried: list[str]) -> Iterator["PKey"]:
    import paramiko

    # paramiko's Agent knows only SSH_AUTH_SOCK.
    agent: Any = paramiko.agent.AgentSSH()
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(options.timeout_seconds)
        try:
            link.connect(path)
        except OSError:
            tried.append(f"the agent at {path} (not running)")
            return
        agent._connect(link)
        for key in agent.get_keys():
            tried.append(f"the agent's {key.fingerprint}")
            if "-cert-" in key.name:
                # paramiko would send the bare key in place of the certificate.
                key.inner_key = None
            key.public_blob = None
            yield key


def _read_keys(paths: list[Path], options: SshOptions, tried: list[str]) -> Iterator["PKey"]:
    import paramiko

    passphrase = options.passphrase and options.passphrase.get_secret_value().encode()
    for path in filter(Path.is_file, map(Path.expanduser, paths)):
        for attempt in dict.fromkeys([None, passphrase or None]):
            # Each way of being no key raises another kind of error.
            with contextlib.suppress(Exception):
                key = paramiko.PKey.from_path(path, attempt)  # type: ignore[arg-type]
                break
        else:
            tried.append(f"{path} (unreadable: not a private key, or it needs ssh.passphrase)")
            continue
        tried.append(str(path))
        yield key
