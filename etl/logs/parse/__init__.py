"""Turns the stored bytes into rows of `log_errors`."""
