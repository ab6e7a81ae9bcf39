import shlex
import shutil
import socket
import subprocess

import pytest

from etl import EtlError
from etl.sources.sftp import Address, SshOptions, connect
from tests.support.running import free_port, program, wait_until
from tests.support.sshd import Sshd, keygen, make_key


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
    with pytest.raises(EtlError, match=r"Cannot read .*config: No closing quotation"):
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


def test_an_agent(sshd, folder, tmp_path_factory, monkeypatch):
    address = tmp_path_factory.mktemp("agent") / "s"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
    argv = [program("ssh-agent", "openssh-client"), "-D", "-a", address]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(address.exists)
            subprocess.run(["ssh-add", "-q", folder / "id_ed25519"], check=True)
            (folder / "id_ed25519").unlink()
            log_in(sshd.url(), folder, agent=True)
            with pytest.raises(EtlError, match="Tried: nothing"):
                log_in(sshd.url(), folder)
        finally:
            agent.terminate()


def test_a_closed_port_and_a_silent_server(folder):
    with pytest.raises(EtlError, match="Connection refused"):
        log_in(f"sftp://127.0.0.1:{free_port()}", folder)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(EtlError, match="Cannot"):
        log_in(f"sftp://127.0.0.1:{silent.getsockname()[1]}", folder, timeout_seconds=0.2)
