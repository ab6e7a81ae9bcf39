"""Tasks: which are up to date, how one is built and published, and what a run reports."""
