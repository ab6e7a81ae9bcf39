"""The client for a Socrata portal, through its API, SODA 2.1."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

import etl
from etl.sfgov.settings import SfgovSettings
from etl.sources import api

ROW_ID = ":id"
UPDATED_AT = ":updated_at"
EVERYTHING = ":*, *"


@dataclass(frozen=True)
class Version:
    """The version of the dataset that a reply is from."""

    # In epoch seconds, if the reply says.
    modified_at: int | None = None
    # Whether the portal marks the reply as coming from a replica that lags behind.
    is_stale: bool = False

    @classmethod
    def of(cls, reply: api.Reply) -> "Version":
        is_stale = reply.headers.get("X-SODA2-Data-Out-Of-Date", "").lower() == "true"
        # "Truth" is the primary copy, whichever replica answers.
        text = reply.headers.get("X-SODA2-Truth-Last-Modified")
        if is_stale:
            text = reply.headers.get("X-SODA2-Secondary-Last-Modified", text)
        return cls(int(parsedate_to_datetime(text).timestamp()) if text else None, is_stale)

    def is_before(self, modified_at: int | None) -> bool:
        return bool(self.modified_at and modified_at and self.modified_at < modified_at)


class DatasetChanged(Exception):
    """The portal no longer serves the version that a download began with."""

    def __init__(self, served: Version) -> None:
        super().__init__()
        self.served = served


@dataclass(frozen=True)
class Description:
    """The fields of one version of a dataset, with the portal's own names for their types."""

    types: dict[str, str]
    labels: dict[str, str]
    key: list[str]
    # In epoch seconds, according to the metadata.
    rows_updated_at: int | None
    # The version according to the replies that carry rows.
    served: Version = field(default_factory=Version)

    @property
    def version(self) -> list[int | None]:
        return [self.rows_updated_at, self.served.modified_at]


