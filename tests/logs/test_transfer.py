"""What crosses the network, counted between the client and a real sshd."""

import gzip
import random

import pytest

from etl import EtlError
from etl.logs.collect import rotation
from etl.logs.demo_sftp import serving
from etl.sources import sftp
from tests.logs.support import append, line, load
from tests.support.sshd import SshRelay

# Two logins, a listing and a few probes.
OVERHEAD = 80_000


@pytest.fixture
def relay(ssh):
    with SshRelay(ssh) as relay:
        yield relay


def megabyte(seed):
    """With one error, and hard to compress."""
    dice = random.Random(seed)
    filler = (line(dice.randbytes(470).hex(), "INFO") for _ in range(1000))
    return (line(seed) + "".join(filler)).encode()


def test_only_new_bytes_and_each_archive_once(folder, relay):
    def transferred():
        relay.sent = 0
        load(relay.url(folder))
        return relay.sent

    log = folder / "app.log"
    append(log, megabyte("b"))
    (folder / "app.log.2.gz").write_bytes(gzip.compress(megabyte("a")))
    assert transferred() > 1_400_000
    append(log, megabyte("c"))
    assert 0 < transferred() - len(megabyte("c")) < OVERHEAD

    size = log.stat().st_size
    (folder / "app.log.2.gz").rename(folder / "app.log.3.gz")
    (folder / "app.log.1").write_bytes(log.read_bytes())
    log.write_bytes(b"\0" * size + line("d").encode())
    assert transferred() < OVERHEAD
    assert load(relay.url(folder)) == [*"abcd"]


@pytest.mark.parametrize("stalls", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_broken_download_resumes(folder, relay, monkeypatch, stalls):
    monkeypatch.setenv("ETL_LOGS__SSH__TIMEOUT_SECONDS", "5")
    monkeypatch.setattr(rotation, "BATCH_BYTES", 500_000)
    append(folder / "app.log", megabyte("a") + megabyte("b"))
    relay.limit, relay.stalls = 1_400_000, stalls
    with pytest.raises(EtlError, match=r"The connection to .* broke"):
        load(relay.url(folder))
    relay.sent = 0
    assert load(relay.url(folder)) == ["a", "b"]
    assert relay.sent < 1_200_000


def test_short_replies_and_a_file_that_ends_early(folder, ssh, monkeypatch):
    # OpenSSH answers a request this large only in part.
    monkeypatch.setattr("etl.sources.sftp.prefetch._LARGE_READ", 300_000)
    append(folder / "app.log", data := megabyte("a"))
    with sftp.connect(sftp.Address.parse(ssh.url()), ssh.options) as client:
        with client.open(f"{folder}/app.log") as file:
            assert b"".join(sftp.blocks(file, 7, 9_000_000)) == data[7:]
        assert client.listdir(str(folder)) == ["app.log"]


def test_a_password(folder, tmp_path, monkeypatch):
    append(folder / "app.log", line("a"))
    with serving(folder, "right") as (port, key):
        (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {key}\n")
        monkeypatch.setenv("ETL_LOGS__SSH__KNOWN_HOSTS", "known")
        monkeypatch.setenv("ETL_LOGS__SSH__PASSWORD", "wrong")
        with pytest.raises(EtlError, match=r"did not let me log in\. Tried: the password\."):
            load(f"sftp://me@127.0.0.1:{port}/")
        monkeypatch.setenv("ETL_LOGS__SSH__PASSWORD", "right")
        assert load(f"sftp://me@127.0.0.1:{port}/") == ["a"]


def test_a_download_outlasts_new_session_keys(folder, ssh, monkeypatch):
    monkeypatch.setattr("paramiko.packet.Packetizer.REKEY_BYTES", 3_000_000)
    append(folder / "app.log", megabyte("a") * 20)
    assert load(ssh.url(folder)) == ["a"] * 20
