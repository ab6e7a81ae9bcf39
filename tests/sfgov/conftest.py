import pytest

from etl.demo.server import Server
from tests.sfgov.site import Site


@pytest.fixture(autouse=True)
def site(_own_folder, monkeypatch):
    """A loopback portal with no cases yet, set as `sfgov.url`."""
    site = Site(monkeypatch)
    with Server(site) as server:
        site.url, site.requests = server.url, server.requests
        site.set(url=server.url, pause_seconds=0)
        yield site
