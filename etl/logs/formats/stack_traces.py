"""Recognises stack traces, crashes, and lines that look like errors."""

import re

_TYPE = r"(?:[A-Za-z_$][\w$<>]*+\.)*+[A-Za-z_$][\w$]*+"
_THROWN = re.compile(
    rf"(?<![\w$.<>])({_TYPE})(?:(?<=\wException)|(?<=\wError)|(?<=\.Throwable))", re.ASCII
)
_RAISED = re.compile(rf"\n(?:  [|+] )?(({_TYPE})(?::.*+|(?=\n)|$))", re.ASCII)
_THROWN_LINE = re.compile(
    rf"^[ \t]*+({_TYPE})(?::.*+| *+)$(?=\n[ \t]*+at )", re.MULTILINE | re.ASCII
)
_THROWN_FIRST = re.compile(rf"\s*+{_THROWN.pattern}(?=:| *+(?:\n|$)| \(0x)", re.ASCII)
_TRACEBACK = "Traceback (most recent call last):"
# Of Java, .NET and Node; of PHP; of Go; of Ruby.
_FRAME = re.compile(
    r"\n(?:[ \t]++at |#\d++ [/{\[A-Z]|\t\S{1,300}\.go:\d|[^\n:]{1,300}:\d++:in [`'])", re.ASCII
)
_RAILS = re.compile(
    r"(?:\[[^\]\n]*+\] )*+([A-Z]\w*+(?:(?:::\w++)++|(?<=Error)|(?<=Exception))) \(", re.ASCII
)
_UNCAUGHT_IN_PHP = re.compile(r"Uncaught (?:exception ')?([A-Z][\w\\]*+)", re.ASCII)
# What the runtimes of Java, Python, .NET, Go, Rust and Ruby print as a program or a thread dies.
_CRASH = re.compile(
    r'Exception in thread (?:"[^"]*+" )?|Unhandled [Ee]xception[.:] '
    r"|(?=panic: |fatal error: |thread '[^']*+' (?:\(\d++\) )?panicked at "
    r"|[^\s:]++:\d++:in [`'].*: )"
)
_TOP_FRAME = re.compile(
    r'\n[ |]*+File ".*, in (?:<module>|_run_module_as_main|_bootstrap(?:_inner)?) *$', re.MULTILINE
)
_CONTINUATION = re.compile(
    r"\s|$|Caused by|During handling|The above exception|#\d++ |\[stacktrace\]|Stack trace:"
    r"|goroutine \d|\[previous exception\]|Next \S++: "
)
_TROUBLE = re.compile(r"(?i)error|exception|fail|retry|unable|cannot|could not|invalid|:$")

_WORDS = "ERROR|FATAL|CRITICAL|SEVERE|PANIC|EMERG|CRIT|ERR"
# An error word that is not part of a path or a name, and not negated as in `no error` or `err=nil`.
_ANY_ERROR = re.compile(
    rf"(?i)(?<![\w/.-])(?<!no )(?<!\b0 )(?:{_WORDS}|exception|segfault|GRAVE|SCHWERWIEGEND)"
    r"""(?![\w/-]|\.\w|"?\s*+[:=]\s*+(?:null|<?nil|none|false|0\b|""))"""
    r"|(?-i:\w(?:Error|Exception)\b)"
)
_LEVEL_FIELD = rf"""(?i:(?:lev|lvl|sev)\w{{0,20}}"?\s*+[:=]\s*+["']?(?:{_WORDS})\b)"""
_PLAIN_ERROR = re.compile(
    rf"(?<![\w/.'-])(?:{_WORDS})(?![\w/-])|^(?i:{_WORDS}) *+[:|\[-]"
    rf"|[\[<|](?i:{_WORDS})[\]>|]|{_LEVEL_FIELD}"
)
_OWN_EVENT = re.compile(r" {0,3}(?:\{|(?:\S.{0,60}?)?\d\d:\d\d)")
# For the prefilter: finds every line that a function here takes for a crash or an error.
HINT = r"(?i:exception|traceback|throwable|segfault|panicked)|\w::\w+ \(|:\d+:in [`']"


def is_trace(lines: str) -> bool:
    """Whether the lines after an event's first hold a stack trace, or the start of one."""
    return _TRACEBACK in lines or bool(
        _FRAME.search("\n" + lines) or _THROWN_FIRST.match(lines) or _RAILS.match(lines.lstrip())
    )


def exception_type(message: str, trace: str | None) -> str | None:
    """Return the exception's type. Python names it after its last frame, Java before its first."""
    if trace:
        if raised := _raised(trace):
            return raised[2]
        found = None if _TRACEBACK in trace else _THROWN_LINE.search(trace)
        if found := found or _THROWN_FIRST.match(trace) or _RAILS.match(trace.lstrip()):
            return found[1]
    if "Exception" in message or "Error" in message or "Uncaught" in message:
        found = _UNCAUGHT_IN_PHP.search(message) or _RAILS.match(message) or _THROWN.search(message)
        return found[1] if found else None
    return None


def summary(trace: str) -> str:
    """Return the line of a trace that says what went wrong, for an event that has no message."""
    if raised := _raised(trace):
        return raised[1]
    line = trace.strip().partition("\n")[0]
    if found := _RAILS.match(line):
        return line[found.start(1) :]
    return line[found.end() :] if (found := _CRASH.match(line)) else line


def _raised(trace: str) -> re.Match[str] | None:
    _, is_python, last = trace.rpartition(_TRACEBACK)
    return _RAISED.search(last) if is_python else None


def begins_traceback(line: str) -> bool:
    return line.endswith(_TRACEBACK) and line.lstrip(" +").startswith(("Traceback", "Exception G"))


def begins_crash(line: str) -> bool:
    return bool(_CRASH.match(line))


def is_rails_exception(line: str) -> bool:
    return bool(_RAILS.match(line))


def names_exception(line: str) -> bool:
    return bool(_THROWN_FIRST.match(line))


def is_continuation(line: str) -> bool:
    """Whether a line can only be the continuation of an event."""
    return bool(_CONTINUATION.match(line))


def links_tracebacks(line: str) -> bool:
    """Whether Python writes this line between the tracebacks of chained exceptions."""
    return line.lstrip(" |").startswith(("During ", "The above ", "+-"))


def is_uncaught(traceback: str) -> bool:
    """Whether a traceback starts at the top of the program, so that nothing caught it."""
    return bool(_TOP_FRAME.match(traceback, max(traceback.find("\n"), 0)))


def may_have_trace(level: str | None, message: str) -> bool:
    """Whether an event below ERROR is of a kind that programs log with an exception."""
    return level != "INFO" or bool(_TROUBLE.search(message[:1000]))


def mentions_error(line: str) -> bool:
    """Whether any word suggests an error. Use it on lines with no event or no level."""
    return bool(_ANY_ERROR.search(line))


def has_error_level(line: str) -> bool:
    """Whether an error level stands out in the line. This is stricter than `mentions_error`."""
    return bool(_PLAIN_ERROR.search(line))


def has_level_field(line: str) -> bool:
    """Whether the line has a key such as `level`, with an error level as its value."""
    return bool(re.search(_LEVEL_FIELD, line))


def looks_like_an_event(line: str) -> bool:
    """Whether the line starts as a record does, or has a time near its start."""
    return bool(_OWN_EVENT.match(line))
