from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl import EtlError, Table, Warehouse
from etl.sources.databases.address import Address

ODD = st.text("ab1@:/?#&= \\'é", min_size=1)


@given(ODD)
def test_a_password_is_read_as_typed_or_encoded(password):
    for spelled in (password, quote(password, safe="")):
        address = Address.parse(f"mysql://me:{spelled}@db.example:3307/sales?timeout=5")
        assert (address.user, address.password, address.timeout) == ("me", password, 5)
        assert str(address) == "mysql://db.example:3307/sales"


def test_urls_within_options_keep_their_logins():
    address = Address.parse("hive://me:p@h:1/db?timeout=9&upload=sftp://you:q@g/x&location=/y")
    assert (address.password, address.host, address.timeout) == ("p", "h", 9)
    assert address.options == {"upload": "sftp://you:q@g/x", "location": "/y"}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter 2@host",
        "postgresql://me:hunter2/db",
        "mysql://me:hunter2@host:99999/db",
        "mysql://host/db?passwrd=hunter2",
        "mysql://me:hunter2@host/db?timeout=soon",
        "oracle://me:hunter2@host/db",
        "duckdb://hunter2.duckdb",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(EtlError, match="warehouse") as caught:
        Warehouse.at(url)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    "values", [{"a": None}, {"a": 0.5}, {"a": "x" * 251}, {"A": 1}, dict.fromkeys("abcd", 1)]
)
def test_a_partition_that_some_warehouse_could_not_hold_is_refused(values):
    with pytest.raises(EtlError, match="cannot be a partition"):
        Table(Warehouse.at("duckdb:///x.duckdb"), "things", values)
