"""SFTP connections that follow OpenSSH's configuration. paramiko is imported on first use."""

from etl.sources.sftp.connection import blocks, cause_of, connect
from etl.sources.sftp.options import Address, SshOptions

__all__ = ["Address", "SshOptions", "blocks", "cause_of", "connect"]
