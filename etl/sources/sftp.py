"""SFTP connections. The server's key is always verified, before any credential is sent."""

import contextlib
import getpass
import glob
import io
import itertools
import logging
import re
import shlex
import socket
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr

from etl.core.errors import EtlError
from etl.core.settings import Options
from etl.sources.known_hosts import KnownHost

if TYPE_CHECKING:
    from paramiko import PKey, SFTPClient, SFTPFile, SSHConfigDict, Transport

_USUAL_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")
_FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")
_MAX_DEPTH = 8
# Every server must take the first size of request, and OpenSSH takes the second.
_SAFE_READ, _LARGE_READ = 32 << 10, 255 << 10
_IN_FLIGHT = 4 << 20
# Far above that, so that it seldom has to be renewed.
_WINDOW = 64 << 20
# The protocol's numbers: a kind of request and of reply, and three statuses.
_READ, _DATA, _OK, _END, _FAILURE = 5, 103, 0, 1, 4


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
                return cls(str(parts.hostname), parts.port, user, path, password)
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
                f"Cannot connect to {address}: {_cause(error, options)}. "
                "Check the host and port, and that `sftp` can log in there."
            ) from None
        try:
            yield client
        except faults as error:
            raise EtlError(
                f"The connection to {address} broke: {_cause(error, options)}. Run again."
            ) from None


