"""The task that keeps a JSON API's records in the raw layer."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from etl.core import duck
from etl.core.digests import input_digest
from etl.core.errors import EtlError
from etl.sources import records, urls
from etl.sources.api import custom_fetch, parents
from etl.sources.api.auth import Auth
from etl.sources.api.change_capture import Plan, sync
from etl.sources.api.client import MAX_REPLY_BYTES, Client, Listing, explained
from etl.sources.api.cursor import Since
from etl.sources.api.page_reader import Reader
from etl.sources.api.paging import Paging, Undeclared
from etl.sources.api.replies import Page, Path, as_lines
from etl.sources.http import Query, Refused, Reply
from etl.sources.rate_limit import Limit, RateLimiter
from etl.sources.source import Source

T = TypeVar("T")


class ApiFetch(Source):
    """Reads the records at `address()`, and stores those that have changed or are gone.

    Declare how with the functions of `etl.sources.api`.
    """

    # The path to the list in a reply, such as "data.items". Empty if the reply is the list.
    records: ClassVar[str] = ""
    # How to ask for the next page, such as `api.next_link("next")`.
    paging: ClassVar[Paging] = Undeclared()
    # With none, each run reads everything.
    cursor: ClassVar[Since | None] = None
    # The path to the number of records on all pages. A read that finds fewer fails.
    total: ClassVar[Path | None] = None
    # A field that is set, and not to false or 0, in a record that stands for a deletion.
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
        """What to send for those of `paging` and `cursor`, such as one `$filter` for both."""
        return parameters

    def check_reply(self, reply: Reply) -> None:
        """Sees each reply first. Raise api.Stale or api.Transient to ask again, or EtlError."""

    def parent(self) -> "ApiFetch | None":
        """Ask once for each record of this fetch. In the address, `{id}` stands for its field."""
        return None

    def requires(self) -> Any:
        return self.parent() or []

    def request(self) -> object:
        """A change makes the next read a complete one."""
        asked = [self._address(), self.body(), self.records, self._declared_key(), self.tombstone]
        cursor = self.cursor and [self.cursor.field, self.cursor.parameter, self.cursor.unit]
        return input_digest([*asked, cursor, self.paging])

    def fetch(self) -> None:
        self._require_sound_declaration()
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
        self.record(**sync(self, plan))

    def probe(self) -> str:
        self._require_sound_declaration()
        if (page := self._first_page()) is None:
            return "its parent has no record to ask about"
        return f"{urls.masked(self._address())} has {len(page.records):,} records on its first page"

    # For a fetch() that decides for itself what to read and how to store it

    def get(
        self,
        url: str,
        query: Query | None = None,
        *,
        parse: Callable[[Reply], T],
        is_probe: bool = False,
    ) -> T:
        """As `Http.get()`, with the task's login. A probe stays out of the rate limit's count."""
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
        """A SELECT of these fields as text, and of `_row`, from all the pages for `parameters`.

        After a failure, the next run goes on from the last page if it names the same `version` of
        the source. `check` sees each page as `check_reply()` does.
        """
        spool = custom_fetch.spool(
            self.output(), self._address(), version, [self.body(), parameters]
        )
        client, key = self._client(self._limiter(), check), self._declared_key()
        reader = Reader(client, spool, self.paging, key, self.total, self.max_pages, self.progress)
        reader.read([Listing(self._address(), self.body(), parameters)])
        custom_fetch.require_whole(spool, self._address())
        return custom_fetch.as_text(spool, fields, self.scratch)

    def build(self) -> None:
        super().build()
        custom_fetch.discard(self.output())

    def _first_page(self) -> Page | None:
        listing = Listing(self._address(), self.body())
        listings: Iterable[Listing] = [listing]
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
            *(self._address(), self.auth(), self.headers(), self.records, limiter),
            encode=self.encode_parameters,
            inspect=inspect,
            max_bytes=self.max_reply_bytes,
        )

    def _listings(self) -> list[Listing]:
        listing = Listing(self._address(), self.body())
        if not (parent := self.parent()):
            return [listing]
        key = parent._key_fields()
        with duck.connect(self.scratch, shared=True) as db:
            living = parents.living(db, parent.output(), key, parents.named_fields(listing))
        return parents.listings(listing, living, key)

    def _key_fields(self) -> list[str]:
        """A child's key need be unique only within its parent."""
        parent, own = self.parent(), self._declared_key()
        inherited = parent._key_fields() if parent and own else []
        return [*map(parents.field_for, inherited), *own]

    def _require_sound_declaration(self) -> None:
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
