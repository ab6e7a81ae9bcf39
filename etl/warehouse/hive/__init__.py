"""The Hive warehouse."""
