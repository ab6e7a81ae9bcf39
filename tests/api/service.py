"""An invented API with every kind of paging, and a pipeline that reads it."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

from etl.demo.server import Response

PIPELINE = """
from etl.sources import api

class Get(etl.ApiFetch):
    records = "data.items"
    primary_key = "id"

    def address(self):
        return os.environ["SHOP_URL"] + "/orders?limit=100"
{fetch}

class Load(etl.LoadTask):
    def requires(self):
        return Get()

    def output(self):
        return self.table("orders")
{load}
"""

PAGINGS = {
    "next_link": 'paging = api.next_link("links.next")',
    "link_header": "paging = api.link_header()",
    "token": 'paging = api.token("meta.token", "after")',
    "page_number": 'paging = api.page_number("page")',
    "offset": 'paging = api.offset("offset")',
    "keyset": 'paging = api.keyset("id", "after")',
}
CURSOR = 'cursor = api.since("updated_at", parameter="since")'


def pipeline(fetch=(), load=()):
    def indented(lines):
        return "".join(f"\n    {line}" for text in lines for line in text.splitlines())

    return PIPELINE.format(fetch=indented(fetch), load=indented(load))


def stamp(**ago):
    return f"{datetime.now(UTC) - timedelta(**ago):%Y-%m-%dT%H:%M:%SZ}"


class Shop:
    """Serves `orders` in pages of at most `cap`, whatever the client asks for."""

    def __init__(self):
        self.orders = {}
        self.cap = 5
        self.order_by = lambda order: order["id"]
        # Sees each request first, and may answer it.
        self.meddle = lambda request: None

    def put(self, number, **fields):
        self.orders[number] = {"id": number, "updated_at": stamp(), **fields}

    def fill(self, count, **fields):
        for number in range(1, count + 1):
            self.put(
                number, **{"amount": number, "updated_at": stamp(days=count - number + 1)} | fields
            )

    def before_request(self, nth, action):
        """Once, ahead of the nth request from now. What it returns is the reply."""
        counted = iter(range(1, 10**6))
        self.meddle = lambda request: action() if next(counted) == nth else None

    def __call__(self, request):
        if isinstance(reply := self.meddle(request), Response):
            return reply
        asked = request.query | json.loads(request.body or "{}").get("variables", {})
        found = sorted(self.orders.values(), key=self.order_by)
        found = [order for order in found if order["updated_at"] >= asked.get("since", "")]
        total, number = len(found), int(asked.get("page", 1))
        found = [order for order in found if order["id"] > int(asked.get("after", 0))]
        start = int(asked.get("offset", (number - 1) * self.cap))
        items, has_more = found[start : start + self.cap], len(found) > start + self.cap
        link = f"{request.path}?{urlencode(request.query | {'page': number + 1})}"
        reply = {
            "data": {"items": items},
            "links": {"next": link} if has_more else {},
            "meta": {"token": items[-1]["id"] if has_more else None, "total": total},
        }
        return Response.json(reply, **({"Link": f'<{link}>; rel="next"'} if has_more else {}))
