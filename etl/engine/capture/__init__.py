"""Keeps what each task prints and logs, in a file beside its run's journal."""
