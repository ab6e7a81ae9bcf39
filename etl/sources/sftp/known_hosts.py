"""Verifies a server's key as OpenSSH does. paramiko cannot read @cert-authority or @revoked."""

import base64
import contextlib
import hmac
import re
import shlex
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from etl.core.errors import EtlError

if TYPE_CHECKING:
    from paramiko import PKey

_LINE = re.compile(r"\s*(?:(@cert-authority|@revoked)\s+)?([^#\s]\S*)\s+(\S+)\s+(\S+)")
_CERTIFICATE = "-cert-v01@openssh.com"


class KnownHost:
    """One host's entries in the known_hosts files."""

    def __init__(self, host: str, port: int, files: Sequence[Path]) -> None:
        self._host, self._port, self._file = host.lower(), port, shlex.quote(str(files[0]))
        self._name = self._host if port == 22 else f"[{self._host}]:{port}"
        entries = [
            entry
            for path in filter(Path.is_file, files)
            for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
            if (entry := _LINE.match(line))
        ]

        def keys(marker: str | None, *names: str) -> dict[str, str]:
            """Keys in base64, with their types."""
            return {e[4]: e[3] for e in entries if e[1] == marker and _matches(e[2], names)}

        # An entry without the port counts if there is none with it. It may be another server's,
        # so a key that differs from it is unknown and has not "changed".
        self._is_listed = bool(keys(None, self._name))
        names = [self._name] if self._is_listed else [self._name, self._host]
        self._keys, self._authorities = keys(None, *names), keys("@cert-authority", *names)
        self._revoked = {*keys("@revoked", self._name), *keys("@revoked", self._host)}

    def preferred(self, algorithms: Sequence[str]) -> list[str]:
        """Sort the key algorithms, so that the server offers a key that can be verified."""
        types = self._keys.values()
        known = [a for a in algorithms if ("ssh-rsa" if a.startswith("rsa") else a) in types]
        certified = [a + _CERTIFICATE for a in algorithms if self._authorities]
        return list(dict.fromkeys([*known, *certified, *algorithms]))

    def verify(self, key: "PKey") -> None:
        shown = f"{key.get_name()} {key.fingerprint}"
        authority = self._authority(key)
        if {key.get_base64(), authority} & self._revoked:
            raise EtlError(f"The key of {self._name} ({shown}) is revoked. Ask its administrator.")
        if key.get_base64() in self._keys or authority in self._authorities:
            return
        add = f"echo '{self._name} {key.get_name()} {key.get_base64()}' >> {self._file}"
        if self._is_listed:
            raise EtlError(
                f"The key of {self._name} has changed, to {shown}. Someone may be posing as that "
                "host. If its administrator confirms the new fingerprint, run:\n"
                f"  ssh-keygen -R '{self._name}' -f {self._file}\n  {add}"
            )
        raise EtlError(
            f"The key of {self._name} is unknown: {shown}. If its administrator confirms that "
            f"fingerprint, run:\n  {add}"
        )

    def _authority(self, key: "PKey") -> str | None:
        """Return the key that signed the server's certificate, if that is valid for this host."""
        from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization as keys

        if not (blob := key.public_blob):
            return None
        try:
            line = f"{blob.key_type} ".encode() + base64.b64encode(blob.key_blob)
            certificate = keys.load_ssh_public_identity(line)
            assert isinstance(certificate, keys.SSHCertificate)
            certificate.verify_cert_signature()
        except (ValueError, InvalidSignature, UnsupportedAlgorithm):
            return None
        if (
            certificate.type is keys.SSHCertificateType.HOST
            and certificate.valid_after <= time.time() < certificate.valid_before
            and any(fnmatchcase(self._host, name.decode()) for name in certificate.valid_principals)
            and not certificate.critical_options
        ):
            signer = certificate.signature_key()
            text = signer.public_bytes(keys.Encoding.OpenSSH, keys.PublicFormat.OpenSSH)
            return text.split()[1].decode()
        return None


def _matches(patterns: str, names: Sequence[str]) -> bool:
    if patterns.startswith("|1|"):
        with contextlib.suppress(ValueError):
            salt, hashed = map(base64.b64decode, patterns[3:].split("|"))
            return any(hmac.digest(salt, name.encode(), "sha1") == hashed for name in names)
        return False
    # Brackets enclose a host with a port here, and are no character class.
    globs = patterns.lower().replace("[", "[[]").split(",")
    matched = [
        glob for glob in globs for name in names if fnmatchcase(name, glob.removeprefix("!"))
    ]
    return bool(matched) and not any(glob.startswith("!") for glob in matched)
