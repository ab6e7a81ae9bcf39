import pytest


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def ssh(sshd, monkeypatch):
    """The sshd, with the settings pointed at its keys."""
    for name, value in sshd.environment("logs").items():
        monkeypatch.setenv(name, value)
    return sshd
