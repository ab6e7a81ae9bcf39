"""moto's S3 on loopback. Its clients always get dummy keys and that endpoint."""

import itertools
import os
import subprocess
from urllib.parse import quote

import pytest
import requests

from tests.support.running import BIN, free_port, is_listening, wait_until

KEY, SECRET = "dummykey", "dummysecret123"
_numbers = itertools.count()


class Bucket:
    def __init__(self, endpoint):
        self.name = f"bucket-{next(_numbers)}"
        self.address, self._url = f"s3://{self.name}", f"{endpoint}/{self.name}"
        self._request("PUT", "")

    def put(self, key, content):
        self._request("PUT", key, content.encode() if isinstance(content, str) else content)

    def get(self, key):
        return self._request("GET", key).content

    def delete(self, key):
        self._request("DELETE", key)

    def _request(self, method, key, body=None):
        # moto checks no signature.
        login = f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request"
        headers = {"Authorization": login, "Content-Type": "application/octet-stream"}
        reply = requests.request(method, f"{self._url}/{quote(key)}", data=body, headers=headers)
        reply.raise_for_status()
        return reply


@pytest.fixture(scope="session")
def s3_endpoint():
    port = free_port()
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    env |= {"AWS_EC2_METADATA_DISABLED": "true"}
    argv = [BIN / "python", "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, env=env, **quiet) as server:
        try:
            wait_until(lambda: is_listening(port) or server.poll() is not None)
            assert server.poll() is None, "moto did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """An empty bucket, with the settings under [s3] that reach it."""
    monkeypatch.setenv("ETL_S3__ENDPOINT", s3_endpoint)
    monkeypatch.setenv("ETL_S3__ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("ETL_S3__SECRET_ACCESS_KEY", SECRET)
    return Bucket(s3_endpoint)
