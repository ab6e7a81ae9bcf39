"""The ways to log in to an API."""

import base64
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote_plus

from pydantic import SecretStr

from etl.core.digests import digest
from etl.core.errors import EtlError
from etl.core.masking import remember_secret
from etl.core.settings import data_dir
from etl.sources import urls
from etl.sources.http import Http, Refused
from etl.storage import disk
from etl.storage.state import StateFile

Secret = str | SecretStr | None

FORMAT = 1
# A token is renewed after this share of its lifetime, so that it cannot expire during a request.
_RENEW_AFTER_SHARE = 0.9


@dataclass(repr=False)
class Auth:
    """A login: the headers and query parameters to add to each request."""

    headers: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)
    # The values that must never be stored or shown.
    secrets: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for secret in self.secrets:
            remember_secret(secret)

    def is_due(self) -> bool:
        """Whether it has to be renewed before the next request."""
        return False

    def renew(self) -> bool:
        """Get new credentials. Returns False if this kind of login cannot be renewed."""
        return False


def bearer(token: Secret) -> Auth:
    """Send the header `Authorization: Bearer TOKEN`."""
    text = _required(token, "token")
    return Auth({"Authorization": f"Bearer {text}"}, secrets=[text])


def key(secret: Secret, *, header: str = "X-Api-Key", parameter: str | None = None) -> Auth:
    """Send an API key in a `header`, or in the query if a `parameter` is given."""
    text = _required(secret, "key")
    if parameter:
        return Auth(query={parameter: text}, secrets=[text])
    return Auth({header: text}, secrets=[text.rpartition(" ")[2]])


def basic(user: Secret, password: Secret = "") -> Auth:
    """Log in with HTTP basic authentication."""
    name, word = _required(user, "user"), _text(password)
    login = base64.b64encode(f"{name}:{word}".encode()).decode()
    # Some services take a key as the user, with no password or a dummy such as X.
    secret = word if len(word) > 1 else name
    return Auth({"Authorization": f"Basic {login}"}, secrets=[login, secret])


def oauth(
    token_url: str,
    client_id: Secret,
    client_secret: Secret = None,
    *,
    refresh_token: Secret = None,
    scope: str | None = None,
    parameters: Mapping[str, str] | None = None,
    login_in_body: bool = False,
) -> Auth:
    """Log in with OAuth 2, by client credentials or by a `refresh_token`.

    The client's id and secret go in a basic header, or in the form with `login_in_body`. Any other
    `parameters` are added to the form.
    """
    name, secret = _required(client_id, "client id"), _text(client_secret)
    form = {"grant_type": "client_credentials", **({"scope": scope} if scope else {})}
    if refresh_token is not None:
        token = _required(refresh_token, "refresh token")
        form |= {"grant_type": "refresh_token", "refresh_token": token}
    else:
        _required(client_secret, "client secret")
    if login_in_body or not secret:
        login = Auth()
        form |= {"client_id": name, **({"client_secret": secret} if secret else {})}
    else:
        login = basic(quote_plus(name), quote_plus(secret))
    return _OAuth(token_url, login, {**form, **(parameters or {})}, secret)


class _OAuth(Auth):
    def __init__(self, url: str, login: Auth, form: dict[str, str], client_secret: str) -> None:
        given = [client_secret, form.get("refresh_token", ""), *login.secrets]
        super().__init__(secrets=list(filter(None, given)))
        self._url, self._login, self._form = url, login, form
        self._due_at = -math.inf

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def renew(self) -> bool:
        asked_at = time.monotonic()
        grant = (
            self._refreshed() if "refresh_token" in self._form else self._request_token(self._form)
        )
        self.headers = {"Authorization": f"Bearer {grant['access_token']}"}
        lifetime = str(grant.get("expires_in")).partition(".")[0]
        seconds = int(lifetime) if lifetime.isdigit() else math.inf
        self._due_at = asked_at + _RENEW_AFTER_SHARE * seconds
        return True

    def _refreshed(self) -> dict[str, Any]:
        """Use the refresh token. If the server replaces it, save the new one for later runs."""
        given = self._form["refresh_token"]
        folder, name = data_dir() / "state/oauth", digest([given])
        kept = StateFile(folder / f"{name}.json", FORMAT, durable=True)
        with disk.lock(f"OAuth token {name[:12]}"):
            current = kept.read().get("refresh_token", given)
            self._add_secret(current)
            grant = self._request_token(self._form | {"refresh_token": current})
            if (newest := grant.get("refresh_token") or current) != current:
                disk.make_private_folder(folder)
                kept.write(refresh_token=newest)
        return grant

    def _request_token(self, form: Mapping[str, str]) -> dict[str, Any]:
        http = Http(secrets=self._login.headers, also_secret=self.secrets)
        try:
            grant = http.post(self._url, form=form, parse=lambda reply: json.loads(reply.body))
        except Refused as refusal:
            raise EtlError(
                f"The OAuth login failed: {refusal}. Check the token address, the client's id and "
                "secret, and any refresh token. Some servers need login_in_body=True."
            ) from None
        if not (isinstance(grant, dict) and isinstance(grant.get("access_token"), str)):
            raise EtlError(
                f"{urls.masked(self._url)} sent no access_token. Is it the token address?"
            )
        self._add_secret(grant["access_token"])
        self._add_secret(grant.get("refresh_token"))
        return grant

    def _add_secret(self, text: str | None) -> None:
        if text and text not in self.secrets:
            self.secrets.append(text)
            remember_secret(text)


def _text(secret: Secret) -> str:
    return secret.get_secret_value() if isinstance(secret, SecretStr) else secret or ""


def _required(secret: Secret, what: str) -> str:
    # A secret that is read from a file often ends in a line break.
    if not (text := _text(secret).strip()):
        raise EtlError(f"The API's {what} is empty. Check the setting that holds it.")
    return text
