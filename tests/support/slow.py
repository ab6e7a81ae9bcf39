"""Marks the tests that `make test` leaves to `make test-slow`, by what they use.

A test that is slow for another reason takes `@pytest.mark.slow` itself.
"""

import pytest

_FIXTURES = {
    *("postgres_server", "mariadb_server", "s3_endpoint", "sites"),
    *("browser", "recordings"),
    # All five pipelines at once.
    *("_built_demo", "_demo_settings"),
}
# Values of a parameter, by which a fixture chooses its server.
_SERVERS = {"postgres", "postgresql", "pgbouncer", "mariadb", "mysql", "s3"}
# Names in the test's own body.
_HELPERS = {"Killer", "MariaDB", "Postgres", "browser_page", "command", "start"}


def is_slow(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    values = {getattr(value, "__name__", value).lower() for value in given if _is_named(value)}
    names = item.function.__code__.co_names & item.function.__globals__.keys()
    return bool(
        _FIXTURES.intersection(item.fixturenames)
        or _SERVERS & values
        or _HELPERS & names
        or item.get_closest_marker("fault")
    )


def _is_named(value):
    return isinstance(value, str | type)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
