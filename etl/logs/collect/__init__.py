"""Finds log files, follows them through rotation, and stores their new bytes in the raw layer."""
