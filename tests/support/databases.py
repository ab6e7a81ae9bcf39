"""Empty warehouses for tests."""

import pytest


@pytest.fixture(params=["duckdb"])
def warehouse_url(request, tmp_path, monkeypatch):
    """An empty warehouse of each kind in turn, set as the `warehouse` setting."""
    url = f"duckdb:///{tmp_path}/data/warehouse.duckdb"
    monkeypatch.setenv("ETL_WAREHOUSE", url)
    return url
