"""A prefix in an S3 bucket, through obstore. It signs only with credentials that it is given."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr

from etl.core.errors import EtlError
from etl.core.settings import Options, Url
from etl.sources import urls
from etl.sources.folders.base import Folder, OpenFile, Status
from etl.sources.folders.s3_process import Failure, StoreProcess

_MAX_PARTS = 10_000
_PART_BYTES = 8 << 20
_RANGE_BYTES = 16 << 20


class S3Options(Options):
    """How to log in to S3. The settings under [s3] have the same names."""

    # By default, the AWS_ environment variables of the same names.
    access_key_id: SecretStr | None = None
    secret_access_key: SecretStr | None = None
    session_token: SecretStr | None = None
    # For a public bucket.
    anonymous: bool = False
    # Ask the machine's metadata service, or its container's, for the credentials of its role.
    machine_role: bool = False
    region: str | None = None
    # The URL of a service other than Amazon's.
    endpoint: Url | None = None
    timeout_seconds: float = Field(default=30, gt=0, le=3600)
    attempts: int = Field(default=4, ge=1, le=20)


def endpoint_of(options: S3Options) -> str | None:
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return options.endpoint or next(filter(None, map(os.environ.get, variables)), None)


class S3(Folder):
    has_rename = False

    def __init__(self, address: str, options: S3Options) -> None:
        if not (parts := re.fullmatch(r"s3://([A-Za-z0-9][\w.-]*)(/.*)?", address)):
            raise EtlError(
                "An S3 address should look like s3://bucket/prefix. Keys belong in the settings "
                "s3.access_key_id and s3.secret_access_key."
            )
        self.host, self.path = f"s3://{parts[1]}", "/" + (parts[2] or "").strip("/")
        self._endpoint = endpoint_of(options)
        self._store = StoreProcess(store_arguments(parts[1], options))

    def close(self) -> None:
        self._store.close()

    def entries(self, path: str) -> dict[str, Status]:
        prefix = _key(path) and f"{_key(path)}/"
        listed = self._ask("list_with_delimiter", prefix or None)
        found = {key: Status("folder") for key in listed["common_prefixes"]}
        found |= {each["path"]: _status(each) for each in listed["objects"]}
        # A folder exists if any key starts with it, even just the marker that a console creates.
        if prefix and not found:
            raise FileNotFoundError(errno.ENOENT, "No key starts with this prefix")
        return {key.removeprefix(prefix): found[key] for key in found if key.startswith(prefix)}

    def status(self, path: str) -> Status:
        return _status(self._ask("head", _key(path)))

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[OpenFile]:
        found = self._ask("head", _key(path))

        def blocks(start: int, end: int) -> Iterator[bytes]:
            end = min(end, found["size"])
            for first in range(start, end, _RANGE_BYTES):
                part = {
                    "if_match": found["e_tag"],
                    "range": (first, min(first + _RANGE_BYTES, end)),
                }
                yield self._ask("get", _key(path), options=part)

        yield OpenFile(_status(found), blocks)

    def put(self, file: Path, path: str) -> None:
        # An object appears only once all its parts have arrived.
        part = max(_PART_BYTES, file.stat().st_size // _MAX_PARTS + 1)
        self._ask("put", _key(path), file.absolute(), chunk_size=part, max_concurrency=4)

    def make_folder(self, path: str) -> None:
        """Do nothing: S3 has no folders, only prefixes."""

    def remove(self, path: str) -> None:
        self._ask("delete", _key(path))

    def _ask(self, method: str, *values: Any, **options: Any) -> Any:
        try:
            return self._store.ask(method, *values, **options)
        except Failure as failure:
            raise self._explained(failure.kind, str(failure)) from None

    def _explained(self, kind: str, text: str) -> Exception:
        """Translate an obstore error. Its text quotes whole replies, which may hold a key id."""
        code = re.search(r"<Code>(\w{1,60})</Code>", text)
        status = re.search(r"status code: (\d{3})", text)
        answer = " ".join(found[1] for found in (status, code) if found)
        if kind == "ModuleNotFoundError":
            return EtlError(
                "An s3:// address needs obstore. In the checkout, run: pip install '.[s3]'"
            )
        if kind == "Ended":
            return EtlError(f"The client process for {self.host} was ended. Run again.")
        if "NoSuchBucket" in answer:
            return EtlError(f"There is no bucket {self.host}. Check its name.")
        if kind.endswith("NotFoundError"):
            return FileNotFoundError(errno.ENOENT, "No such object")
        if kind == "PreconditionError":
            return OSError(errno.ESTALE, "It was replaced while it was read")
        if answer.startswith("4"):
            return PermissionError(errno.EACCES, f"S3 refused ({answer})")
        return EtlError(self._describe_failure(answer, text))

    def _describe_failure(self, answer: str, text: str) -> str:
        where = f"{self.host} at {urls.masked(self._endpoint)}" if self._endpoint else self.host
        if "redirect" in text.lower():
            return f"{where} is in another region. Set s3.region."
        if "path" in text.partition("\n")[0].lower():
            return f"{where} cannot take or list a key with `//`, `..` or a control character."
        if answer:
            return f"{where} answered {answer}. Run again later."
        return f"{where} gave no answer as S3 would. Check s3.endpoint, and the network."


def store_arguments(bucket: str, options: S3Options) -> dict[str, Any]:
    config = _credentials(bucket, options)
    if endpoint := endpoint_of(options):
        # obstore would let a variable of the second name win over the first.
        config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    if options.region:
        config["region"] = options.region
    timeout = timedelta(seconds=options.timeout_seconds)
    return {
        "bucket": bucket,
        "client_options": {
            "allow_http": (endpoint or "").startswith("http://"),
            "connect_timeout": timeout,
            "read_timeout": timeout,
            # This one limits a whole transfer, which may be many gigabytes.
            "timeout": timedelta(days=1),
        },
        "retry_config": {"max_retries": options.attempts - 1},
        **config,
    }


def _credentials(bucket: str, options: S3Options) -> dict[str, Any]:
    """Return the store's credentials. Without keys, obstore would ask the metadata address."""
    if options.machine_role:
        return {"keys": None}
    given = (options.access_key_id, options.secret_access_key, options.session_token)
    key, secret, token = (value.get_secret_value() if value else "" for value in given)
    if not (key or secret or options.anonymous):
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        key, secret, token = (os.environ.get(name, "") for name in names)
    if not ((key and secret) or options.anonymous):
        raise EtlError(
            f"There are no credentials for s3://{bucket}. Set both s3.access_key_id and "
            "s3.secret_access_key. For a public bucket, set s3.anonymous = true. To use the role "
            "of the machine that this runs on, set s3.machine_role = true."
        )
    keys = {"access_key_id": key, "secret_access_key": secret, "token": token or None}
    return {"keys": keys, "skip_signature": options.anonymous}


def _key(path: str) -> str:
    return path.strip("/")


def _status(found: Mapping[str, Any]) -> Status:
    tag = (found["e_tag"] or "").strip('"')
    return Status("file", found["size"], found["last_modified"].timestamp(), tag=tag)
