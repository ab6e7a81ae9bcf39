"""One interface to local, SFTP and S3 folders."""

from etl.sources.folders.addresses import Login, identity, opened, unescaped
from etl.sources.folders.base import BLOCK, Folder, OpenFile, Status
from etl.sources.folders.local import Local
from etl.sources.folders.patterns import Matches, matching
from etl.sources.folders.s3 import S3Options
from etl.sources.sftp import SshOptions

__all__ = [
    "BLOCK",
    "Folder",
    "Local",
    "Login",
    "Matches",
    "OpenFile",
    "S3Options",
    "SshOptions",
    "Status",
    "identity",
    "matching",
    "opened",
    "unescaped",
]
