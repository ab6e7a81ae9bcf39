"""Marks the tests that `make test` leaves to `make test-slow`, by what they use.

A test that is slow for another reason takes `@pytest.mark.slow` itself.
"""

import inspect

import pytest

_FIXTURES = {
    *("postgres_server", "mariadb_server", "s3_endpoint", "sites"),
    *("browser", "recordings"),
    # All five pipelines at once.
    *("_built_demo", "_demo_settings"),
}
# Values of a parameter, by which a fixture chooses its server.
_SERVERS = {"postgres", "postgresql", "pgbouncer", "mariadb", "mysql", "s3"}
# What a test calls, itself or through the functions of its module.
_HELPERS = {
    *("MariaDB", "Postgres", "browser_page"),
    *("Killer", "command", "start", "forked", "succeeds", "fails"),
}


def is_slow(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    values = {getattr(value, "__name__", value).lower() for value in given if _is_named(value)}
    return bool(
        _FIXTURES.intersection(item.fixturenames)
        or _SERVERS & values
        or _HELPERS & _globals_used(item.function)
        or item.get_closest_marker("fault")
    )


def _globals_used(test):
    module, found, functions = test.__globals__, set(), [test]
    while functions:
        for name in (functions.pop().__code__.co_names & module.keys()) - found:
            found.add(name)
            if inspect.isfunction(module[name]) and module[name].__globals__ is module:
                functions.append(module[name])
    return found


def _is_named(value):
    return isinstance(value, str | type)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
