"""Delivers a table or a file to a folder, an SFTP server, a bucket or a mailbox."""

from etl.export.task import Export

__all__ = ["Export"]
