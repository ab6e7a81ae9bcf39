"""Messages to people: mail, Slack, webhooks and whatever else Apprise delivers to."""

import contextlib
import csv
import io
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import SecretStr

from etl.core import environment
from etl.core.errors import EtlError
from etl.core.log import log
from etl.core.masking import Masker
from etl.core.settings import Many, Section


class AlertSettings(Section):
    section: ClassVar[str] = "alerts"

    urls: Many[SecretStr] = ()


def destinations() -> list[Any]:
    """Return the Apprise service of each of `alerts.urls`. Nothing is sent."""
    services = [service_of(url.get_secret_value()) for url in AlertSettings.load().urls]
    if None in services:
        raise EtlError(
            f"Entry {services.index(None) + 1} of alerts.urls is not a URL that Apprise accepts. "
            "https://appriseit.com/services/ gives each service's form."
        )
    return services


def service_of(url: str) -> Any:
    """Return the Apprise service for a URL, or None if Apprise does not accept it."""
    try:
        import apprise
    except ImportError:
        raise EtlError(
            "Apprise is not installed, and alerts.urls or an export by mail needs it. "
            "In the checkout, run: pip install '.[alerts]'"
        ) from None
    with _warnings():
        return apprise.Apprise.instantiate(url)


def send_file(service: Any, file: Path) -> None:
    """Send a file as it is, with nothing masked."""
    with _warnings() as warnings:
        if not _deliver(service, file.name, f"{file.name} is attached.", [file]):
            raise EtlError(
                f"The mail server did not take {file.name}: {_cause(warnings)}. "
                "The next run tries again."
            )


def send(
    title: str, body: str, attachments: Sequence[Path] = (), *, only: int | None = None
) -> bool:
    """Send plain text to every destination, or to the one at position `only`, counted from 1.

    Passwords and tokens are masked, in attachments of text too. False if there is no destination.
    Raises if any fails, after trying the others.
    """
    services = destinations()
    if not services:
        return False
    mask, errors = Masker(), []
    title, body = " ".join(mask(title).split()), mask(body)
    with tempfile.TemporaryDirectory() as folder:
        files = [_masked(path, Path(folder, str(n)), mask) for n, path in enumerate(attachments)]
        for number, service in enumerate(services, 1):
            with _warnings() as warnings:
                if only in (None, number) and not _deliver(service, title, body, files):
                    entry = f"entry {number} of alerts.urls ({service.service_name})"
                    errors.append(f"{entry}: {_cause(warnings)}")
    if errors:
        raise EtlError(f"The alert was not delivered to {'; '.join(errors)}.")
    return True


def _masked(path: Path, folder: Path, mask: Masker) -> Path:
    """Return the file itself if it has nothing to mask, or else a masked copy of it in `folder`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise EtlError(f"The alert cannot attach {path}: {error.strerror}.") from None
    # A picture, an archive or a workbook would be broken by any edit.
    if b"\0" in content or content.startswith(b"%PDF"):
        return path
    text = content.decode(errors="surrogateescape")
    masked = _masked_csv(text, mask) if path.suffix.lower() == ".csv" else mask(text)
    if masked == text:
        return path
    folder.mkdir()
    (folder / path.name).write_bytes(masked.encode(errors="surrogateescape"))
    return folder / path.name


def _masked_csv(text: str, mask: Masker) -> str:
    """Mask cell by cell, so that a mask never swallows a comma or a quote."""
    byte_order_mark = "\ufeff" if text.startswith("\ufeff") else ""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = list(csv.reader(io.StringIO(text.removeprefix(byte_order_mark), newline="")))
    masked = [[mask(cell) for cell in row] for row in rows]
    if masked == rows:
        return text
    written = io.StringIO()
    csv.writer(written, lineterminator="\r\n" if "\r\n" in text else "\n").writerows(masked)
    return byte_order_mark + written.getvalue()


def _deliver(service: Any, title: str, body: str, attachments: Sequence[Path]) -> bool:
    import apprise

    if environment.name():
        log.info("held back the alert %r, as the run is in an environment", title)
        return True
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
    """Return why a delivery failed. Apprise's text may quote a token, so only a status is kept."""
    if status := re.search(r"error=(\d{3})\b", " ".join(warnings)):
        return f"it answered with status {status[1]}. Check the URL's tokens"
    return "it could not be reached, or refused. Check the URL's host, port and credentials"


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect what Apprise logs, and keep it out of every log."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger = logging.getLogger("apprise")
    logger.addFilter(collect)
    try:
        yield messages
    finally:
        logger.removeFilter(collect)
