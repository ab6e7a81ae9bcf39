"""Lets in only the browser that has the token.

A browser sends a cookie of 127.0.0.1 to every port, so also to other users' servers. The cookie
is therefore not the token, and opens only what holds no data: Streamlit's own files, and a download
whose address is known. All data and all actions go through the websocket, which needs the token
too. `browser.js` keeps that in local storage, which belongs to one port.
"""

import re
import secrets
from pathlib import Path

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from streamlit.file_util import get_static_dir

# Another site could otherwise reach the server, by pointing a name of its own at this machine.
# The port may be that of an SSH tunnel.
_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_FILES = ("/static/", "/media/", "/favicon.png", "/_stcore/health", "/_stcore/host-config")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    # In another site's frame, a click could be steered onto a button.
    "Content-Security-Policy": "frame-ancestors 'none'",
}
_REFUSAL = """This dashboard needs its token.

Open the address that `etl dashboard` printed when it started. The token is new at each start.
"""
_COOKIE_SECONDS = 365 * 86400


class Gate:
    """An ASGI app that checks each request before it reaches Streamlit."""

    def __init__(self, app: ASGIApp, port: int) -> None:
        self.token = secrets.token_hex(24)
        self._app = app
        self._cookie_name, self._cookie = f"etl-dashboard-{port}", secrets.token_hex(24)
        script = Path(__file__).with_name("browser.js").read_text(encoding="utf-8")
        page = Path(get_static_dir(), "index.html").read_text(encoding="utf-8")
        self._page = page.replace("<head>", f"<head><script>{script}</script>", 1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app if scope["type"] == "lifespan" else self._answer(HTTPConnection(scope))
        await answer(scope, receive, send)

    def _answer(self, request: HTTPConnection) -> ASGIApp:
        host, path = request.headers.get("host", ""), request.scope["path"]
        is_local = (
            _HOST.fullmatch(host) is not None
            and request.headers.get("origin", f"http://{host}") == f"http://{host}"
        )
        has_token = _matches(request.query_params.get("token"), self.token)
        has_cookie = _matches(request.cookies.get(self._cookie_name), self._cookie)
        if request.scope["type"] == "websocket":
            return self._app if is_local and has_token else _close
        # Refuse a wrong token even with the cookie, or the page would store it over the right one.
        is_known = has_token if "token" in request.query_params else has_cookie
        if not (is_local and is_known and request.scope["method"] == "GET"):
            return PlainTextResponse(_REFUSAL, 403, _HEADERS)
        if path.startswith(_FILES):
            return self._app
        # Streamlit in the browser finds the app's root by asking for `/PAGE/_stcore/health`.
        return self._app_page() if path.count("/") == 1 else PlainTextResponse("Not found", 404)

    def _app_page(self) -> Response:
        response = HTMLResponse(self._page, headers=_HEADERS)
        response.set_cookie(self._cookie_name, self._cookie, _COOKIE_SECONDS, httponly=True)
        return response


def _matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(errors="replace"), secret.encode())


async def _close(scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse a websocket, which the client sees as status 403."""
    await send({"type": "websocket.close"})
