"""Wording that messages share."""


def plural(count: int, noun: str) -> str:
    """Return the count with its noun, as in `1 row` and `1,200 rows`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
