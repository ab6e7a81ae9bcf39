import socket

import pytest

from etl.demo import Server
from etl.taxi.demo import Host


@pytest.fixture(autouse=True)
def _no_host(_own_folder, monkeypatch):
    """Until a test starts a host, TLC's address is a closed port."""
    monkeypatch.setenv("ETL_HTTP__ATTEMPTS", "2")
    # The port stays bound, so that a server of a test in another process cannot take it.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ETL_TAXI__URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def tlc(_no_host, tmp_path, monkeypatch):
    """A server of small invented months. `host.folder` has its files; `service` can be swapped."""
    host = Host(tmp_path / "tlc", trips=2000)
    host.folder.mkdir()
    with Server(host) as server:
        server.host = host
        monkeypatch.setenv("ETL_TAXI__URL", server.url)
        yield server
