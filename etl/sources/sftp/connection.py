"""SFTP connections. The server's key is always verified, before any credential is sent."""

import contextlib
import logging
import socket
import subprocess
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from etl.core.errors import EtlError
from etl.sources.sftp import ssh_config
from etl.sources.sftp.known_hosts import KnownHost
from etl.sources.sftp.login import log_in
from etl.sources.sftp.options import Address, SshOptions

if TYPE_CHECKING:
    from paramiko import SFTPClient, SFTPFile, Transport

_FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")
_MAX_JUMPS = 8
# The SSH window, in bytes. It is large, so that it seldom has to be renewed.
_WINDOW = 64 << 20


@contextlib.contextmanager
def connect(address: Address, options: SshOptions) -> Iterator["SFTPClient"]:
    """Yield a logged-in client. Connection errors raise EtlError, also within the block.

    An error about one file, such as a missing one, stays an OSError for the caller to report.
    """
    import paramiko

    from etl.sources.sftp.client import Client

    # paramiko would log a traceback of each fault that is reported here.
    logging.getLogger("paramiko").setLevel(logging.CRITICAL)
    connection_errors = (
        paramiko.SSHException,
        paramiko.SFTPError,
        EOFError,
        ConnectionError,
        TimeoutError,
    )
    with contextlib.ExitStack() as stack:
        try:
            transport = _open(address, options, stack)
            channel = transport.open_session(_WINDOW, timeout=options.timeout_seconds)
            channel.settimeout(options.timeout_seconds)
            channel.invoke_subsystem("sftp")
            client = Client(channel)
        except (*connection_errors, OSError) as error:
            raise EtlError(
                f"Cannot connect to {address}: {cause_of(error, options)}. "
                "Check the host and port, and that `sftp` can log in there."
            ) from None
        try:
            yield client
        except connection_errors as error:
            raise EtlError(
                f"The connection to {address} broke: {cause_of(error, options)}. Run again."
            ) from None


def blocks(file: "SFTPFile", start: int, end: int) -> Iterator[bytes]:
    """Yield a file's bytes between two offsets, or up to its end, with many requests in flight."""
    from etl.sources.sftp import prefetch

    return prefetch.blocks(file, start, end)


def cause_of(error: Exception, options: SshOptions) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {options.timeout_seconds:g} s"
    return str(getattr(error, "strerror", None) or error).strip(": .") or "it hung up"


def _open(
    address: Address, options: SshOptions, stack: contextlib.ExitStack, depth: int = 0
) -> "Transport":
    """Connect through any proxy, verify the server's key, and log in."""
    import paramiko

    folder, timeout = options.folder.expanduser(), options.timeout_seconds
    alias = address.alias or address.host
    config = ssh_config.resolve(folder, alias, address.port, address.user, timeout)
    host, port = config.host, config.port
    sock: Any
    if jumps := config.proxy_jump:
        if depth == _MAX_JUMPS or "," in jumps:
            raise EtlError(f"Give each host one ProxyJump in {folder / 'config'}, and no loop.")
        # The password is for the final host, and must not be sent to a jump host.
        passwordless = options.model_copy(update={"password": None})
        jump = _open(Address.parse(f"sftp://{jumps}"), passwordless, stack, depth + 1)
        sock = jump.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=timeout)
    elif config.proxy_command:
        sock = stack.enter_context(_proxy(config.proxy_command))
    else:
        sock = socket.create_connection((host, port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    transport = stack.enter_context(paramiko.Transport(sock))
    transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = timeout

    own = [options.known_hosts.expanduser()] if options.known_hosts else config.user_known_hosts
    name = (config.host_key_alias, 22) if config.host_key_alias else (host, port)
    known = KnownHost(*name, [*own, *config.global_known_hosts])
    security = transport.get_security_options()
    security.key_types = known.preferred(security.key_types)
    security.ciphers = sorted(security.ciphers, key=lambda cipher: cipher not in _FAST_CIPHERS)
    transport.start_client(timeout=timeout)
    known.verify(transport.get_remote_server_key())
    log_in(transport, address, config, options)
    return transport


@contextlib.contextmanager
def _proxy(command: str) -> Iterator[socket.socket]:
    """Run a ProxyCommand. paramiko's version uses no shell, and loops for ever when it exits."""
    ours, theirs = socket.socketpair()
    with theirs:
        end = theirs.fileno()
        process = subprocess.Popen(f"exec {command}", shell=True, stdin=end, stdout=end)
    with process, ours:
        try:
            yield ours
        finally:
            process.kill()
