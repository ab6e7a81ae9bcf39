"""The HTTP client, with timeouts, retries and size limits. It never returns part of a body."""

import contextlib
import functools
import io
import json
import ssl
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import requests
import tenacity
import urllib3
from pydantic import Field

from etl.core import run
from etl.core.errors import EtlError
from etl.core.settings import Section
from etl.sources import urls
from etl.sources.http.replies import (
    MIB,
    Progress,
    Refused,
    Reply,
    Stale,
    Transient,
    Unreachable,
    copy_body,
    reply_of,
    start_of_body,
    summary,
)
from etl.sources.http.session import Session
from etl.sources.http.transfer import Transfer
from etl.sources.rate_limit import RateLimiter
from etl.storage import run_notes

T = TypeVar("T")
Query = Mapping[str, str | int | float]

_CONNECT_SECONDS = 3.05
# If a host has never answered, no third attempt starts later than this.
_UNREACHABLE_SECONDS = 10
_LONGEST_WAIT_SECONDS = 120
# Even if over half of a service's replies are stale, only 1 request in 15,000 fails.
_STALE_ATTEMPTS = 16
_RETRIED_STATUSES = {408, 425, 429, 500, 502, 503, 504}


class HttpSettings(Section):
    section: ClassVar[str] = "http"

    attempts: int = Field(5, ge=1, le=20)
    backoff_seconds: float = Field(0.5, ge=0)
    timeout_seconds: float | None = Field(None, gt=0)


class Http:
    """An HTTP client for one service.

    `secrets` are headers that are not sent on a redirect to another host. Their values, and those
    in `also_secret`, are masked in error pages.

    Before each attempt, the client calls `before` and waits for the `limiter`. It passes each reply
    to `inspect`, which may raise Transient or Stale to retry, or EtlError to stop.
    """

    def __init__(
        self,
        *,
        secrets: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        also_secret: Iterable[str] = (),
        timeout_seconds: float = 12,
        inspect: Callable[[Reply], None] = lambda reply: None,
        before: Callable[[], None] = lambda: None,
        limiter: RateLimiter | None = None,
    ) -> None:
        self._settings = HttpSettings.load()
        self._timeout = (_CONNECT_SECONDS, self._settings.timeout_seconds or timeout_seconds)
        self._inspect = inspect
        self._before = before
        self._limiter = limiter
        self._session = Session(headers or {}, secrets or {})
        self._secrets = [*(secrets or {}).values(), *also_secret]
        self._answered: set[str] = set()

    def get(
        self,
        url: str,
        query: Query | None = None,
        *,
        parse: Callable[[Reply], T],
        limit: int = 64 * MIB,
    ) -> T:
        """Return `parse(reply)`. If `parse` raises ValueError, the request is sent again."""
        return self._read(url, query, parse, limit)

    def post(
        self,
        url: str,
        query: Query | None = None,
        *,
        json: object = None,
        form: Mapping[str, str] | None = None,
        parse: Callable[[Reply], T],
        limit: int = 64 * MIB,
    ) -> T:
        """Like `get()`, with a body. It is retried too, so the request must change nothing.

        It follows no redirect, which would drop the body or take it to another host.
        """
        post = {"method": "POST", "json": json, "data": form, "allow_redirects": False}
        return self._read(url, query, parse, limit, **post)

    def _read(
        self, url: str, query: Query | None, parse: Callable[[Reply], T], limit: int, **options: Any
    ) -> T:
        def attempt() -> T:
            body = io.BytesIO()
            with self._open(url, query, {}, **options) as response:
                copy_body(response, body, limit)
            reply = reply_of(response, body.getvalue())
            self._inspect(reply)
            try:
                return parse(reply)
            except (ValueError, RecursionError):
                raise Transient(f"{summary(reply)}, which is cut off or malformed") from None

        # A stale reply does not mean overload, so it has its own attempts and no backoff.
        for _ in range(_STALE_ATTEMPTS - 1):
            with contextlib.suppress(Stale):
                return self._retrying(url, attempt)
        return self._retrying(url, attempt)

    def json(self, url: str, query: Query | None = None, *, limit: int = 64 * MIB) -> Any:
        return self.get(url, query, parse=lambda reply: json.loads(reply.body), limit=limit)

    def peek(self, url: str) -> Reply:
        """Return the first bytes of a file, to check that it exists and is of the right kind."""

        def attempt() -> Reply:
            with self._open(url, None, {"Range": "bytes=0-1023"}) as response:
                return reply_of(response, start_of_body(response))

        return self._retrying(url, attempt)

    def download(
        self,
        url: str,
        path: Path,
        *,
        partial: Path | None = None,
        known: Mapping[str, Any] | None = None,
        limit: int = 4096 * MIB,
        progress: Progress | None = None,
    ) -> dict[str, str]:
        """Stream a file to `path`, which appears only once it is complete.

        Returns the file's validators, such as its ETag. Pass them as `known` next time, and an
        unchanged file is not downloaded. If `partial` is given, an unfinished download is kept
        there, and a later call resumes it.
        """
        transfer = Transfer(url, partial or path.with_name(f"{path.name}.part"), limit, progress)

        def attempt() -> dict[str, str]:
            return transfer.attempt(functools.partial(self._open, url, None), path, known or {})

        with transfer.cleaning_up(keep_unfinished=partial is not None):
            return self._retrying(url, attempt)

    def _open(
        self, url: str, query: Query | None, headers: Mapping[str, str], **options: Any
    ) -> requests.Response:
        """Send one request, and return the response with its body unread. Raises on an error."""
        self._before()
        turn = self._limiter.call(free_on=Unreachable) if self._limiter else None
        with turn or contextlib.nullcontext():
            response = self._send(url, params=query, headers=headers, **options)
        self._note_answer(url)
        status = response.status_code
        if status < 300 or status == 304 or (status == 416 and "Range" in headers):
            return response
        with response:
            # An error page may quote the request.
            body = urls.scrubbed(start_of_body(response), response.url, self._secrets)
            reply = reply_of(response, body)
        self._inspect(reply)
        if status == 429 and self._limiter and 0 < _retry_after(reply) <= _LONGEST_WAIT_SECONDS:
            self._limiter.pause(_retry_after(reply))
        if status in _RETRIED_STATUSES:
            raise Transient(summary(reply), _retry_after(reply))
        raise Refused(reply)

    def _send(self, url: str, method: str = "GET", **options: Any) -> requests.Response:
        try:
            return self._session.request(method, url, timeout=self._timeout, stream=True, **options)
        except requests.ReadTimeout as error:
            if self._has_answered(url):
                # The host is there, and a slow query is often quicker the second time.
                raise Transient(f"{urls.masked(url)} did not answer in time") from None
            raise _explained(error, url) from None
        except (OSError, ValueError) as error:
            raise _explained(error, url) from None

    def _note_answer(self, url: str) -> None:
        self._answered.add(host := urls.host(url))
        key = f"answered {host}"
        run.current().once(key, lambda: run_notes.record(key, [host]))

    def _has_answered(self, url: str) -> bool:
        """Whether the host has answered this client, or any other in any process of the run."""
        host = urls.host(url)
        return host in self._answered or bool(run_notes.recall(f"answered {host}"))

    def _retrying(self, url: str, attempt: Callable[[], T]) -> T:
        # A backfill of 120 months should not wait 120 times for a host that is down.
        down = f"unreachable {urls.host(url)}"
        if (earlier := run_notes.recall(down)) and not self._has_answered(url):
            raise Unreachable(earlier[0])
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Transient),
            wait=self._backoff_seconds,
            stop=lambda state: self._should_stop(state, url),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Unreachable as error:
            message = f"{error}. Check the address and the network; `make demo` works offline."
            run_notes.record(down, [message])
            raise Unreachable(message) from None
        except Transient as error:
            when = f"in {error.wait:.0f} s, as it asks" if error.wait else "later"
            raise Transient(f"{error}. Try again {when}.", error.wait) from None

    def _backoff_seconds(self, state: tenacity.RetryCallState) -> float:
        backoff = min(self._settings.backoff_seconds * 2.0 ** (state.attempt_number - 1), 30)
        return max(backoff, _last_error(state).wait)

    def _should_stop(self, state: tenacity.RetryCallState, url: str) -> bool:
        next_start = (state.seconds_since_start or 0) + self._backoff_seconds(state)
        is_overdue = state.attempt_number >= 2 and next_start > _UNREACHABLE_SECONDS
        return (
            state.attempt_number >= self._settings.attempts
            or _last_error(state).wait > _LONGEST_WAIT_SECONDS
            or (is_overdue and not self._has_answered(url))
        )


