"""Publishing a task's new rows: the guards against loss, and then the commit."""
