"""A client for one dataset on a Socrata portal, through SODA 2.1."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import etl
from etl.sfgov.settings import SfgovSettings
from etl.sources import urls
from etl.sources.http import MIB, Reply, Transient, without_secrets
from etl.sources.rate_limit import Limit, RateLimiter

T = TypeVar("T")

ROW_ID = ":id"
UPDATED_AT = ":updated_at"
EVERYTHING = ":*, *"
MAX_PAGE_BYTES = 256 * MIB
# For one request. Over half of a portal's replies can be stale, and then 1 in 15,000 runs out.
STALE_ATTEMPTS = 16


@dataclass(frozen=True)
class Version:
    """The version of the dataset that a reply is from."""

    # In epoch seconds, if the reply says.
    modified_at: int | None = None
    # Whether the portal marks the reply as coming from a replica that lags behind.
    is_stale: bool = False

    def is_before(self, modified_at: int | None) -> bool:
        return bool(self.modified_at and modified_at and self.modified_at < modified_at)


class Changed(Exception):
    """The portal no longer serves the version that an extract began with."""

    def __init__(self, served: Version | None = None) -> None:
        super().__init__()
        self.served = served


class _OtherVersion(Exception):
    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self.reply, self.version = reply, _version_of(reply)


@dataclass(frozen=True)
class Description:
    """One version of a dataset. Types are as the portal spells them."""

    types: dict[str, str]
    labels: dict[str, str]
    key: list[str]
    # In epoch seconds, by the metadata.
    rows_updated_at: int | None
    # By the replies that carry rows.
    served: Version = field(default_factory=Version)

    @property
    def version(self) -> list[int | None]:
        return [self.rows_updated_at, self.served.modified_at]


class Portal:
    def __init__(self, name: str, settings: SfgovSettings, *, is_probe: bool = False) -> None:
        self._name = name
        self._settings = settings
        self.dataset_id = settings.dataset(name).id
        self.url, token = settings.portal_of(name)
        # Datasets that share a portal share its pause.
        pause = [Limit(1, settings.pause_seconds)] if settings.pause_seconds else []
        self._http = etl.Http(
            secrets={"X-App-Token": token.get_secret_value().strip()} if token else {},
            timeout_seconds=60,
            inspect=self._inspect,
            limiter=None if is_probe else RateLimiter(urls.host(self.url), pause),
        )

    def __str__(self) -> str:
        return without_secrets(self.url)

    def metadata(self) -> Description:
        return self._get(f"api/views/{self.dataset_id}.json", {}, _read_metadata)

    def describe(self, not_before: int | None = None, seen: Version | None = None) -> Description:
        """The metadata, completed by the headers of a one-row page, which may be fresher.

        It is of a stale version only if no fresh reply comes, or if that is what the last attempt
        to read the dataset had `seen` in the end.
        """
        known, seen = self.metadata(), seen or Version()
        not_before = max(not_before or 0, seen.modified_at or 0)

        def is_wanted(version: Version) -> bool:
            return seen.is_stale or not (version.is_stale or version.is_before(not_before))

        def read(reply: Reply) -> Description:
            names, kinds = (
                json.loads(reply.headers.get(f"X-SODA2-{h}", "[]")) for h in ("Fields", "Types")
            )
            listed = {n: k for n, k in zip(names, kinds, strict=False) if not n.startswith(":")}
            types = known.types | {n: k for n, k in listed.items() if n not in known.types}
            served = seen if seen.is_stale else _version_of(reply)
            return replace(known, types=types, served=served)

        try:
            return self._rows(
                {"$select": EVERYTHING, "$order": ROW_ID, "$limit": 1}, is_wanted, read
            )
        except _OtherVersion as last:
            if last.version.is_stale:
                return read(last.reply)
            raise etl.EtlError(
                f"{last.reply.url} answers from an older version than it did before. Try again "
                "later. If the publisher went back to it, set ETL_FORCE=FetchDataset for one run."
            ) from None

    def page(
        self,
        of: Description,
        select: str,
        conditions: Sequence[str],
        after: str | None,
        read: Callable[[bytes], T],
    ) -> T:
        """The rows that follow the row id `after`. `read` raises ValueError to ask again."""

        def is_wanted(version: Version) -> bool:
            if version.is_stale or of.served.is_stale:
                return version == of.served
            if of.served.is_before(version.modified_at):
                raise Changed(version)
            return not version.is_before(of.served.modified_at)

        def checked(reply: Reply) -> T:
            body = reply.body.strip()
            if not (body.startswith(b"[") and body.endswith(b"]")):
                raise ValueError("not a whole array")
            return read(body)

        query: dict[str, str | int] = {
            "$select": select,
            "$order": ROW_ID,
            "$limit": self._settings.page_rows,
        }
        if where := [*conditions, *([f"{ROW_ID} > {literal(after)}"] if after else [])]:
            query["$where"] = " AND ".join(where)
        try:
            return self._rows(query, is_wanted, checked)
        except _OtherVersion as last:
            if last.version.is_stale or of.served.is_stale:
                raise Changed(last.version) from None
            raise etl.EtlError(
                f"{last.reply.url} answers from an older version of the dataset. Try again later."
            ) from None

    def confirm(self, description: Description) -> None:
        """Where pages do not say which version they are from, the metadata has to."""
        if not description.served.modified_at and self.metadata().version != description.version:
            raise Changed

    def _rows(
        self,
        query: Mapping[str, str | int],
        is_wanted: Callable[[Version], bool],
        read: Callable[[Reply], T],
    ) -> T:
        """Replies from another version are common, so they have attempts of their own."""

        def if_wanted(reply: Reply) -> T:
            if not is_wanted(_version_of(reply)):
                raise _OtherVersion(reply)
            return read(reply)

        path = f"resource/{self.dataset_id}.json"
        for _ in range(STALE_ATTEMPTS - 1):
            with contextlib.suppress(_OtherVersion):
                return self._get(path, query, if_wanted)
        return self._get(path, query, if_wanted)

    def _get(self, path: str, query: Mapping[str, str | int], read: Callable[[Reply], T]) -> T:
        return self._http.get(f"{self.url}/{path}", query, parse=read, limit=MAX_PAGE_BYTES)

    def _inspect(self, reply: Reply) -> None:
        request_id = reply.headers.get("X-Socrata-RequestId")
        etl.log.debug("%s answered %s to request %s", reply.url, reply.status, request_id)
        setting = f"sfgov.datasets.{self._name}"
        patience = 5 * self._settings.pause_seconds
        if reply.status == 202:
            raise Transient(f"{reply.url} is still preparing its answer", patience)
        if reply.status == 429 and "Retry-After" not in reply.headers:
            raise Transient(f"{reply.url} throttles us (429); sfgov.token may help", patience)
        remedies = {
            400: f"Check the key, cursor and window of {setting}.",
            401: "The dataset is not public.",
            403: "The token is wrong, or the dataset is not public. Check sfgov.token.",
            404: f"There is no dataset {self.dataset_id} there. Check {setting}.id and the url.",
        }
        if reply.status in remedies:
            raise etl.EtlError(
                f"{reply.url} answered {reply.status}{_complaint(reply)}. {remedies[reply.status]}"
            )


def probes() -> dict[str, Callable[[], str]]:
    """For `etl doctor`: each dataset's metadata."""
    settings = SfgovSettings.load()

    def probe(name: str) -> str:
        columns = Portal(name, settings, is_probe=True).metadata().types
        return f"{settings.dataset(name).id} has {len(columns)} columns"

    return {f"Socrata ({name})": functools.partial(probe, name) for name in settings.enabled()}


