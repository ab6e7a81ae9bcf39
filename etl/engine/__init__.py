"""Decides which tasks are up to date, builds and publishes the others, and reports on the run."""
