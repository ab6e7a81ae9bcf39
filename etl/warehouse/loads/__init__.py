"""Loads: tables whose rows come from files, from batches or from a task's own `build()`."""