def literal(value: str | datetime) -> str:
    """A SoQL literal. Times go without a zone, which system fields read as UTC."""
    text = value if isinstance(value, str) else value.isoformat(timespec="milliseconds")
    return "'" + text.replace("'", "''") + "'"


def _read_metadata(reply: Reply) -> Description:
    try:
        view: dict[str, Any] = json.loads(reply.body)
        columns = [c for c in view.get("columns", []) if not c["fieldName"].startswith(":")]
        declared = view.get("rowIdentifierColumnId")
        description = Description(
            types={c["fieldName"]: c["dataTypeName"] for c in columns},
            labels={c["fieldName"]: c.get("name", "") for c in columns},
            key=[c["fieldName"] for c in columns if declared and c.get("id") == declared],
            rows_updated_at=int(view.get("rowsUpdatedAt") or 0) or None,
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("not a dataset's metadata") from error
    if not columns:
        raise etl.EtlError(f"{reply.url} lists no columns. Is it a map, a chart or a file?")
    return description


def _version_of(reply: Reply) -> Version:
    is_stale = reply.headers.get("X-SODA2-Data-Out-Of-Date", "").lower() == "true"
    # "Truth" is the primary copy, whichever replica answers.
    text = reply.headers.get("X-SODA2-Truth-Last-Modified")
    if is_stale:
        text = reply.headers.get("X-SODA2-Secondary-Last-Modified", text)
    return Version(int(parsedate_to_datetime(text).timestamp()) if text else None, is_stale)


def _complaint(reply: Reply) -> str:
    try:
        return f": {str(json.loads(reply.body)['message'])[:200].rstrip('.')}"
    except (ValueError, KeyError, TypeError):
        return ""
