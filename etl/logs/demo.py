"""A week of an invented shop's logs, in four layouts, served over SFTP."""

import base64
import contextlib
import csv
import gzip
import json
import random
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from etl.logs import DayErrors
from etl.logs.report import daily

ORDER = 4

DAYS = 7
# A name that can never be a real host's. The demo's own ssh config leads it to loopback.
_HOST = "shop.invalid"
_PASSWORD = "invented"

Writer = Callable[[random.Random, datetime, bool], str]


@contextlib.contextmanager
def serve(folder: Path) -> Iterator[dict[str, object]]:
    from etl.logs.demo_sftp import serving

    root, ssh = folder / "server", folder / "ssh"
    if not root.exists():
        write_logs(folder / "draft/var/log/shop", datetime.now(UTC).date() - timedelta(1))
        (folder / "draft").rename(root)
    ssh.mkdir(exist_ok=True)
    with serving(root, _PASSWORD) as (port, host_key):
        (ssh / "config").write_text(f"Host {_HOST}\n  HostName 127.0.0.1\n  Port {port}\n")
        (ssh / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}\n")
        yield {
            "source": f"sftp://monitor@{_HOST}/var/log/shop",
            "ssh": {"folder": str(ssh), "password": _PASSWORD, "agent": False},
        }


def results() -> str:
    day = date.fromisoformat(max(daily.reported_days()))
    report = DayErrors(day).output()["stats"]
    with report.open() as file:
        rows = list(csv.DictReader(file))
    lines = [f"{row['occurrence']:>6} x {row['error'][:80]}" for row in rows[:5]]
    return "\n".join([f"The most frequent errors of {day} (invented), from {report}:", *lines])


def write_logs(folder: Path, last_day: date) -> None:
    """Each log is rotated daily, and compressed a day later, as logrotate would."""
    folder.mkdir(parents=True, exist_ok=True)
    writers: dict[str, Writer] = {
        "checkout.log": _checkout,
        "gateway.log": _gateway,
        "storefront.log": _storefront,
        "search.json": _search,
    }
    for name, writer in writers.items():
        for age in range(DAYS):
            dice = random.Random(f"{name} {age}")
            midnight = datetime.combine(last_day - timedelta(age), time())
            # The payment provider had an outage two days ago.
            outage = age == 2 and name in ("checkout.log", "gateway.log")
            moments = [(dice.triangular(0, 24, 15), dice.random() < 0.025) for _ in range(300)]
            if outage:
                moments += [(dice.uniform(14.1, 14.9), True) for _ in range(30)]
            text = "".join(
                writer(dice, midnight + timedelta(hours=hour), failed) + "\n"
                for hour, failed in sorted(moments)
            ).encode()
            if age > 1:
                (folder / f"{name}.{age}.gz").write_bytes(gzip.compress(text, mtime=0))
            else:
                (folder / (f"{name}.1" if age else name)).write_bytes(text)


def _checkout(dice: random.Random, at: datetime, failed: bool) -> str:
    """Spring Boot."""
    start = f"{at.isoformat(timespec='milliseconds')}Z {'ERROR' if failed else ' INFO'} 4127 --- "
    start += f"[checkout] [http-nio-8080-exec-{dice.randint(1, 9)}] c.shop.orders.OrderService : "
    order = dice.randint(410_000, 499_999)
    if not failed:
        return f"{start}Order {order} placed"
    message, exception = dice.choices(
        [
            (
                f"Payment for order {order} failed",
                "java.net.SocketTimeoutException: Read timed out",
            ),
            (
                f"Could not reserve stock for order {order}",
                "org.postgresql.util.PSQLException: ERROR: deadlock detected",
            ),
            (f"Order {order} has no delivery address", "java.lang.NullPointerException"),
        ],
        [7, 2, 1],
    )[0]
    return (
        f"{start}{message}\n\n{exception}\n"
        "\tat com.shop.orders.OrderService.place(OrderService.java:88)\n"
        "\tat com.shop.orders.OrderController.submit(OrderController.java:41)"
    )


def _gateway(dice: random.Random, at: datetime, failed: bool) -> str:
    """A SOAP gateway, which logs session ids."""
    session = base64.b64encode(dice.randbytes(20)).decode()
    start = f"[[]] {at:%d %b %Y/%H:%M:%S},{at.microsecond // 1000:03} "
    start += f"{'ERROR' if failed else 'INFO'} SessionId : {session} [gateway] soap.Client - "
    if not failed:
        return f"{start}Answered in {dice.randint(40, 900)} ms"
    if dice.random() < 0.2:
        return f"{start}Error : Certificate of carrier-{dice.randint(1, 3)} is not trusted"
    service = dice.choice(["AuthoriseCard", "QuoteShipping"])
    return f"{start}service Exception {service} : java.net.ConnectException: Connection refused"


def _storefront(dice: random.Random, at: datetime, failed: bool) -> str:
    """Python's logging."""
    start, product = f"{at:%F %T},{at.microsecond // 1000:03}", dice.randint(100, 999)
    if not failed:
        return f'{start} - INFO - shop.access - "GET /products/{product} HTTP/1.1" 200'
    message, exception = dice.choices(
        [
            (f"Internal Server Error: /products/{product}", "KeyError: 'price'"),
            (f"Thumbnail {product}.webp could not be made", "OSError: image file is truncated"),
        ],
        [3, 1],
    )[0]
    return (
        f"{start} - ERROR - shop.views - {message}\nTraceback (most recent call last):\n"
        f'  File "/srv/shop/views.py", line 57, in product\n    return render(item)\n{exception}'
    )


def _search(dice: random.Random, at: datetime, failed: bool) -> str:
    """JSON lines, with ECS's names."""
    message = f"Shard {dice.randint(0, 4)} at 192.0.2.{dice.randint(10, 14)}:9300 "
    failed = failed and dice.random() < 0.4
    record = {
        "@timestamp": f"{at.isoformat(timespec='milliseconds')}Z",
        "log.level": "error" if failed else "info",
        "message": message + ("did not answer" if failed else "answered"),
        "service.name": "search",
        "log.logger": "search.cluster",
    }
    return json.dumps(record)
