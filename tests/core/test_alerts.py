import json
import logging
import sys
from pathlib import Path

import pytest

from etl import EtlError
from etl.core import alerts
from tests.support.running import free_port
from tests.support.smtp import attachments_of, text_of


def test_with_no_destination_nothing_is_sent():
    assert alerts.send("Title", "Body") is False


def test_text_stays_text_and_files_are_attached(mailbox, tmp_path):
    report = tmp_path / "100%41 ?#" / "stats.csv"
    report.parent.mkdir()
    report.write_bytes(b"a,b\n")
    assert alerts.send("Two\nBcc: x@example.org", "<b>1 & 2</b> Привет", [report])
    [message] = mailbox.messages
    assert message["Subject"] == "Two Bcc: x@example.org"
    assert text_of(message).strip() == "<b>1 & 2</b> Привет"
    assert message.get_body(["html"]) is None
    assert attachments_of(message) == {"stats.csv": b"a,b\n"}


def test_secrets_are_masked_in_the_title_the_body_and_attachments_of_text(mailbox):
    files = {
        "errors.csv": b'\xef\xbb\xbfa,b\r\nhttp://h:80/x,c@d.example\r\n"""token=hunter2""",\xe9',
        "trace.log": b"at mysql://app:hunter2@db/shop \xe9\n",
        "picture.png": b"\0password=in-a-picture",
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    alerts.send("password=hunter2", "postgresql://app:hunter2@db/shop", [*map(Path, files)])
    [message] = mailbox.messages
    assert message["Subject"] == "password=***"
    assert text_of(message).strip() == "postgresql://app:***@db/shop"
    assert attachments_of(message) == {
        "errors.csv": files["errors.csv"].replace(b"hunter2", b"***") + b"\r\n",
        "trace.log": b"at mysql://app:***@db/shop \xe9\n",
        "picture.png": files["picture.png"],
    }
    assert {name: Path(name).read_bytes() for name in files} == files


def test_a_text_too_long_for_the_service_comes_in_parts(mailbox, monkeypatch):
    monkeypatch.setattr("apprise.plugins.email.NotifyEmail.body_maxlen", 2000)
    lines = [f"{number} {'x' * 200}" for number in range(20)]
    alerts.send("Title", "\n".join(lines))
    parts = [text_of(message).strip().splitlines() for message in mailbox.messages]
    assert len(parts) == 3
    assert [line for part in parts for line in part] == lines


def test_a_failed_delivery_shows_no_url_and_holds_back_no_other(mailbox, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    dead = f"json://user:hunter2@127.0.0.1:{free_port()}/secret-token"
    monkeypatch.setenv("ETL_ALERTS__URLS", json.dumps([dead, mailbox.url]))
    with pytest.raises(EtlError, match=r"entry 1 of alerts.urls \(JSON\)") as caught:
        alerts.send("Title", "Body")
    assert len(mailbox.messages) == 1
    for secret in ("hunter2", "secret-token"):
        assert secret not in f"{caught.value} {caplog.text}"


def test_a_bad_url_is_named_by_its_position(monkeypatch, caplog):
    monkeypatch.setenv("ETL_ALERTS__URLS", "nonsense://secret-token")
    with pytest.raises(EtlError, match=r"Entry 1 of alerts\.urls") as caught:
        alerts.send("Title", "Body")
    assert "secret-token" not in f"{caught.value} {caplog.text}"


def test_the_missing_extra_names_its_install_command(mailbox, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(EtlError, match=r"pip install '\.\[alerts\]'"):
        alerts.send("Title", "Body")
