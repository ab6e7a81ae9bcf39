"""Logs in to an SSH server with a key file, a password or a key from the agent."""

import contextlib
import socket
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etl.core.errors import EtlError
from etl.sources.sftp.options import Address, SshOptions
from etl.sources.sftp.ssh_config import HostConfig

if TYPE_CHECKING:
    from paramiko import PKey, Transport

_USUAL_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")


def log_in(
    transport: "Transport", address: Address, config: HostConfig, options: SshOptions
) -> None:
    """Try each credential in turn. If none is accepted, the error lists those that were tried."""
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
    """Yield the keys and the password, and add a description of each to `tried`.

    The configured ones come first, since a server allows only a few attempts.
    """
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
    """Yield each key with each of its certificates, and then without one."""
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
        # paramiko has already loaded any certificate that is next to the key's file.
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
            # paramiko raises many different errors for a file that is not a usable key.
            with contextlib.suppress(Exception):
                key = paramiko.PKey.from_path(path, attempt)  # type: ignore[arg-type]
                break
        else:
            tried.append(f"{path} (unreadable: not a private key, or it needs ssh.passphrase)")
            continue
        tried.append(str(path))
        yield key
