"""Runs the shop offline, on two days of invented data. It starts afresh each time."""

import os
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from invented import InventedShop

from etl.demo import Server

HERE = Path(__file__).parent
SOURCES = HERE / "data/invented"


def main() -> None:
    if SOURCES.exists():
        shutil.rmtree(SOURCES.parent)
    shop = InventedShop(SOURCES, datetime.now(UTC).date() - timedelta(1))
    # Drop the user's own ETL_ variables, so that the demo cannot reach real data.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("ETL_")}

    def step(story: str, *arguments: str) -> None:
        print(f"\n# {story}\n$ etl {shlex.join(arguments)}", flush=True)
        command = [sys.executable, "-m", "etl.cli", *arguments]
        code = subprocess.run(command, cwd=HERE, env=variables).returncode
        if code:
            sys.exit(code)

    with Server(shop.orders_api) as server:
        variables |= {"ETL_SHOP__ORDERS_URL": server.url, "no_proxy": "127.0.0.1"}
        step("The first run loads a month of invented trade.", "run", "shop")
        shop.next_day()
        step("A day later, only the changes are fetched and loaded.", "run", "shop")
        step("With no change, nothing is built.", "run", "shop")
    step(
        "Customer 1 has moved, and customer 2 has left. Their past sales keep their countries.",
        "sql",
        "SELECT id, country, valid_from, valid_to FROM customers WHERE id <= 2 ORDER BY 1, 3",
    )
    step("A line with a mistyped product was set aside.", "sql", "--quarantine")
    step("This is in examples/shop/data/reorders.xlsx too.", "sql", "FROM reorders ORDER BY sku")


if __name__ == "__main__":
    main()
