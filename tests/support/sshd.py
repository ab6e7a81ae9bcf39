"""OpenSSH's own server on loopback, with keys and an SSH folder made for it."""

import contextlib
import getpass
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from etl.sources.sftp import SshOptions
from tests.support.relay import Relay
from tests.support.running import free_port, is_listening, program, wait_until


def make_key(path, kind="ed25519", passphrase=""):
    """Write a private key, and return the public one as known_hosts spells it."""
    keygen("-t", kind, "-N", passphrase, "-C", "", "-f", path)
    return Path(f"{path}.pub").read_text().strip()


def keygen(*arguments):
    argv = [program("ssh-keygen", "openssh-client"), "-q", *map(str, arguments)]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


class Sshd:
    """Serves this machine's files to the present user. `client` stands in for ~/.ssh."""

    def __init__(self, folder):
        self.folder, self.client = folder, folder / "client"
        self.client.mkdir(parents=True)
        self.port, self.user = free_port(), getpass.getuser()
        self.name = f"[127.0.0.1]:{self.port}"
        self.host_key = make_key(folder / "host")
        make_key(self.client / "id_ed25519")
        shutil.copy(self.client / "id_ed25519.pub", folder / "authorized_keys")
        (self.client / "known_hosts").write_text(f"{self.name} {self.host_key}\n")
        self.options = SshOptions(folder=self.client, agent=False)

    def url(self, path=""):
        return f"sftp://{self.user}@127.0.0.1:{self.port}{path}"

    def environment(self, section):
        """The variables that make a section's `ssh` table use this server's keys."""
        prefix = f"ETL_{section.upper()}__SSH__"
        return {f"{prefix}FOLDER": str(self.client), f"{prefix}AGENT": "false"}

    @contextlib.contextmanager
    def running(self, *more_config):
        config = [
            *more_config,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {self.folder}/host",
            f"AuthorizedKeysFile {self.folder}/authorized_keys",
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
            "PermitUserRC no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "AllowTcpForwarding no",
            "Subsystem sftp internal-sftp",
            "ForceCommand internal-sftp",
        ]
        (self.folder / "sshd_config").write_text("\n".join(config) + "\n")
        argv = [program("sshd", "openssh-server"), "-D", "-f", self.folder / "sshd_config"]
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        with subprocess.Popen([*argv, "-E", self.folder / "sshd.log"]) as server:
            try:
                wait_until(lambda: is_listening(self.port) or server.poll() is not None)
                assert server.poll() is None, (self.folder / "sshd.log").read_text()
                yield self
            finally:
                server.terminate()


class SshRelay(Relay):
    """A relay to an Sshd, under whose address the clients know its host key."""

    def __init__(self, sshd, **options):
        super().__init__(sshd.port, **options)
        self._user = sshd.user
        with (sshd.client / "known_hosts").open("a") as file:
            file.write(f"[127.0.0.1]:{self.port} {sshd.host_key}\n")

    def url(self, path):
        return f"sftp://{self._user}@127.0.0.1:{self.port}{path}"


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("sshd")).running() as server:
        yield server
