"""Gives errors that differ only in their numbers and ids the same fingerprint.

A fingerprint depends on the error's own text alone, so the order of reading does not matter.
"""

import functools
import hashlib
import re

_VARIABLE = re.compile(
    r"(?<![\w-])(?:"
    # An IPv6 address; a mail address; a word with a digit in it; a hash that has none.
    r"(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b"
    r"|(?<![.+%])[\w.+%-]++@[\w-]++(?:\.[\w-]++)++"
    r"|(?:[^\W\d]|-)*+\d[\w-]*+"
    r"|[a-f]{8,}+\b)"
)
_JOINED_MASKS = re.compile(r"#(?:[.:,+]#)++")
_GAP = r"""(?:\\?["']|[ \t:=>#(<\[{]){1,12}"""
# Whatever follows a session id's label, and a word with a digit after `session`. DuckDB runs these.
SESSION_PATTERNS = (
    rf"""(?i)((?:sess(?:ion)?[ _.-]?(?:id|key|token)|(?:\b|_)sid){_GAP}(?:(?:is|was){_GAP})?"""
    rf"""|session\\?["']? ?[:=\[](?:{_GAP})?)[^\s"',;&\])}}\\]+""",
    rf"(?i)(session{_GAP})[\w+/=.%-]*\d[\w+/=.%-]*",
)


def template(message: str) -> str:
    """Return the message with `#` for whatever differs from one occurrence to the next."""
    return " ".join(map(_masked, without_sessions(message).split()))


@functools.lru_cache(maxsize=4096)
def _masked(word: str) -> str:
    return "#" if word.isdecimal() else _JOINED_MASKS.sub("#", _VARIABLE.sub("#", word))


def fingerprint(exception: str | None, message: str) -> str:
    return hashlib.sha256(f"{exception or ''}\n{template(message)}".encode()).hexdigest()[:16]


def without_sessions(text: str) -> str:
    """Replace each labelled session id with `***`."""
    if "sess" in (lower := text.lower()) or "sid" in lower:
        for pattern in SESSION_PATTERNS:
            text = re.sub(pattern, r"\1***", text)
    return text
