import pytest

from etl.demo.server import Server
from tests.api.service import Shop, pipeline


@pytest.fixture
def service(monkeypatch):
    service = Shop()
    with Server(service) as server:
        service.url, service.requests = server.url, server.requests
        monkeypatch.setenv("SHOP_URL", server.url)
        yield service


@pytest.fixture
def declare(shop, service):
    """The load, given further lines for the fetch's class and for its own."""
    return lambda *fetch, load=(): shop(pipeline(fetch, load)).Load()