class PortalFetch(etl.ApiFetch):
    """Knows the portal's addresses, token, paging, errors and versions."""

    dataset: Any

    paging = api.keyset(ROW_ID, "after")
    max_pages = 1_000_000
    max_reply_bytes = 256 << 20

    @property
    def rate_limit(self) -> list[Any]:  # type: ignore[override]
        pause = timedelta(seconds=SfgovSettings.load().pause_seconds)
        return [api.at_most(1, per=pause)] if pause else []

    def address(self, path: str = "resource") -> str:
        settings = SfgovSettings.load()
        url, _ = settings.portal_of(self.dataset)
        return f"{url}/{path}/{settings.dataset(self.dataset).id}.json"

    def headers(self) -> dict[str, str]:
        _, token = SfgovSettings.load().portal_of(self.dataset)
        return {"X-App-Token": token.get_secret_value().strip()} if token else {}

    def encode_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        after = [f"{ROW_ID} > {soql_literal(parameters['after'])}"] if "after" in parameters else []
        where = " AND ".join([*parameters["where"], *after])
        query = {"$select": parameters["select"], "$order": ROW_ID, "$where": where}
        return {k: v for k, v in query.items() if v} | {"$limit": SfgovSettings.load().page_rows}

    def check_reply(self, reply: api.Reply) -> None:
        request_id = reply.headers.get("X-Socrata-RequestId")
        etl.log.debug("%s answered %s to request %s", reply.url, reply.status, request_id)
        settings, setting = SfgovSettings.load(), f"sfgov.datasets.{self.dataset}"
        wait, dataset_id = 5 * settings.pause_seconds, settings.dataset(self.dataset).id
        if reply.status == 202:
            raise api.Transient(f"{reply.url} is still preparing its answer", wait)
        if reply.status == 429 and "Retry-After" not in reply.headers:
            raise api.Transient(f"{reply.url} throttles us (429); sfgov.token may help", wait)
        remedies = {
            400: f"Check the key, cursor and window of {setting}.",
            401: "The dataset is not public.",
            403: "The token is wrong, or the dataset is not public. Check sfgov.token.",
            404: f"There is no dataset {dataset_id} there. Check {setting}.id and the url.",
        }
        if reply.status in remedies:
            answer = f"{reply.url} answered {reply.status}{_error_message(reply)}"
            raise etl.EtlError(f"{answer}. {remedies[reply.status]}")

    def probe(self) -> str:
        columns = self.metadata(is_probe=True).types
        return f"{SfgovSettings.load().dataset(self.dataset).id} has {len(columns)} columns"

    def metadata(self, *, is_probe: bool = False) -> Description:
        return self.get(self.address("api/views"), parse=_read_metadata, is_probe=is_probe)

    def describe(self, not_before: int | None, seen: Version) -> Description:
        """Return the metadata, updated from a one-row page, whose headers may be fresher.

        Replies older than `not_before` are asked for again. A stale version is accepted only if no
        fresh reply comes, or if the previous attempt had `seen` only that in the end.
        """
        known, not_before = self.metadata(), max(not_before or 0, seen.modified_at or 0)

        def read(reply: api.Reply) -> Description:
            served = Version.of(reply)
            if not seen.is_stale and (served.is_stale or served.is_before(not_before)):
                raise api.Stale(reply)
            return _with_page_headers(known, reply, seen if seen.is_stale else served)

        try:
            one_row: dict[str, str | int] = {"$select": EVERYTHING, "$order": ROW_ID, "$limit": 1}
            return self.get(self.address(), one_row, parse=read)
        except api.Stale as last:
            if (served := Version.of(last.reply)).is_stale:
                return _with_page_headers(known, last.reply, served)
            raise etl.EtlError(
                f"{last} If the publisher went back to it, set ETL_FORCE=FetchDataset for one run."
            ) from None

    def rows(self, of: Description, select: str, fields: Sequence[str], where: list[str]) -> str:
        """Download every matching row from one version of the dataset. Return a SELECT of them."""

        def check(reply: api.Reply) -> None:
            served, wanted = Version.of(reply), of.served
            if served.is_stale or wanted.is_stale:
                if served != wanted:
                    raise api.Stale(reply)
            elif wanted.is_before(served.modified_at):
                raise DatasetChanged(served)
            elif served.is_before(wanted.modified_at):
                raise api.Stale(reply)
            if not reply.body.lstrip().startswith(b"["):
                raise api.Transient(f"{reply.url} answered with no list of rows")

        version = [of.version, of.served.is_stale] if any(of.version) else None
        parameters = {"select": select, "where": where}
        try:
            rows = self.read_records(parameters, [ROW_ID, *fields], version=version, check=check)
        except api.Stale as last:
            if (served := Version.of(last.reply)).is_stale or of.served.is_stale:
                raise DatasetChanged(served) from None
            raise
        # If the pages do not say which version they are from, ask the metadata again.
        if not of.served.modified_at and self.metadata().version != of.version:
            raise DatasetChanged(Version())
        return rows


def soql_literal(value: str | datetime) -> str:
    """Return a literal for a query. A time has no zone, and system fields read it as UTC."""
    text = value if isinstance(value, str) else value.isoformat(timespec="milliseconds")
    return "'" + text.replace("'", "''") + "'"


def _read_metadata(reply: api.Reply) -> Description:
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


def _with_page_headers(known: Description, page: api.Reply, served: Version) -> Description:
    if page.body.lstrip(b"[ \n").startswith(b"{") and f'"{ROW_ID}"'.encode() not in page.body:
        raise etl.EtlError(
            f"{page.url} serves rows without {ROW_ID}, which paging needs. "
            "If the id is of a filtered or grouped view, use its dataset's."
        )
    names, kinds = (json.loads(page.headers.get(f"X-SODA2-{h}", "[]")) for h in ("Fields", "Types"))
    listed = {n: k for n, k in zip(names, kinds, strict=False) if not n.startswith(":")}
    types = known.types | {n: k for n, k in listed.items() if n not in known.types}
    return replace(known, types=types, served=served)


def _error_message(reply: api.Reply) -> str:
    try:
        return f": {str(json.loads(reply.body)['message'])[:200].rstrip('.')}"
    except (ValueError, KeyError, TypeError):
        return ""
