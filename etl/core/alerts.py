"""Messages to people: mail, Slack, webhooks and whatever else Apprise delivers to."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import SecretStr

from etl.core.errors import EtlError
from etl.core.settings import Many, Section


class AlertSettings(Section):
    section: ClassVar[str] = "alerts"

    urls: Many[SecretStr] = ()


def destinations() -> list[Any]:
    """The Apprise service of each of `alerts.urls`. Nothing is sent."""
    urls = AlertSettings.load().urls
    if not urls:
        return []
    try:
        import apprise
    except ImportError:
        raise EtlError(
            "alerts.urls is set, and Apprise is not installed. "
            "In the checkout, run: pip install '.[alerts]'"
        ) from None
    with _warnings():
        services = [apprise.Apprise.instantiate(url.get_secret_value()) for url in urls]
    if None in services:
        raise EtlError(
            f"Entry {services.index(None) + 1} of alerts.urls is not a URL that Apprise accepts. "
            "https://appriseit.com/services/ gives each service's form."
        )
    return services


def send(
    title: str, body: str, attachments: Sequence[Path] = (), *, only: int | None = None
) -> bool:
    """Send plain text to every destination, or to the one at position `only`, counted from 1.

    False if there is no destination. Raises if any fails, after trying the others.
    """
    services = destinations()
    faults = []
    for number, service in enumerate(services, 1):
        with _warnings() as warnings:
            if only in (None, number) and not _deliver(
                service, " ".join(title.split()), body, attachments
            ):
                cause = _cause(warnings)
                faults.append(f"entry {number} of alerts.urls ({service.service_name}): {cause}")
    if faults:
        raise EtlError(f"The alert was not delivered to {'; '.join(faults)}.")
    return bool(services)


def _deliver(service: Any, title: str, body: str, attachments: Sequence[Path]) -> bool:
    import apprise

    # By default Apprise sends a long text whole, and Discord, Telegram and others refuse it.
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        service.overflow_mode = apprise.OverflowMode.SPLIT
    # Apprise reads a plain name as a URL, in which `%`, `?` and `#` would mean something.
    files = [path.absolute().as_uri() for path in attachments if service.attachment_support]
    return bool(
        apprise.Apprise(service).notify(
            title=title,
            body=body,
            body_format=apprise.NotifyFormat.TEXT,
            notify_type=apprise.NotifyType.FAILURE,
            attach=files or None,
        )
    )


def _cause(warnings: list[str]) -> str:
    """Apprise's own words may quote a token, so only a status code is passed on."""
    if status := re.search(r"error=(\d{3})\b", " ".join(warnings)):
        return f"it answered with status {status[1]}. Check the URL's tokens"
    return "it could not be reached, or refused. Check the URL's host, port and credentials"


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect what Apprise logs, and keep it out of every log."""
    said: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return False

    logger = logging.getLogger("apprise")
    logger.addFilter(collect)
    try:
        yield said
    finally:
        logger.removeFilter(collect)
