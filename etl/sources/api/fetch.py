"""The task that keeps a JSON API's records in the raw layer."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from etl.core import duck
from etl.core.digests import input_digest
from etl.core.errors import EtlError
from etl.core.words import plural
from etl.sources import records, urls
from etl.sources.api import custom_fetch, parents
from etl.sources.api.auth import Auth
from etl.sources.api.change_capture import Plan, capture_changes
from etl.sources.api.client import MAX_REPLY_BYTES, Client, ListRequest, explained
from etl.sources.api.cursor import Since
from etl.sources.api.page_reader import PageReader
from etl.sources.api.paging import Paging, Undeclared
from etl.sources.api.replies import Page, Path, as_lines
from etl.sources.http import Query, Refused, Reply
from etl.sources.rate_limit import Limit, RateLimiter
from etl.sources.source import Source

T = TypeVar("T")


class ApiFetch(Source):
    """Reads the records at `address()`, and stores those that are new, changed or deleted.

    Declare its paging, cursor, login and rate limit with the functions of `etl.sources.api`.
    """

    # The path to the list in a reply, such as "data.items". Empty if the reply is the list.
    records: ClassVar[str] = ""
    # How to ask for the next page, such as `api.next_link("next")`.
    paging: ClassVar[Paging] = Undeclared()
    # Such as `api.since("updated_at", "since")`. Without a cursor, each run reads everything.
    cursor: ClassVar[Since | None] = None
    # The path to the number of records on all pages. A read that finds fewer fails.
    total: ClassVar[Path | None] = None
    # The field that marks a record as deleted, by any value but false or 0.
    tombstone: ClassVar[str | None] = None
    # Such as `api.at_most(100, per=timedelta(minutes=1))`.
    rate_limit: ClassVar[Limit | Sequence[Limit]] = ()
    max_pages: ClassVar[int] = 10_000
    max_reply_bytes: ClassVar[int] = MAX_REPLY_BYTES

    def auth(self) -> Auth | None:
        """The login, such as `api.bearer(token)`."""
        return None

    def headers(self) -> Mapping[str, str]:
        """More headers for each request."""
        return {}

    def body(self) -> Mapping[str, Any] | None:
        """JSON to POST. Paging and the cursor then put their parameters in it."""
        return None

    def encode_parameters(self, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrite the parameters of `paging` and `cursor`, such as into one `$filter`."""
        return parameters

    def check_reply(self, reply: Reply) -> None:
        """Inspect each reply. Raise api.Stale or api.Transient to retry, or EtlError to stop."""

    def parent(self) -> "ApiFetch | None":
        """Send one request for each record of this fetch. `{id}` in the address is its field."""
        return None

    def requires(self) -> Any:
        return self.parent() or []

    def request(self) -> object:
        """A digest of what is asked. When it changes, the next run reads all records."""
        asked = [self._address(), self.body(), self.records, self._declared_key(), self.tombstone]
        cursor = self.cursor and [self.cursor.field, self.cursor.parameter, self.cursor.unit]
        return input_digest([*asked, cursor, self.paging])

    def fetch(self) -> None:
        self._check_declaration()
        plan = Plan(
            client=self._client(self._limiter()),
            listings=self._listings(),
            request=str(self.request()),
            key=self._key_fields(),
            own_key=self._declared_key(),
            paging=self.paging,
            cursor=self.cursor,
            total=self.total,
            tombstone=self.tombstone,
            max_pages=self.max_pages,
        )
        self.record(**capture_changes(self, plan))

    def probe(self) -> str:
        self._check_declaration()
        if (page := self._first_page()) is None:
            return "its parent has no record to ask about"
        count = plural(len(page.records), "record")
        return f"{urls.masked(self._address())} has {count} on its first page"

    # For a task that overrides fetch()

    def get(
        self,
        url: str,
        query: Query | None = None,
        *,
        parse: Callable[[Reply], T],
        is_probe: bool = False,
    ) -> T:
        """Like `Http.get()`, with the task's login. A probe does not count in the rate limit."""
        try:
            return self._client(None if is_probe else self._limiter()).get(url, query or {}, parse)
        except Refused as refusal:
            raise explained(refusal) from None

    def read_records(
        self,
        parameters: Mapping[str, Any],
        fields: Sequence[str],
        *,
        version: object = None,
        check: Callable[[Reply], None] = lambda reply: None,
    ) -> str:
        """Read all pages for `parameters`. Return a SELECT of `fields` as text, and of `_row`.

        After a failure, the next run resumes if it passes the same `version` of the source. `check`
        is called for each page, like `check_reply()`.
        """
        address, body = self._address(), self.body()
        store = custom_fetch.open_store(self.output(), address, version, [body, parameters])
        reader = PageReader(
            client=self._client(self._limiter(), check),
            store=store,
            paging=self.paging,
            identity=self._declared_key(),
            total=self.total,
            max_pages=self.max_pages,
            show_progress=self.progress,
        )
        reader.read([ListRequest(address, body, parameters)])
        custom_fetch.require_complete(store, address)
        return custom_fetch.select_as_text(store, fields, self.scratch)

    def build(self) -> None:
        super().build()
        custom_fetch.discard(self.output())

    def _first_page(self) -> Page | None:
        """Request one page, for `probe()`. None if the parent has no record to ask about."""
        listing = ListRequest(self._address(), self.body())
        listings: Iterable[ListRequest] = [listing]
        if parent := self.parent():
            page = parent._first_page()
            found = map(json.loads, as_lines(page.records).splitlines() if page else ())
            listings = parents.listings(listing, list(found), parent._declared_key())
        for first in listings:
            try:
                return self._client(None).page(first, self.paging.first())
            except Refused as refusal:
                raise explained(refusal) from None
        return None

    def _limiter(self) -> RateLimiter:
        limits = [self.rate_limit] if isinstance(self.rate_limit, Limit) else self.rate_limit
        return RateLimiter(urls.host(self._address()), limits, progress=self.progress)

    def _client(
        self, limiter: RateLimiter | None, check: Callable[[Reply], None] = lambda reply: None
    ) -> Client:
        def inspect(reply: Reply) -> None:
            self.check_reply(reply)
            if reply.status < 300:
                check(reply)

        return Client(
            self._address(),
            self.auth(),
            headers=self.headers(),
            records=self.records,
            limiter=limiter,
            encode=self.encode_parameters,
            inspect=inspect,
            max_bytes=self.max_reply_bytes,
        )

    def _listings(self) -> list[ListRequest]:
        listing = ListRequest(self._address(), self.body())
        if not (parent := self.parent()):
            return [listing]
        key = parent._key_fields()
        with duck.connect(self.scratch, shared=True) as db:
            current = parents.current_records(
                db, parent.output(), key, parents.named_fields(listing)
            )
        return parents.listings(listing, current, key)

    def _key_fields(self) -> list[str]:
        """Return the key. A child's own key is unique only within its parent, so it gets both."""
        parent, own = self.parent(), self._declared_key()
        inherited = parent._key_fields() if parent and own else []
        return [*map(parents.field_for, inherited), *own]

    def _check_declaration(self) -> None:
        family, parent = self.task_family, self.parent()
        if not isinstance(self.paging, Paging) or not isinstance(self.cursor, Since | None):
            raise EtlError(
                f"{family}'s paging and cursor must come from etl.sources.api, as in "
                'paging = api.page_number("page") and cursor = api.since("updated_at", "since").'
            )
        if not isinstance(self.auth(), Auth | None):
            raise EtlError(f"{family}.auth() must return a login such as api.bearer(token).")
        if (self.cursor or self.tombstone) and not self.primary_key:
            raise EtlError(f"{family} has a cursor or a tombstone, and so needs a primary_key.")
        if parent and not (isinstance(parent, ApiFetch) and parent.primary_key):
            raise EtlError(f"{family}.parent() must be an etl.ApiFetch with a primary_key.")
        if parent and self.cursor:
            raise EtlError(
                f"{family} asks for each parent's children as a set, and so can have no cursor."
            )
        if not all(map(records.column_name, self._declared_key())):
            raise EtlError(f"{family}'s primary_key needs a field whose name has a letter.")
