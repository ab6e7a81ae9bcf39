import contextlib
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from etl import EtlError
from etl.sources.sftp import Address, SshOptions, blocks, connect
from tests.support.running import free_port, program, wait_until
from tests.support.sshd import Sshd, SshRelay, keygen, make_key


@pytest.fixture
def folder(sshd, tmp_path):
    """An SSH folder that works, for a test to change."""
    return shutil.copytree(sshd.client, tmp_path / "ssh")


def log_in(url, folder, **options):
    with connect(Address.parse(url), SshOptions(**{"agent": False, **options}, folder=folder)) as c:
        assert "id_ed25519.pub" in c.listdir(str(folder))


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("sftp://web1", Address("web1")),
        ("sftp://me@web1:2222/var/my%20logs", Address("web1", 2222, "me", "/var/my logs")),
        ("sftp://me:p%40ss@web1/~/app?.log", Address("web1", None, "me", "app?.log", "p@ss")),
    ],
)
def test_addresses(url, address):
    assert Address.parse(url) == address
    assert "p@ss" not in f"{address} {address!r}"


@pytest.mark.parametrize("url", ["sftp://", "ftp://web1", "sftp://web1:var/log", "sftp://-x/"])
def test_bad_addresses(url):
    with pytest.raises(EtlError, match="should look like"):
        Address.parse(url)


def test_an_ordinary_known_hosts_works(sshd, folder):
    keygen("-H", "-f", folder / "known_hosts")
    other = make_key(folder / "other")
    clutter = f"# note\n\n@cert-authority *.example.org {other}\n@revoked * {other}\n|1|x bad !\n"
    (folder / "known_hosts").write_text(clutter + (folder / "known_hosts").read_text())
    log_in(sshd.url(), folder)


def test_an_unclosed_quote_in_the_config_gets_a_sentence(sshd, folder):
    (folder / "config").write_text('UserKnownHostsFile "known\n')
    with pytest.raises(EtlError, match=r"Cannot read .*config: config line 1: invalid quotes"):
        log_in(sshd.url(), folder)


def test_wildcards_and_negations(sshd, folder):
    (folder / "known_hosts").write_text(f"web1,[127.0.0.?]:* {sshd.host_key}\n")
    log_in(sshd.url(), folder)
    (folder / "known_hosts").write_text(f"*,!{sshd.name} {sshd.host_key}\n")
    with pytest.raises(EtlError, match="unknown"):
        log_in(sshd.url(), folder)


@pytest.mark.parametrize("fault", ["is unknown", "has changed"])
def test_a_strange_key_gets_its_fingerprint_and_a_remedy_that_works(sshd, folder, fault):
    old = f"{sshd.name} {make_key(folder / 'old')}\n" if fault == "has changed" else ""
    (folder / "known_hosts").write_text(old)
    (folder / "config").write_text("StrictHostKeyChecking no\n")
    with pytest.raises(EtlError, match=fault) as caught:
        log_in(sshd.url(), folder)
    assert keygen("-l", "-f", sshd.folder / "host.pub").split()[1] in str(caught.value)
    subprocess.run(str(caught.value).partition("run:\n")[2], shell=True, check=True)
    log_in(sshd.url(), folder)


def test_a_revoked_key_is_refused(sshd, folder):
    with (folder / "known_hosts").open("a") as file:
        file.write(f"@revoked * {sshd.host_key}\n")
    with pytest.raises(EtlError, match="revoked"):
        log_in(sshd.url(), folder)


@pytest.mark.parametrize(
    ("signer", "terms", "valid"),
    [
        ("trusted", "-h -n 127.0.0.1", True),
        ("stranger", "-h -n 127.0.0.1", False),
        ("trusted", "-h -n web1", False),
        ("trusted", "-h -n 127.0.0.1 -V 20200101:20200102", False),
    ],
)
def test_host_certificates(tmp_path, signer, terms, valid):
    server = Sshd(tmp_path / "server")
    keys = {name: make_key(tmp_path / name) for name in ("trusted", "stranger")}
    keygen("-s", tmp_path / signer, "-I", "host", *shlex.split(terms), server.folder / "host.pub")
    (server.client / "known_hosts").write_text(f"@cert-authority * {keys['trusted']}\n")
    with server.running(f"HostCertificate {server.folder}/host-cert.pub"):
        if valid:
            log_in(server.url(), server.client)
        else:
            with pytest.raises(EtlError, match="unknown"):
                log_in(server.url(), server.client)


