import shutil
import sys
from pathlib import Path

import pytest

from etl.demo.server import Response, Server
from tests.support.running import REPOSITORY, command


class Shop:
    """The source of the pipeline `orders`."""

    def __init__(self):
        self.rows = 30
        self.is_down = False

    def __call__(self, request):
        if self.is_down:
            return Response(b"Back soon", 503)
        lines = [f"{n},2026-01-05,Mug,{n or -1}.50\n" for n in range(self.rows)]
        return Response("".join(["id,day,item,amount\n", *lines]).encode())


@pytest.fixture
def shop(monkeypatch):
    """A user's own pipeline, in the working directory, with its source on loopback."""
    command("etl", "new", "orders")
    # With a staged file between the fetch and the load, there is more to operate.
    shutil.copytree(REPOSITORY / "tests/whole/released/orders", "orders", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    with Server(source := Shop()) as server:
        source.requests = server.requests
        monkeypatch.setenv("ETL_ORDERS__SOURCE", f"{server.url}/orders.csv")
        yield source
    if module := sys.modules.pop("orders", None):
        for name in ("FetchOrders", "StageOrders", "LoadOrders"):
            getattr(module, name)._visible_in_registry = False
