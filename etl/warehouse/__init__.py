"""Tables as Luigi targets, in DuckDB, PostgreSQL, MySQL or Hive."""
