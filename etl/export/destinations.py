"""Where an export goes."""

import abc
import posixpath
import re
import shutil
import tempfile
from pathlib import Path

from etl.core import alerts
from etl.core.errors import EtlError
from etl.core.masking import hide_passwords, remember_secret
from etl.sources import folders

# Base64 adds a third, and most mail servers accept 25 MB.
MAX_MAIL_BYTES = 18_000_000


class Destination(abc.ABC):
    """A place to deliver one file to."""

    # The name under which the file is delivered.
    name: str
    # Identifies the destination. It stays the same when a password changes.
    identity: str

    @abc.abstractmethod
    def deliver(self, file: Path) -> None: ...

    @abc.abstractmethod
    def probe(self) -> str:
        """Check that it can be reached, change nothing, and say what was found."""


def destination_of(address: str, login: folders.Login, name: str, default: str) -> Destination:
    """Parse an export's address. It names a folder if `name` is given or it ends in a slash.

    `default` is the file's name if neither `name` nor the address has one.
    """
    if "/" in name:
        raise EtlError(f"The file_name {name} has a slash. Put its folder in the address.")
    if address.startswith(("mailto:", "mailtos:")):
        return _Mailbox(address, name or default)
    if name or address.endswith("/"):
        return _InFolder(f"{address.removesuffix('/')}/", name or default, login)
    # Refuses a mistyped address, before any part of it is shown as a file's name.
    folders.identity(address, login)
    folder, slash, name = address.rpartition("/")
    # The address is just a host or a bucket, such as s3://bucket.
    if folder.endswith(":/"):
        return _InFolder(f"{address}/", default, login)
    return _InFolder(folder + slash or "./", folders.unescaped(name, address), login)


class _InFolder(Destination):
    def __init__(self, address: str, name: str, login: folders.Login) -> None:
        self._address, self._login, self.name = address, login, name
        self.identity = f"{folders.identity(address, login)} {name}"

    def deliver(self, file: Path) -> None:
        with folders.opened(self._address, self._login) as folder:
            try:
                if isinstance(folder, folders.Local):
                    # Missing parents are not created: a shared disk may not be mounted.
                    Path(folder.path).mkdir(exist_ok=True)
                folder.put(file, folder.at(self.name))
            except OSError as error:
                raise EtlError(
                    f"Cannot write {self}: {error.strerror or error}. Check that the folder "
                    "exists and has room, and that this login may write to it."
                ) from None

    def probe(self) -> str:
        with folders.opened(self._address, self._login) as folder:
            try:
                folder.entries(folder.path)
            except OSError as error:
                is_local = isinstance(folder, folders.Local)
                will_be_made = folder.host.startswith("s3:") or (
                    is_local and Path(folder.path).parent.is_dir()
                )
                if not (will_be_made and isinstance(error, FileNotFoundError)):
                    raise EtlError(f"Cannot list {folder}: {error.strerror or error}.") from None
            return f"{folder} can be reached; nothing was written"

    def __str__(self) -> str:
        return posixpath.join(hide_passwords(self._address), self.name)


class _Mailbox(Destination):
    def __init__(self, url: str, name: str) -> None:
        self._url, self.name = url, name
        password = re.compile(r"(?<=[?&])pass(?:word)?=([^&]*)")
        for secret in password.findall(url):
            remember_secret(secret)
        self.identity = f"{hide_passwords(password.sub('', url))} {name}"

    def deliver(self, file: Path) -> None:
        if file.stat().st_size > MAX_MAIL_BYTES:
            raise EtlError(
                f"{self.name} is larger than {MAX_MAIL_BYTES // 10**6} MB, which is too much for a "
                "mail. Export fewer rows, or to a folder."
            )
        with tempfile.TemporaryDirectory() as folder:
            named = Path(folder, self.name)
            shutil.copyfile(file, named)
            alerts.send_file(self._service(), named)

    def probe(self) -> str:
        self._service()
        return "its mail address is well formed; nothing was sent"

    def _service(self) -> object:
        names_a_server = self._url.startswith(("mailto://", "mailtos://"))
        service = alerts.service_of(self._url) if names_a_server else None
        if not service:
            raise EtlError(
                "A mail address should name its server, as in "
                "mailtos://user:password@smtp.example.org?from=etl@example.org&to=team@example.org"
            )
        return service

    def __str__(self) -> str:
        return f"{self.name} by mail"