def _explained(error: Exception, url: str) -> EtlError:
    """Return the error for a request with no reply. The library's own text may hold secrets."""
    host, cause = urls.host(url), _root_cause(error)
    reason = getattr(cause, "strerror", None) or str(cause)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return EtlError(
            f"The certificate of {host} is not trusted: {cause.verify_message.rstrip('.')}. "
            "If a private authority signed it, add that to the system's authorities, or name "
            "its PEM file in REQUESTS_CA_BUNDLE."
        )
    if isinstance(error, requests.exceptions.SSLError):
        return Unreachable(f"No secure connection to {host}: {reason}")
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return Unreachable(f"Cannot reach {host}: {reason}")
    if isinstance(error, requests.exceptions.InvalidSchema | requests.exceptions.MissingSchema):
        return EtlError("An address does not start with http:// or https://. Check the settings.")
    if isinstance(error, requests.exceptions.InvalidURL) or type(error) is ValueError:
        # What looks like its host and port may be the start of a login.
        return EtlError(
            "An address in the settings is not a valid URL. "
            "In a password, write / as %2F, ? as %3F and # as %23."
        )
    if type(error) is OSError:
        return EtlError(f"{error}. Check REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE.")
    return EtlError(f"Cannot ask {host}: {type(error).__name__}. Check its settings.")


def _retry_after(reply: Reply) -> float:
    try:
        return urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0


def _last_error(state: tenacity.RetryCallState) -> Transient:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, Transient)
    return error


def _root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
