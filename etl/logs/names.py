"""Which log a file belongs to, judged by its name."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

COMPRESSED = re.compile(r"\.(gz|bz2|xz|zip|zst)$", re.IGNORECASE)

_DATE = (
    r"(?:(?:19|20)\d\d[-_.]?[01]\d(?:[-_.]?[0-3]\d)?|[0-3]\d[-_.]?[0-3]\d[-_.]?20\d\d)"
    r"(?:[-_.T ]?\d++)*+"
)
_OLD = r"[-_.](?:old|bak|backup|prev|previous)"
_EXTENSION = r"\.[A-Za-z]+"
# app.log.1, app.log-20250430, app.log.2025-04-30.0, app.log.old, app.log-1
_AFTER = re.compile(rf"(?:[-_.]{_DATE}|\.\d++|{_OLD})++$|(?<=\.log|\.out)[-_]\d++$", re.IGNORECASE)
# app-2025-04-30.log, app.2025-04-30.0.log, app.old.log, app - Copy.log, 2025-04-30-app.log
_BEFORE = re.compile(
    rf"(?:[-_.]?(?<!\d){_DATE}|{_OLD}|(?: - Copy| copy| \(\d++\))++)(?={_EXTENSION}$)"
    rf"|^{_DATE}[-_.](?=.+{_EXTENSION}$)"
)
# app.1.log, app-1.log
_NUMBER_BEFORE = re.compile(rf"[-_.]\d+(?={_EXTENSION}$)")


def by_log(names: Iterable[str], is_known: Callable[[str], bool]) -> dict[str, list[str]]:
    """Files under the name of their log. `is_known` says if a log was fetched before."""
    plain = {name: _without_rotation(name) for name in sorted(names)}
    present = set(plain.values())
    logs = defaultdict(list)
    for name, log in plain.items():
        # `worker-1.log` is a log of its own, unless there is a `worker.log` that rotates to it.
        base = _NUMBER_BEFORE.sub("", log)
        rotated = base != log and (base in present or is_known(base)) and not is_known(log)
        logs[base if rotated else log].append(name)
    return dict(logs)


def _without_rotation(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    bare = _BEFORE.sub("", _AFTER.sub("", COMPRESSED.sub("", file)))
    return folder + slash + (bare or file)


def matches(name: str, patterns: Collection[str]) -> bool:
    """As in a shell, where `*` stops at a slash, but in any letter case."""
    return any(
        name.count("/") == pattern.count("/")
        and (name == pattern or fnmatchcase(name.lower(), pattern.lower()))
        for pattern in patterns
    )


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", text))
