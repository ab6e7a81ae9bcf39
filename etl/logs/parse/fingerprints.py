"""Groups errors by what they say alone, so that the order of reading does not matter."""

import functools
import hashlib
import re

_CHANGING = re.compile(
    r"(?<![\w-])(?:"
    # An IPv6 address; a mail address; a word with a digit in it; a hash that has none.
    r"(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b"
    r"|(?<![.+%])[\w.+%-]++@[\w-]++(?:\.[\w-]++)++"
    r"|(?:[^\W\d]|-)*+\d[\w-]*+"
    r"|[a-f]{8,}+\b)"
)
_RUN = re.compile(r"#(?:[.:,+]#)++")
_GAP = r"""(?:\\?["']|[ \t:=>#(<\[{]){1,12}"""
# Whatever follows a session id's label, and a word with a digit after `session`. DuckDB runs these.
SESSIONS = (
    rf"""(?i)((?:sess(?:ion)?[ _.-]?(?:id|key|token)|(?:\b|_)sid){_GAP}(?:(?:is|was){_GAP})?"""
    rf"""|session\\?["']? ?[:=\[](?:{_GAP})?)[^\s"',;&\])}}\\]+""",
    rf"(?i)(session{_GAP})[\w+/=.%-]*\d[\w+/=.%-]*",
)


def template(message: str) -> str:
    """The message without what differs from one occurrence to the next."""
    return " ".join(map(_masked, without_sessions(message).split()))


@functools.lru_cache(maxsize=4096)
def _masked(word: str) -> str:
    return "#" if word.isdecimal() else _RUN.sub("#", _CHANGING.sub("#", word))


def fingerprint(exception: str | None, message: str) -> str:
    return hashlib.sha256(f"{exception or ''}\n{template(message)}".encode()).hexdigest()[:16]


def without_sessions(text: str) -> str:
    if "sess" in (lower := text.lower()) or "sid" in lower:
        for pattern in SESSIONS:
            text = re.sub(pattern, r"\1***", text)
    return text
