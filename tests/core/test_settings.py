from pathlib import Path

import pytest
from pydantic import SecretStr

import etl
from etl.core.settings import data_dir, warehouse_url
from etl.mlb import WriteReport
from etl.mlb.settings import MlbSettings
from etl.taxi.settings import TaxiSettings


class Login(etl.Options):
    password: SecretStr | None = None
    port: int = 22


class ShopSettings(etl.PipelineSettings):
    section = "shop"

    cities: list[str] = []
    pattern: str = ""
    login: Login = Login()


def write(text, encoding="utf-8"):
    Path("config").mkdir(exist_ok=True)
    Path("config/etl.toml").write_text(text, encoding=encoding)


def test_option_over_environment_over_file_over_default(monkeypatch):
    write("[mlb]\nseason = 2022\ngames = 3\nteam = 141")
    monkeypatch.setenv("ETL_MLB__GAMES", "4")
    assert WriteReport().identity == {"team": "141", "season": "2022", "games": "4"}
    assert WriteReport(games=5).games == 5
    assert MlbSettings.load().max_age_hours == 6


def test_lists_and_tables_come_from_the_environment_too(monkeypatch):
    write("[shop.login]\nport = 2222")
    monkeypatch.setenv("ETL_SHOP__CITIES", '["Bern", "Basel"]')
    monkeypatch.setenv("ETL_SHOP__PATTERN", "[1]")
    monkeypatch.setenv("ETL_SHOP__LOGIN__PASSWORD", "[1234]")
    shop = ShopSettings.load()
    assert (shop.cities, shop.pattern, shop.login.port) == (["Bern", "Basel"], "[1]", 2222)
    assert shop.login.password.get_secret_value() == "[1234]"


def test_a_pipeline_may_have_a_warehouse_of_its_own():
    assert warehouse_url("taxi") == f"duckdb:///{data_dir()}/warehouse.duckdb"
    write('warehouse = "postgresql://a"\n[taxi]\nwarehouse = "hive://b"')
    assert [warehouse_url("mlb"), warehouse_url("taxi")] == ["postgresql://a", "hive://b"]


def test_a_file_saved_on_windows():
    write('data_dir = "Données"\r\n[mlb]\r\ngames = 2\r\n', "utf-8-sig")
    assert (data_dir().name, MlbSettings.load().games) == ("Données", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mlb]\nsesaon = 2020", "Unknown setting mlb.sesaon .* Did you mean season?"),
        ("[mbl]\nseason = 2020", "Unknown setting mbl"),
        ("datadir = 'x'", "Did you mean data_dir?"),
        ("[mlb]\ngames = 0", "mlb.games: Input should be greater"),
        ("[mlb]\nurl = 'statsapi.mlb.com'", "mlb.url: should start with http"),
        ("mlb = 3", "mlb"),
        ("[mlb\n", "Cannot read the settings file .* line 1"),
        ("a = " + "[" * 100_000, "Cannot read the settings file"),
        ("#" * 2_000_000, "larger than 1 MiB"),
        ("[etl.mlb]\ngames = 2", r"write \[taxi\] for \[etl.taxi\]"),
        ("[warehouse]\nurl = 'postgresql://a'", "Setting warehouse: Input should be a"),
        ("[taxi]\ndata_dir = 'x'", r"data_dir is under \[taxi\]"),
        ('data_dir = "etl\\temp"', "data_dir: looks like a Windows path"),
        ("data_dir = 'C:/data'", "data_dir: looks like a Windows path"),
    ],
    ids=range(14),
)
def test_a_bad_setting_is_named(text, message):
    write(text)
    with pytest.raises(etl.EtlError, match=message):
        WriteReport()


def test_a_named_file_must_exist(monkeypatch):
    monkeypatch.setenv("ETL_CONFIG", "absent.toml")
    with pytest.raises(etl.EtlError, match=r"absent\.toml: No such file"):
        data_dir()


def test_an_error_never_quotes_a_secret():
    write('[shop.login]\npassword = ["hunter2"]\npasword = "hunter2"')
    with pytest.raises(etl.EtlError) as caught:
        ShopSettings.load()
    assert "hunter2" not in str(caught.value)
    assert str(etl.EtlError("at mysql://me:p@ss/w@db/x")) == "at mysql://me:***@db/x"


def test_a_default_that_follows_from_a_bad_setting_is_not_blamed():
    write("[taxi]\ncolor = 'blue'")
    with pytest.raises(etl.EtlError, match=r"\ASetting taxi.color: .*\Z"):
        TaxiSettings.load()


def test_a_missing_setting_says_where_to_set_it():
    class Needy(etl.PipelineSettings):
        section = "needy"
        token: str

    with pytest.raises(etl.EtlError, match=r"needy.token is required.*ETL_NEEDY__TOKEN"):
        Needy.load()
