"""Masks passwords and tokens in text that people read: messages, the history and alerts."""

import os
import re
from collections.abc import Callable
from urllib.parse import unquote

_MASK = "***"
# The words that mark a name as a secret's. Match them in any letter case. Each use decides where in
# a name they count, and may add words, such as a bare "key" in a URL's query.
SECRET_WORDS = (
    r"(?:password|passwd|secret|token|credential|authorization"
    r"|(?:api|access|private|secret)[-_]?key)"
)

# People paste passwords unescaped, so everything up to the last @ is the login.
_URL_PASSWORD = re.compile(r"(://[^/\s:]*:)\S{0,4096}@")
# The same after a mistyped `://`, or with no scheme at all and a path or a port after the host.
_MISTYPED_URL_PASSWORD = re.compile(
    r"((?:\w[:;]?//|\w:/|\w:\\\\)[^/\s:]{0,256}:)\S{0,4096}@"
    r"|((?<![\w.%-])[\w.%-]{1,256}:)(?!/)[^\s@]{1,256}@(?=[\w.-]+(?:/|:\d))"
)
# A URL has a scheme, perhaps mistyped, or else a host name that is unlikely to be a folder's. An
# SSH key's fingerprint may have slashes too, and is excluded so that it is shown whole.
_URL = re.compile(
    r"""(?<![\w./+-])(?!sha256:)(?<!sha256:)(?P<scheme>
        [a-z][a-z0-9+]{0,30}(?:[:;]?//|:/)
      | (?=(?:[\w-]+\.)+(?:com|org|net|gov|edu|app|cloud|[a-z]{2})/)
    )
    (?:(?P<user>[^\s/@:]+)@)?(?P<host>[^\s/?\#"<>]+)(?P<path>[^\s?\#"'<>,;()]*)""",
    re.VERBOSE | re.IGNORECASE,
)
# The paths of these schemes name files and databases, which the reader needs to see.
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
# Every match of `_URL` or `_NAMED_VALUE` contains one of these, in lower case. Searching for them
# first is many times quicker, since most lines of a log have neither.
_URL_HINT = re.compile(r"//|:/|\.[a-z]{2,5}/")
_NAME_HINT = re.compile(rf"{_SECRET_NAME}|key=|auth=|sig=|signature=|bearer")
# A word, a number, or a code too short to be a secret. A token is not made of these alone.
_PLAIN = re.compile(r"[A-Z]?[a-z]{0,15}|\d{1,8}|\w{1,4}")
_SECRET_VARIABLE = re.compile(rf"{SECRET_WORDS}$", re.IGNORECASE)
# STRIPE_KEY and SECRET_KEY_BASE hold secrets, and SORT_KEY and TOKEN_FILE do not. For such names,
# the value decides.
_MAYBE_SECRET_VARIABLE = re.compile(rf"(?:{SECRET_WORDS}|(?<![a-z])key)s?(?![a-z])", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-][\w+/=-]{15,}")
# Masking a short text or a plain word would garble messages, and the gaps would reveal it.
_NOT_MASKED = re.compile(r".{0,7}|[a-z]{0,11}|.*://.*", re.DOTALL)

_known_secrets: set[str] = set()
# Each is called when another secret has become known.
on_new_secret: list[Callable[[], None]] = []
# The last masker, and the secrets and the environment that it was made from.
_cached: "tuple[object, Masker] | None" = None


def remember_secret(value: str) -> None:
    """Mask this value from now on, wherever it appears."""
    if value not in _known_secrets:
        _known_secrets.add(value)
        for listener in on_new_secret:
            listener()


def hide_passwords(text: str) -> str:
    """Mask only the passwords of URLs, so that different values still look different."""
    return _URL_PASSWORD.sub(rf"\1{_MASK}@", text) if "@" in text else text


def hide_secrets(text: str) -> str:
    """Mask all that is known to be a secret, or looks like one."""
    return current_masker()(text)


def current_masker() -> "Masker":
    """Return a `Masker`. It is reused until a secret is added or the environment changes."""
    global _cached
    # Going through `os.environ` would decode each variable, for each line that a task prints.
    state = len(_known_secrets), dict(getattr(os.environ, "_data", os.environ))
    if not _cached or _cached[0] != state:
        _cached = state, Masker()
    return _cached[1]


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
        if _URL_HINT.search(lower):
            text = _URL.sub(_without_tokens, text)
        return _NAMED_VALUE.sub(rf"\1{_MASK}", text) if _NAME_HINT.search(lower) else text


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
