"""A loopback HTTP server around one function, for the demo and the tests."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl, urlsplit

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes = b""


@dataclass(frozen=True)
class Response:
    body: bytes = b""
    status: int = 200
    # A Content-Length above the body's length makes a cut-off reply.
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, value: object, status: int = 200, **headers: str) -> Self:
        return cls(
            json.dumps(value).encode(), status, {"Content-Type": "application/json", **headers}
        )


Service = Callable[[Request], Response]


class Server(ThreadingHTTPServer):
    """Serves while it is open as a context manager, and lists the `requests` that it got."""

    def __init__(self, service: Service, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.service = service
        self.requests: list[Request] = []
        self.port = self.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        self.server.requests.append(request)
        response = self.server.service(request)
        # A client that was killed has stopped listening.
        with contextlib.suppress(ConnectionError):
            self.send_response(response.status)
            for name, value in {"Content-Length": len(response.body), **response.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(response.body)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


def on_usual_port(memo: Path, listen: Callable[[int], T], port_of: Callable[[T], int]) -> T:
    """Listen on the port that the file `memo` records, or else on a free one, and record that.

    A source at a new address would be fetched again.
    """
    try:
        server = listen(int(memo.read_text()))
    except (OSError, ValueError):
        server = listen(0)
    memo.write_text(str(port_of(server)))
    return server


@contextlib.contextmanager
def serving(service: Service, folder: Path) -> Iterator[str]:
    """Serve a demo's service, whose files are in `folder`, and yield its URL."""
    server = on_usual_port(folder / "port", lambda port: Server(service, port), lambda s: s.port)
    with server:
        yield server.url
