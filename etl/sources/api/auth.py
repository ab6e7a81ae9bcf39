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
# A token is renewed when this share of its life has passed, so that it does not end on the way.
_USED_SHARE = 0.9


@dataclass(repr=False)
class Auth:
    """What each request carries."""

    headers: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)
    # The texts that must be stored and shown nowhere.
    secrets: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for secret in self.secrets:
            remember_secret(secret)

    def is_due(self) -> bool:
        """Whether it has to be renewed before the next request."""
        return False

    def renew(self) -> bool:
        """False if it is of a kind that cannot be renewed."""
        return False


def bearer(token: Secret) -> Auth:
    """The header `Authorization: Bearer TOKEN`."""
    text = _revealed(token, "token")
    return Auth({"Authorization": f"Bearer {text}"}, secrets=[text])


def key(secret: Secret, *, header: str = "X-Api-Key", parameter: str | None = None) -> Auth:
    """A key in a `header`, or else in a `parameter` of the query."""
    text = _revealed(secret, "key")
    if parameter:
        return Auth(query={parameter: text}, secrets=[text])
    return Auth({header: text}, secrets=[text.rpartition(" ")[2]])


def basic(user: Secret, password: Secret = "") -> Auth:
    """HTTP's basic login."""
    name, word = _revealed(user, "user"), _text(password)
    login = base64.b64encode(f"{name}:{word}".encode()).decode()
    # Some services take a key as the user, with no password or a dummy such as X.
    return Auth({"Authorization": f"Basic {login}"}, secrets=[login, word if word[1:] else name])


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
    """OAuth 2, by client credentials or by a `refresh_token`.

    The client logs in with a basic header, or with `login_in_body` in the form, where any other
    `parameters` go too.
    """
    name, secret = _revealed(client_id, "client id"), _text(client_secret)
    form = {"grant_type": "client_credentials", **({"scope": scope} if scope else {})}
    if refresh_token is not None:
        token = _revealed(refresh_token, "refresh token")
        form |= {"grant_type": "refresh_token", "refresh_token": token}
    else:
        _revealed(client_secret, "client secret")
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
        grant = self._refreshed() if "refresh_token" in self._form else self._ask(self._form)
        self.headers = {"Authorization": f"Bearer {grant['access_token']}"}
        lifetime = str(grant.get("expires_in")).partition(".")[0]
        self._due_at = asked_at + (_USED_SHARE * int(lifetime) if lifetime.isdigit() else math.inf)
        return True

    def _refreshed(self) -> dict[str, Any]:
        """A server may replace the refresh token at each use. The newest is kept for all runs."""
        given = self._form["refresh_token"]
        folder, name = data_dir() / "state/oauth", digest([given])
        kept = StateFile(folder / f"{name}.json", FORMAT, durable=True)
        with disk.lock(f"OAuth token {name[:12]}"):
            self._keep_secret(current := kept.read().get("refresh_token", given))
            grant = self._ask(self._form | {"refresh_token": current})
            if (newest := grant.get("refresh_token") or current) != current:
                disk.make_private_folder(folder)
                kept.write(refresh_token=newest)
        return grant

    def _ask(self, form: Mapping[str, str]) -> dict[str, Any]:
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
        self._keep_secret(grant["access_token"])
        self._keep_secret(grant.get("refresh_token"))
        return grant

    def _keep_secret(self, text: str | None) -> None:
        if text and text not in self.secrets:
            self.secrets.append(text)
            remember_secret(text)


def _text(secret: Secret) -> str:
    return secret.get_secret_value() if isinstance(secret, SecretStr) else secret or ""


def _revealed(secret: Secret, what: str) -> str:
    # A secret that is read from a file often ends in a line break.
    if not (text := _text(secret).strip()):
        raise EtlError(f"The API's {what} is empty. Check the setting that holds it.")
    return text