def blocks(file: "SFTPFile", start: int, end: int) -> Iterator[bytes]:
    """A file's bytes between two offsets, or up to its end, with many requests in flight.

    paramiko's own prefetch cannot be stopped, and spends more time on a reply than the cipher does.
    """
    import paramiko

    channel = file.sftp.get_channel()
    assert channel and channel.transport
    size = _LARGE_READ if "OpenSSH" in channel.transport.remote_version else _SAFE_READ
    # Requests by their id, oldest first, and replies that came before their turn.
    asked: dict[int, tuple[int, int]] = {}
    early: dict[int, tuple[int, bytes]] = {}
    ids = itertools.count(1 << 31)
    replies = _Buffered(channel)

    def ask(spans: list[tuple[int, int]]) -> dict[int, tuple[int, int]]:
        handle, numbered = cast(bytes, file.handle), dict(zip(ids, spans, strict=False))
        layout = struct.Struct(f">IBII{len(handle)}sQI")
        packets = (
            layout.pack(layout.size - 4, _READ, number, len(handle), handle, *span)
            for number, span in numbered.items()
        )
        channel.sendall(b"".join(packets))
        return numbered

    def receive() -> None:
        length, kind, number, detail = struct.unpack(">IBII", replies.read(13))
        if not 9 <= length <= 2 * _LARGE_READ or number not in asked:
            raise paramiko.SFTPError("a reply made no sense")
        body = replies.read(length - 9)
        early[number] = (_OK, body[:detail]) if kind == _DATA else (detail or _FAILURE, b"")

    status = _OK
    try:
        while status == _OK and (asked or start < end):
            # Several at a time, as sending one costs about as much as receiving its reply.
            if start < end and len(asked) * size < _IN_FLIGHT:
                stop = min(start + _IN_FLIGHT // 2 // size * size, end)
                asked |= ask([(at, min(size, stop - at)) for at in range(start, stop, size)])
                start = stop
            while (number := next(iter(asked))) not in early:
                receive()
            (offset, length), (status, data) = asked.pop(number), early.pop(number)
            if not data:
                break
            if len(data) < length:
                # A server may give less than it is asked for. The rest comes next.
                asked = ask([(offset + len(data), length - len(data))]) | asked
            yield data
    except GeneratorExit:
        # The caller has failed, and the replies under way would confuse the next reader.
        channel.close()
        raise
    while len(early) < len(asked):
        receive()
    if status not in (_OK, _END):
        raise OSError(paramiko.sftp.SFTP_DESC[min(status, _FAILURE)])


class _Buffered:
    """A socket or channel that is read in large pieces. Each small read would wait for the GIL."""

    def __init__(self, link: Any) -> None:
        self._link, self._held = link, io.BytesIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def recv(self, length: int) -> bytes:
        if not (part := self._held.read(length)):
            self._held = io.BytesIO(self._link.recv(_IN_FLIGHT))
            part = self._held.read(length)
        return part

    def read(self, length: int) -> bytes:
        parts = []
        while length:
            if not (part := self.recv(length)):
                raise EOFError
            parts.append(part)
            length -= len(part)
        return b"".join(parts)


def _cause(error: Exception, options: SshOptions) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {options.timeout_seconds:g} s"
    return str(getattr(error, "strerror", None) or error).strip(": .") or "it hung up"


def _open(
    address: Address, options: SshOptions, stack: contextlib.ExitStack, depth: int = 0
) -> "Transport":
    import paramiko

    folder, timeout = options.folder.expanduser(), options.timeout_seconds
    config = _config(folder, address.host)
    host, port = config["hostname"], address.port or int(config.get("port", 22))
    link: Any
    if (jumps := config.get("proxyjump", "none")) != "none":
        if depth == _MAX_DEPTH or "," in jumps:
            raise EtlError(f"Give each host one ProxyJump in {folder / 'config'}, with no circle.")
        # The password is the final host's, and no jump host's business.
        passwordless = options.model_copy(update={"password": None})
        jump = _open(Address.parse(f"sftp://{jumps}"), passwordless, stack, depth + 1)
        link = jump.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=timeout)
    elif config.get("proxycommand"):
        link = paramiko.ProxyCommand(config["proxycommand"])
    else:
        link = socket.create_connection((host, port), timeout)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        link = _Buffered(link)
    transport = stack.enter_context(paramiko.Transport(link))
    transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = timeout

    own = [options.known_hosts] if options.known_hosts else None
    files = [
        *(own or shlex.split(config.get("userknownhostsfile", "")) or [folder / "known_hosts"]),
        *shlex.split(config.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")),
    ]
    name = (config["hostkeyalias"], 22) if "hostkeyalias" in config else (host, port)
    known = KnownHost(*name, [Path(file).expanduser() for file in files])
    security = transport.get_security_options()
    security.key_types = known.preferred(security.key_types)
    security.ciphers = sorted(security.ciphers, key=lambda cipher: cipher not in _FAST_CIPHERS)
    transport.start_client(timeout=timeout)
    known.verify(transport.get_remote_server_key())
    _log_in(transport, address, config, options)
    return transport


def _config(folder: Path, host: str) -> "SSHConfigDict":
    import paramiko

    try:
        config = paramiko.SSHConfig.from_text(_with_includes(folder / "config", folder))
        found = config.lookup(host)
        int(found.get("port", 22))
        for key in ("userknownhostsfile", "globalknownhostsfile", "proxycommand"):
            shlex.split(found.get(key) or "")
    except (paramiko.SSHException, ValueError) as error:
        raise EtlError(f"Cannot read {folder / 'config'}: {error}") from None
    return found


def _with_includes(path: Path, folder: Path, depth: int = 0) -> str:
    """The text of an ssh_config, with the `Include` lines that paramiko ignores filled in."""
    if not path.is_file() or depth > _MAX_DEPTH:
        return ""
    lines, section = [], "Host *"
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if re.match(r"(?i)\s*(host|match)[\s=]", line):
            section = line
        if include := re.match(r"(?i)\s*include[\s=]+(.*)", line):
            for pattern in shlex.split(include[1]):
                for name in sorted(glob.glob(str(folder / Path(pattern).expanduser()))):  # noqa: PTH207
                    lines += [_with_includes(Path(name), folder, depth + 1), section]
        else:
            lines.append(line)
    return "\n".join(lines)


def _log_in(
    transport: "Transport", address: Address, config: "SSHConfigDict", options: SshOptions
) -> None:
    import paramiko

    user = address.user or config.get("user") or getpass.getuser()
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
    config: "SSHConfigDict", options: SshOptions, password: str | None, tried: list[str]
) -> Generator["PKey | str", None, None]:
    """What was named comes first, as a server allows few attempts. Each is noted in `tried`."""
    import paramiko

    if options.key_file and not options.key_file.expanduser().is_file():
        raise EtlError(f"There is no key file {options.key_file}. Correct ssh.key_file.")
    named = [options.key_file] if options.key_file else [*map(Path, config.get("identityfile", []))]
    yield from _read_keys(named, options, tried)
    if password:
        tried.append("the password")
        yield password
    if options.agent:
        with contextlib.closing(paramiko.Agent()) as agent:
            for key in agent.get_keys():
                tried.append(f"the agent's {key.fingerprint}")
                yield key
    if not named:
        yield from _read_keys([options.folder / name for name in _USUAL_KEYS], options, tried)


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
