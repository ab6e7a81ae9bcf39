import gc

import pytest

from etl.core.imports import collector_paused


def test_the_collector_runs_again_after_an_import_that_fails():
    with pytest.raises(ImportError), collector_paused():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()


def test_a_collector_that_the_program_turned_off_stays_off():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
