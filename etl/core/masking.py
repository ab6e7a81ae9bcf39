"""Masks passwords and tokens in text that people read: messages, the history and alerts."""

import os
import re
from collections.abc import Callable
from urllib.parse import unquote

_MASK = "***"
# The words that name a secret, as a pattern for any letter case. Whoever uses it says where in a
# name they count, and adds those that are secrets only there, such as a bare "key" in a query.
SECRET_WORDS = (
    r"(?:password|passwd|secret|token|credential|authorization"
    r"|(?:api|access|private|secret)[-_]?key)"
)

# People paste passwords as they are, so all up to the last @ is the login.
_URL_PASSWORD = re.compile(r"(://[^/\s:]*:)\S{0,4096}@")
# The same after a mistyped `://`, or with no scheme at all and a path or a port after the host.
_MISTYPED_URL_PASSWORD = re.compile(
    r"((?:\w[:;]?//|\w:/|\w:\\\\)[^/\s:]{0,256}:)\S{0,4096}@"
    r"|((?<![\w.%-])[\w.%-]{1,256}:)(?!/)[^\s@]{1,256}@(?=[\w.-]+(?:/|:\d))"
)
# With a scheme, however mistyped, or else a host name that is unlikely to be a folder's.
# An SSH key's fingerprint has slashes at random, and has to be shown whole.
_URL = re.compile(
    r"""(?<![\w./+-])(?!sha256:)(?<!sha256:)(?P<scheme>
        [a-z][a-z0-9+]{0,30}(?:[:;]?//|:/)
      | (?=(?:[\w-]+\.)+(?:com|org|net|gov|edu|app|cloud|[a-z]{2})/)
    )
    (?:(?P<user>[^\s/@:]+)@)?(?P<host>[^\s/?\#"<>]+)(?P<path>[^\s?\#"'<>,;()]*)""",
    re.VERBOSE | re.IGNORECASE,
)
# Their paths name files and databases, which the reader needs to see.
_STORAGE = re.compile(r"file|s?ftp|s3|gs|hdfs|webhdfs|duckdb|sqlite|postgres|mysql|hive")
# "pwd" is not among the words, since the variable PWD is the working folder.
_SECRET_NAME = rf"(?:{SECRET_WORDS}|pwd)"
_NAMED_VALUE = re.compile(
    rf"""(
        {_SECRET_NAME}["']?[ ]?[=:][ ]?(?P<quote>["'])
      | (?:{_SECRET_NAME}|[?&](?:key|auth|sig|[\w-]{{0,20}}signature))=
        # After a colon may come a sentence, as in "Setting shop.token: Field required".
      | (?:{_SECRET_NAME}:[ ]?|\bbearer[ ]|authorization["']?:[ ]?["']?(?:basic|token)[ ])
        (?![a-z]{{1,15}}[.,:]?(?:\s|$))
    )(?(quote)(?:(?!(?P=quote)).){{1,4096}}|[^\s&"',;)]+)""",
    re.VERBOSE | re.IGNORECASE,
)
# What every match of `_URL` or of `_NAMED_VALUE` has in it, in lower case. Looking for these first
# is many times quicker, and most lines of a talkative task's log have neither.
_URL_SIGN = re.compile(r"//|:/|\.[a-z]{2,5}/")
_NAME_SIGN = re.compile(rf"{_SECRET_NAME}|key=|auth=|sig=|signature=|bearer")
# A word, a number, or a code too short to be a secret. A token is not made of these alone.
_PLAIN = re.compile(r"[A-Z]?[a-z]{0,15}|\d{1,8}|\w{1,4}")
_SECRET_VARIABLE = re.compile(rf"{SECRET_WORDS}$", re.IGNORECASE)
# STRIPE_KEY and SECRET_KEY_BASE hold secrets, and SORT_KEY and TOKEN_FILE do not. The value tells.
_MAYBE_SECRET_VARIABLE = re.compile(rf"(?:{SECRET_WORDS}|(?<![a-z])key)s?(?![a-z])", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-][\w+/=-]{15,}")
# Masking a short text or a plain word would garble messages, and the gaps would give it away.
_NOT_MASKED = re.compile(r".{0,7}|[a-z]{0,11}|.*://.*", re.DOTALL)

_known_secrets: set[str] = set()
# Each is called when another secret has become known.
on_new_secret: list[Callable[[], None]] = []
# The last masker, after what it was made from.
_latest: list[tuple[object, "Masker"]] = []


def remember_secret(value: str) -> None:
    """Mask this value from now on, wherever it stands."""
    if value not in _known_secrets:
        _known_secrets.add(value)
        for listener in on_new_secret:
            listener()


def hide_passwords(text: str) -> str:
    """Mask the password of every URL, and nothing that might tell two values apart."""
    return _URL_PASSWORD.sub(rf"\1{_MASK}@", text)


def hide_secrets(text: str) -> str:
    """Mask all that is known to be a secret, or looks like one."""
    return current_masker()(text)


def current_masker() -> "Masker":
    """The same one for as long as no secret is added and the environment stays as it is."""
    # Going through `os.environ` would decode each variable, for each line that a task prints.
    state = len(_known_secrets), dict(getattr(os.environ, "_data", os.environ))
    if not _latest or _latest[0][0] != state:
        _latest[:] = [(state, Masker())]
    return _latest[0][1]


class Masker:
    """`hide_secrets` for many texts. It reads the environment once."""

    def __init__(self) -> None:
        variables = (
            value
            for name, value in os.environ.items()
            if _SECRET_VARIABLE.search(name)
            or (_MAYBE_SECRET_VARIABLE.search(name) and _LIKE_A_KEY.fullmatch(value))
        )
        values = {*_known_secrets, *variables}
        # A log is masked line by line, and a private key has many.
        values |= {line.strip() for value in values for line in value.splitlines()}
        secrets = {value for value in values if not _NOT_MASKED.fullmatch(value)}
        self.secrets = sorted(secrets, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, _MASK)
        if "@" in text:
            text = _MISTYPED_URL_PASSWORD.sub(rf"\1\2{_MASK}@", hide_passwords(text))
        lower = text.lower()
        if _URL_SIGN.search(lower):
            text = _URL.sub(_without_tokens, text)
        return _NAMED_VALUE.sub(rf"\1{_MASK}", text) if _NAME_SIGN.search(lower) else text


def may_be_token(segment: str) -> bool:
    """Whether a segment of a URL's path is more than words and numbers."""
    pieces = re.split(r"[-_. =:*{}]", unquote(segment))
    # A long key may be written in groups, each too short to be a secret by itself.
    codes = [piece for piece in pieces if re.search(r"\d[a-zA-Z]|[a-zA-Z]\d", piece)]
    return len(codes) > 2 or not all(map(_PLAIN.fullmatch, pieces))


def _without_tokens(url: re.Match[str]) -> str:
    if _STORAGE.match(url["scheme"].lower()):
        return url[0]
    # What ends a sentence is no part of the URL.
    path = url["path"].rstrip(".:")
    segments = (_MASK if may_be_token(segment) else segment for segment in path.split("/"))
    user = url["user"] and f"{_MASK if may_be_token(url['user']) else url['user']}@"
    return f"{url['scheme']}{user or ''}{url['host']}{'/'.join(segments)}{url['path'][len(path) :]}"