def test_the_known_one_of_several_host_keys_is_asked_for(tmp_path):
    server = Sshd(tmp_path / "server")
    (server.client / "known_hosts").write_text(f"{server.name} {make_key(tmp_path / 'r', 'rsa')}")
    with server.running(f"HostKey {tmp_path}/r"):
        log_in(server.url(), server.client)


def test_config_with_an_include_and_a_jump_host(tmp_path):
    server = Sshd(tmp_path / "server")
    (server.client / "id_ed25519").rename(tmp_path / "key")
    (server.client / "hosts.conf").write_text("Host inner\n  ProxyJump gate\n")
    (server.client / "config").write_text(
        f"Include *.conf\nHost inner gate\n  HostName 127.0.0.1\n  Port {server.port}\n"
        f"  User {server.user}\n  IdentityFile {tmp_path}/key\n"
    )
    with server.running("AllowTcpForwarding local", f"PermitOpen 127.0.0.1:{server.port}"):
        log_in("sftp://inner", server.client)
    assert (server.folder / "sshd.log").read_text().count("Accepted publickey") == 2


def test_a_key_with_a_passphrase(sshd, folder):
    keygen("-p", "-a", "1", "-P", "", "-N", "open sesame", "-f", folder / "id_ed25519")
    log_in(sshd.url(), folder, passphrase="open sesame")
    with pytest.raises(EtlError, match=r"needs ssh\.passphrase"):
        log_in(sshd.url(), folder)


@contextlib.contextmanager
def agent_with(key, monkeypatch):
    """An agent that has the key in place of its file. SSH_AUTH_SOCK names it."""
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as short:
        address = Path(short, "s")
        monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
        argv = [program("ssh-agent", "openssh-client"), "-D", "-a", address]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as agent:
            try:
                # The socket's file appears before the agent listens on it.
                add = ["ssh-add", "-q", key]
                wait_until(lambda: subprocess.run(add, check=False).returncode == 0)
                key.unlink()
                yield address
            finally:
                agent.terminate()


def test_an_agent(sshd, folder, monkeypatch):
    with agent_with(folder / "id_ed25519", monkeypatch):
        log_in(sshd.url(), folder, agent=True)
        with pytest.raises(EtlError, match="Tried: nothing"):
            log_in(sshd.url(), folder)


def test_the_config_chooses_the_agent(sshd, folder, monkeypatch):
    with agent_with(folder / "id_ed25519", monkeypatch) as address:
        (folder / "config").write_text("IdentityAgent none\n")
        with pytest.raises(EtlError, match="Tried: nothing"):
            log_in(sshd.url(), folder, agent=True)
        monkeypatch.delenv("SSH_AUTH_SOCK")
        monkeypatch.setenv("MY_AGENT", str(address))
        for named in (address, "$MY_AGENT"):
            (folder / "config").write_text(f"IdentityAgent {named}\n")
            log_in(sshd.url(), folder, agent=True)


@pytest.mark.parametrize("kind", ["rsa", "ed25519"])
def test_user_certificates(tmp_path, monkeypatch, kind):
    server, key = Sshd(tmp_path / "server"), tmp_path / "key"
    make_key(tmp_path / "authority")
    make_key(key, kind)
    keygen("-s", tmp_path / "authority", "-I", "me", "-n", server.user, f"{key}.pub")
    shutil.copy(f"{key}-cert.pub", tmp_path / "issued")
    (server.client / "id_ed25519").unlink()
    config = server.client / "config"
    with server.running(f"TrustedUserCAKeys {tmp_path}/authority.pub"):
        log_in(server.url(), server.client, key_file=key)
        elsewhere = shutil.copy(key, tmp_path / "elsewhere")
        with pytest.raises(EtlError, match="did not let"):
            log_in(server.url(), server.client, key_file=elsewhere)
        config.write_text(f"IdentityFile {elsewhere}\nCertificateFile {tmp_path}/issued\n")
        log_in(server.url(), server.client)
        config.unlink()
        with agent_with(key, monkeypatch):
            # This leaves the certificate alone in the agent, as tools that issue them do.
            subprocess.run(["ssh-add", "-q", "-d", "-k", f"{key}.pub"], check=True)
            log_in(server.url(), server.client, agent=True)


