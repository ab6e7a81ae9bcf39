"""A warehouse as an environment sees it: its own tables, laid over production's."""
