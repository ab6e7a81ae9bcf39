import pytest


def on(*kinds):
    """Runs a test on these kinds of source alone."""
    return pytest.mark.parametrize("source", kinds, indirect=True)