def test_a_config_as_people_write_it(sshd, folder):
    (folder / "id_ed25519").rename(folder / f"key of {sshd.user}")
    (folder / "known_hosts").rename(folder / "my hosts")
    (folder / "config").write_text(
        "\ufeffHost old # Bob's machine\n  Port 1\n  UseKeychain yes\n"
        f"Host Web1\n  HostName 127.0.0.1\n  Port {sshd.port} # not 22\n  User {sshd.user} # me\n"
        f'  IdentityFile "{folder}/key of %r" # new\n  UserKnownHostsFile "{folder}/my hosts"'
    )
    log_in("sftp://Web1", folder)


PROXY = """
import os, select, socket, sys
open("asked", "w").write(" ".join(sys.argv[1:]))
link = socket.create_connection((sys.argv[1], int(sys.argv[2]))).detach()
while data := os.read(source := select.select([0, link], [], [])[0][0], 1 << 16):
    os.write(1 if source == link else link, data)
"""


def test_a_proxy_command(sshd, folder):
    Path("proxy.py").write_text(PROXY)
    (folder / "config").write_text(f"ProxyCommand {sys.executable} proxy.py %h %p %r 100%%\n")
    log_in(sshd.url(), folder)
    assert Path("asked").read_text() == f"127.0.0.1 {sshd.port} {sshd.user} 100%"
    with pytest.raises(EtlError, match=r"cannot go into a ProxyCommand|invalid characters"):
        log_in(f"sftp://two words@127.0.0.1:{sshd.port}", folder)
    (folder / "config").write_text("ProxyCommand false\n")
    with pytest.raises(EtlError, match="Cannot connect"):
        log_in(sshd.url(), folder)


def test_ssh_is_needed_only_to_read_a_config(sshd, folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    log_in(sshd.url(), folder)
    (folder / "config").touch()
    with pytest.raises(EtlError, match="Install openssh-client"):
        log_in(sshd.url(), folder)


def test_a_known_host_without_its_port_counts_unless_there_is_one_with_it(sshd, folder):
    known, other = folder / "known_hosts", make_key(folder / "other")
    known.write_text(f"127.0.0.1 {sshd.host_key}\n")
    log_in(sshd.url(), folder)
    for text, fault in [
        (f"127.0.0.1 {other}", "is unknown"),
        (f"127.0.0.1 {sshd.host_key}\n{sshd.name} {other}", "has changed"),
        (f"127.0.0.1 {sshd.host_key}\n@revoked 127.0.0.1 {sshd.host_key}", "is revoked"),
    ]:
        known.write_text(text)
        with pytest.raises(EtlError, match=fault):
            log_in(sshd.url(), folder)


def test_each_byte_crosses_the_network_once(sshd, monkeypatch):
    monkeypatch.setattr("etl.sources.sftp.prefetch._LARGE_READ", 4096)
    Path("file").write_bytes(data := random.Random(0).randbytes(2_000_000))
    with (
        SshRelay(sshd) as relay,
        connect(Address.parse(relay.url("")), sshd.options) as client,
        client.open(str(Path("file").absolute())) as file,
    ):
        assert b"".join(blocks(file, 0, len(data))) == data
        assert relay.sent < 1.1 * len(data)


def test_a_file_can_be_read_again_after_it_shrank_or_a_reader_stopped(sshd):
    Path("file").write_bytes(data := random.Random(0).randbytes(2_000_000))
    with (
        connect(Address.parse(sshd.url()), sshd.options) as client,
        client.open(str(Path("file").absolute())) as file,
    ):
        assert data.startswith(next(blocks(file, 0, len(data))))
        Path("file").write_bytes(shorter := data[:-300_001:-1])
        assert b"".join(blocks(file, 0, len(data))) == shorter
        assert b"".join(blocks(file, 5, 50)) == shorter[5:50]


def test_a_closed_port_and_a_silent_server(folder):
    with pytest.raises(EtlError, match="Connection refused"):
        log_in(f"sftp://127.0.0.1:{free_port()}", folder)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(EtlError, match="Cannot"):
        log_in(f"sftp://127.0.0.1:{silent.getsockname()[1]}", folder, timeout_seconds=0.2)
