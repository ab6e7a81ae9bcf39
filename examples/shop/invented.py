"""The shop's sources: an API, a database and a folder. All of their data is invented."""

import contextlib
import os
import random
import sqlite3
from datetime import date, datetime, time, timedelta
from pathlib import Path
from urllib.parse import urlencode

from etl.demo import Request, Response

PRICES = {"kettle": 39.90, "teapot": 24.50, "mug": 7.00, "strainer": 4.25, "caddy": 12.00}
COUNTRIES = ["CH", "DE", "FR", "PT"]
CUSTOMERS = 40
ORDERS_A_DAY = 12
PAGE = 100


class InventedShop:
    """Thirty days of trade, up to the day before `last_day`. `next_day()` adds that one."""

    def __init__(self, folder: Path, last_day: date) -> None:
        self.orders: list[dict] = []
        self._folder, self._last_day, self._rng = folder, last_day, random.Random(1)
        (folder / "stock").mkdir(parents=True)
        opened = datetime.combine(last_day - timedelta(60), time())
        self._execute(
            "CREATE TABLE customers "
            "(id INTEGER PRIMARY KEY, email TEXT, country TEXT, updated_at TIMESTAMP)"
        )
        rows = [
            f"({n}, 'customer{n}@example.com', '{COUNTRIES[n % 4]}', '{opened}')"
            for n in range(1, CUSTOMERS + 1)
        ]
        self._execute(f"INSERT INTO customers VALUES {', '.join(rows)}")
        for days_ago in range(30, 0, -1):
            self._add_orders(last_day - timedelta(days_ago))
        self.orders[99]["items"][0]["sku"] = "ketle"
        self._count_stock(last_day - timedelta(1))

    def next_day(self) -> None:
        """Customer 1 moves, customer 2 leaves, an old order is cancelled, and new ones come."""
        midnight = datetime.combine(self._last_day, time())
        self._execute(
            f"UPDATE customers SET country = 'PT', updated_at = '{midnight}' WHERE id = 1"
        )
        self._execute("DELETE FROM customers WHERE id = 2")
        self.orders[0] |= {"status": "cancelled", "updated_at": f"{midnight.isoformat()}Z"}
        self._add_orders(self._last_day)
        self.orders[-1]["customer_id"] = 1
        self._count_stock(self._last_day)

    def orders_api(self, request: Request) -> Response:
        if request.headers.get("Authorization") != "Bearer invented":
            return Response.json({"error": "wrong token"}, 401)
        since, after = request.query.get("updated_since", ""), int(request.query.get("after", 0))
        found = [o for o in self.orders if o["updated_at"] >= since and o["id"] > after]
        page, link = found[:PAGE], None
        if len(found) > PAGE:
            link = "/orders?" + urlencode({"updated_since": since, "after": page[-1]["id"]})
        return Response.json({"data": page, "next": link})

    def _add_orders(self, day: date) -> None:
        rng = self._rng
        for hour in range(8, 8 + ORDERS_A_DAY):
            at = f"{datetime.combine(day, time(hour, rng.randrange(60))).isoformat()}Z"
            items = [
                {"sku": sku, "quantity": rng.randint(1, 3), "price": PRICES[sku]}
                for sku in rng.sample(list(PRICES), rng.randint(1, 3))
            ]
            self.orders.append(
                {
                    "id": len(self.orders) + 1,
                    "customer_id": rng.randint(1, CUSTOMERS),
                    "status": "paid",
                    "placed_at": at,
                    "updated_at": at,
                    "items": items,
                }
            )

    def _count_stock(self, day: date) -> None:
        lines = [f"{day};{sku};{self._rng.randint(40, 200)}\n" for sku in PRICES]
        path = self._folder / f"stock/stock_{day}.csv"
        path.write_text("Counted on;SKU;Quantity\n" + "".join(lines))
        # FolderFetch skips a file that changed in the last minute, in case it is incomplete.
        an_hour_ago = path.stat().st_mtime - 3600
        os.utime(path, (an_hour_ago, an_hour_ago))

    def _execute(self, statement: str) -> None:
        with contextlib.closing(sqlite3.connect(self._folder / "crm.db")) as database:
            database.executescript(statement)
