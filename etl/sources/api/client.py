"""Sends an API's requests. Credentials go only to the API's own origin, and are never stored."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote_plus, unquote_plus, urlsplit

import requests

from etl.core.errors import EtlError
from etl.core.masking import SECRET_WORDS, may_be_token
from etl.sources import urls
from etl.sources.api.auth import Auth, basic
from etl.sources.api.paging import Position
from etl.sources.api.replies import Page
from etl.sources.http import MIB, Http, Query, Refused, Reply
from etl.sources.rate_limit import RateLimiter

T = TypeVar("T")

MAX_REPLY_BYTES = 64 * MIB
_TIMEOUT_SECONDS = 60
_SECRET_PARAMETER = re.compile(rf"(?i)(^|api|access|[-_])({SECRET_WORDS}|key)$")
# Other names that end in "key", such as sort_key and project_key, may well hold no secret.
_SURELY_SECRET = re.compile(rf"(?i)({SECRET_WORDS}|(^|(app|auth|subscription)[-_]?)key)$")
# Masking a number, a plain word or a short text would spoil the records that happen to hold it.
_NOT_MASKED = re.compile(r".{0,7}|[a-z]{0,11}|[\d.]*", re.DOTALL)
_REMEDIES = {
    400: "Check the parameters in address(), `paging` and `cursor`.",
    401: "The login is missing, wrong or expired. Check auth().",
    403: "The login is wrong, or may not read this. Check auth().",
    404: "Check address().",
    405: "A task with a body() uses POST, and any other GET.",
}


@dataclass(frozen=True)
class ListRequest:
    """The request for the first page of a list of records. With a `body` it is a POST."""

    url: str
    body: Mapping[str, Any] | None = None
    # Sent with every page, such as the cursor's parameter.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # For a child endpoint: the parent's key, which is added to each record.
    parent: Mapping[str, Any] = field(default_factory=dict)


class Client:
    """Adds the login to each request, renews it when needed, and masks it in replies."""

    def __init__(
        self,
        address: str,
        auth: Auth | None,
        *,
        headers: Mapping[str, str],
        records: str,
        limiter: RateLimiter | None,
        encode: Callable[[Mapping[str, Any]], Mapping[str, Any]],
        inspect: Callable[[Reply], None],
        max_bytes: int,
    ) -> None:
        self._encode, self._inspect, self._max_bytes = encode, inspect, max_bytes
        self._origin = _origin(address)
        user, password = requests.utils.get_auth_from_url(address)
        self._auth = auth or (basic(user, password) if user else Auth())
        self._headers, self._records, self._limiter = headers, records, limiter
        given = parse_qsl(urlsplit(address).query)
        self._secret_query = {name: text for name, text in given if _SECRET_PARAMETER.search(name)}
        self._secret_query |= self._auth.query
        self._has_credentials = bool(auth or user or headers or self._secret_query)
        self._http = self._new_http()

    def page(self, listing: ListRequest, position: Position) -> Page:
        return self._with_login(lambda: self._request_page(listing, position))

    def get(self, url: str, query: Query, parse: Callable[[Reply], T]) -> T:
        """Send a GET for something other than a page of records, such as metadata."""
        if self._has_credentials and _origin(url) != self._origin:
            raise EtlError(f"Credentials go only to {self._origin}, and not to {_origin(url)}.")
        query = {**self._secret_query, **query}
        url, limit = _without_parameters(query, url), self._max_bytes
        return self._with_login(lambda: self._http.get(url, query, parse=parse, limit=limit))

    def without_credentials(self, listing: ListRequest, position: Position) -> Position:
        """Remove credentials from a next link, so that it can be saved. `page()` adds them again.

        Raises if the link leads to another origin, which must not get the credentials.
        """
        if not position.url:
            return position
        # A body may hold credentials too.
        if (self._has_credentials or listing.body) and _origin(position.url) != self._origin:
            raise EtlError(
                f"The next link leads to {_origin(position.url)}, and credentials go only to "
                f"{self._origin}. If both are one service, use that address, or page by "
                "api.token(), api.page_number() or api.offset()."
            )
        return replace(position, url=_without_parameters(self._secret_query, position.url))

    def _with_login(self, ask: Callable[[], T]) -> T:
        """Send a request. Renew the login first if it is due, and once more after a 401."""
        if self._auth.is_due():
            self._renew()
        try:
            return ask()
        except Refused as refusal:
            if refusal.reply.status != 401 or not self._renew():
                raise
        return ask()

    def _renew(self) -> bool:
        if is_renewed := self._auth.renew():
            self._http = self._new_http()
        return is_renewed

    def _new_http(self) -> Http:
        return Http(
            headers={"Accept": "application/json"},
            secrets={**self._headers, **self._auth.headers},
            also_secret=self._secrets(),
            timeout_seconds=_TIMEOUT_SECONDS,
            inspect=self._inspect,
            limiter=self._limiter,
        )

    def _secrets(self) -> list[str]:
        """Return the values to mask in an error page."""
        given = [*self._auth.secrets, *self._secret_query.values()]
        given += [text for name, text in self._headers.items() if _SECRET_PARAMETER.search(name)]
        return [encoded for text in given for encoded in _encodings(text)]

    def _request_page(self, listing: ListRequest, position: Position) -> Page:
        query, body = dict(self._secret_query), copy.deepcopy(listing.body)
        for name, given in self._encode({**listing.parameters, **position.parameters}).items():
            if body is not None and not name.startswith("?"):
                _set_at_path(body, name, given)
            elif not position.url:
                query[name.removeprefix("?")] = given
        url = _without_parameters(query, position.url or listing.url)
        if body is None:
            return self._http.get(url, query, parse=self._parse, limit=self._max_bytes)
        return self._http.post(url, query, json=body, parse=self._parse, limit=self._max_bytes)

    def _parse(self, reply: Reply) -> Page:
        # Some services repeat the key in each record's own address.
        body = reply.body
        for secret, mask in self._masks().items():
            body = body.replace(secret.encode(), mask.encode())
        return Page.of(replace(reply, body=body), self._records)

    def _masks(self) -> dict[str, str]:
        """Map each secret that a page could repeat to the text that is stored instead."""
        named = {**self._secret_query, **self._headers}
        sure = [text.rpartition(" ")[2] for n, text in named.items() if _SURELY_SECRET.search(n)]
        masks = {s: "***" for text in [*self._auth.secrets, *sure] for s in _encodings(text)}
        # The records may hold the same text as data, so it is masked only within an address.
        for name, text in self._secret_query.items():
            if may_be_token(text):
                masks |= {f"{name}={encoded}": f"{name}=***" for encoded in _encodings(text)}
        return masks


def explained(refusal: Refused) -> EtlError:
    """Return the error for a refused request, with a remedy for its status."""
    status = refusal.reply.status
    remedy = "A POST follows no redirect. Use the final address." if status < 400 else ""
    return EtlError(f"{str(refusal).rstrip('.')}. {_REMEDIES.get(status, remedy)}".rstrip())


def _encodings(secret: str) -> list[str]:
    """Return the forms in which a reply may quote a secret: plain, URL-encoded or JSON-escaped."""
    spellings = [secret, quote_plus(secret), secret.replace("/", r"\/")]
    return [] if _NOT_MASKED.fullmatch(secret) else list(dict.fromkeys(spellings))


def _origin(url: str) -> str:
    """Return the scheme, host and port, parsed exactly as `requests` will parse them."""
    try:
        parts = urlsplit(requests.Request("GET", url).prepare().url or "")
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        raise EtlError(
            "An address or a next link is not a valid URL that starts with http:// or https://. "
            "Check the settings, and the path in `paging`."
        ) from None
    return f"{parts.scheme}://{parts.hostname}:{port}"


def _without_parameters(names: Collection[str], url: str) -> str:
    """Remove a URL's login and the named parameters. The others keep their encoding."""
    pairs = filter(None, urlsplit(url).query.split("&"))
    kept = "&".join(pair for pair in pairs if unquote_plus(pair.partition("=")[0]) not in names)
    return urls.without_secrets(url) + (kept and f"?{kept}")


def _set_at_path(body: Any, path: str, given: Any) -> None:
    *outer, name = path.split(".")
    for step in outer:
        body = body.setdefault(step, {})
    body[name] = given
