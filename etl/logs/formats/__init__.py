"""The log formats that are built in. To add one, add an entry with a sample."""
