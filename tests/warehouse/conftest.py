import pytest

from etl import Table, Warehouse


@pytest.fixture
def warehouse(warehouse_url):
    return Warehouse.at(warehouse_url)


@pytest.fixture
def table(warehouse):
    return Table(warehouse, "things")
