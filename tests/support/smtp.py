"""A mail server on loopback."""

import email
import email.policy

import pytest
from aiosmtpd.controller import Controller

from tests.support.running import free_port


class Mailbox:
    """Keeps the `messages` that it accepts. While `refusing`, it accepts none."""

    def __init__(self):
        self.messages = []
        self.refusing = False
        self.port = free_port()
        self.url = f"mailto://127.0.0.1:{self.port}?from=etl@example.org&to=team@example.org"

    async def handle_DATA(self, server, session, envelope):
        if self.refusing:
            return "451 Try again later"
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.SMTP))
        return "250 OK"


def text_of(message):
    return message.get_body(["plain"]).get_content().replace("\r\n", "\n")


def attachments_of(message):
    return {
        part.get_filename(): part.get_payload(decode=True) for part in message.iter_attachments()
    }


@pytest.fixture
def mailbox(monkeypatch):
    """A running server, set as the only entry of `alerts.urls`."""
    box = Mailbox()
    server = Controller(box, hostname="127.0.0.1", port=box.port, server_hostname="localhost")
    server.start()
    monkeypatch.setenv("ETL_ALERTS__URLS", box.url)
    yield box
    server.stop()
