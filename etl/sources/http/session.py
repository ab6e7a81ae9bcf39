"""A requests session with etl's rules for credentials and certificate authorities."""

import functools
import ssl
from collections.abc import Mapping
from typing import Any

import requests
import urllib3

from etl.core.version import VERSION


class Session(requests.Session):
    """Sends the `secrets` as headers, and drops them on a redirect to another host.

    requests lets ~/.netrc override the caller's login. This session uses that file only if the
    caller gave no login.
    """

    def __init__(self, headers: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        super().__init__()
        self._secrets = secrets
        self.headers.update({"User-Agent": f"luigi-etl/{VERSION}", **headers, **secrets})
        self.mount("https://", _SystemTrust())

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        if "Authorization" in self.headers:
            request.auth = lambda prepared: prepared
        elif any(login := requests.utils.get_auth_from_url(request.url)):
            request.auth = login
        return super().prepare_request(request)

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):
            for name in ("Authorization", *self._secrets):
                prepared_request.headers.pop(name, None)
        if "Authorization" not in prepared_request.headers:
            super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


class _SystemTrust(requests.adapters.HTTPAdapter):
    """Trusts the system's certificate authorities (and SSL_CERT_FILE), as well as certifi's."""

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        context = urllib3.util.create_urllib3_context()
        context.load_default_certs()
        return context

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        # Otherwise it is the path in REQUESTS_CA_BUNDLE, which replaces all others.
        if verify is True:
            pool["ssl_context"] = self._context
        return host, pool
