import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

import etl
from etl.core.digests import input_digest, is_secret
from etl.core.masking import hide_secrets
from etl.sources import urls

TOKEN = "Zx81kQpL0aT7mWq3"


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://app:{}@db/shop",
        "htps://app:{}@host/orders.csv",
        "https:/app:{}@host/orders.csv",
        "https//app:{}@host",
        "https;//app:{}@host/orders.csv",
        "app:{}@db:5432",
        "https://{}@git.example/orders.git",
        "Cannot get https://host/hooks/{}/orders.csv.",
        "(https://host:8443/{})",
        "htp://host/{}/orders.csv",
        "https:/host/{}",
        "files.example.org/{}/orders.csv is no file",
        "https://host/orders?page=2&api_key={}&limit=5",
        "https://host/orders?X-Amz-Signature={}",
        "host=db password={} dbname=shop",
        "DB_PASSWORD='{}' run",
        '{{"access_token": "{}", "id": 1}}',
        "password: {}",
        "Authorization: Bearer {}",
        "Authorization: Basic {}",
    ],
)
def test_a_secret_is_masked_and_the_rest_stays(form):
    assert str(etl.EtlError(form.format(TOKEN))) == form.format("***")
    assert etl.printable(form.format("***")) == form.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "https://host/trip-data/yellow_tripdata_2020-12.parquet answered 403",
        "https://data.example/api/v1/resource/vw6y-z8j6.csv?limit=5",
        "sftp://monitor@host/var/log/app7f3a9c/server01.log",
        "duckdb:////tmp/tmp8f3k2a9x/warehouse.duckdb",
        "/tmp/tmp.L4u5Zkkqqp/data.old/20270101T004636.csv",
        "data.old/raw/20270101T004636.csv",
        "Setting shop.token: Field required",
        "ssh-ed25519 SHA256:/T+PHinVFxvxXnhKE67Vbxu3/5aYtD3GO4T9f7FcQXM",
        "ssh-ed25519 SHA256:Tq//HinVFxvxXnhKE67Vbxu3/5aYtD3GO4T9f7FcQXM",
        "FATAL: password authentication failed. Write to mailto:ops@example.org",
        'Unexpected token: end. primary_key="id"',
    ],
)
def test_what_is_no_secret_stays(text):
    assert hide_secrets(text) == text


def test_a_secret_setting_or_variable_is_masked_wherever_it_stands(monkeypatch):
    class Login(etl.Options):
        phrase: SecretStr

    Login(phrase="correct horse")
    monkeypatch.setenv("SHOP_TOKEN", "open-sesame")
    monkeypatch.setenv("PGPASSWORD", "postgres")
    assert hide_secrets("correct horse, open-sesame, postgres") == "***, ***, postgres"


@pytest.mark.parametrize("word", ["passwd", "credential", "authorization", "private_key", "apiKey"])
def test_a_word_that_names_a_secret_does_so_everywhere(word, monkeypatch):
    old, new = (f"https://shop.example/all?{word}=s3cret-{n}" for n in (1, 2))
    assert input_digest(old) == input_digest(new)
    assert is_secret(f"shop_{word}", "s3cret-1")
    assert "s3cret" not in hide_secrets(old)
    assert urls.scrubbed(b"no such s3cret-1", old) == b"no such ***"
    monkeypatch.setenv(f"SHOP_{word.upper()}", "s3cret-3")
    assert hide_secrets("no such s3cret-3") == "no such ***"


def test_addresses_that_look_alike_in_messages_are_still_different_inputs():
    assert input_digest(f"https://host/{TOKEN}") != input_digest(f"https://host/{TOKEN[::-1]}")


@given(st.integers(0, 10**6), st.sampled_from([str, lambda key: key.hex]))
def test_a_random_key_in_a_path_is_masked(seed, spell):
    key = spell(uuid.uuid5(uuid.NAMESPACE_URL, str(seed)))
    assert hide_secrets(f"https://host/v1/{key}/a.csv") == "https://host/v1/***/a.csv"
