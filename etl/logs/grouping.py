"""Groups errors by what they say alone, so that the order of reading does not matter."""

import functools
import hashlib
import re

_TYPE = r"(?:[A-Za-z_$][\w$<>]*+\.)*+[A-Za-z_$][\w$]*+"
_THROWN = re.compile(
    rf"(?<![\w$.<>])({_TYPE})(?:(?<=\wException)|(?<=\wError)|(?<=\.Throwable))", re.ASCII
)
_RAISED = re.compile(rf"\n(?:  [|+] )?({_TYPE})(?=:|\n|$)", re.ASCII)
_THROWN_LINE = re.compile(rf"^({_TYPE})(?::.*+)?$(?=\n[ \t]*+at )", re.MULTILINE | re.ASCII)
_THROWN_FIRST = re.compile(rf"\n*+{_THROWN.pattern}(?=:|\n|$)", re.ASCII)
_TRACEBACK = "Traceback (most recent call last):"
_FRAME = re.compile(r"\n[ \t]++at ")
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


def is_trace(lines: str) -> bool:
    """Whether the lines after an event's first hold a stack trace, or the start of one."""
    return _TRACEBACK in lines or bool(_FRAME.search("\n" + lines) or _THROWN_FIRST.match(lines))


def exception_type(message: str, trace: str | None) -> str | None:
    """Python names the exception after its last frame, and Java before its first."""
    if trace:
        _, is_python, last = trace.rpartition(_TRACEBACK)
        found = _RAISED.search(last) if is_python else _THROWN_LINE.search(trace)
        if found := found or _THROWN_FIRST.match(trace):
            return found[1]
    return _named_in(message)


def _named_in(message: str) -> str | None:
    found = ("Exception" in message or "Error" in message) and _THROWN.search(message)
    return found[1] if found else None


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
