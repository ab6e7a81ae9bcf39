"""Many rows reach PostgreSQL in its binary format, and are stored just as their text would be."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow
import pytest

from etl import EtlError, Rows, Table, Warehouse
from etl.core.receipt import Receipt, Recipe
from etl.warehouse.postgres import binary
from etl.warehouse.prepared_load import Load
from tests.warehouse.loading import held, load, tuples
from tests.warehouse.test_contract import TEXTS, VALUES


@pytest.fixture
def sent(monkeypatch):
    """The rows that went as binary. Any that have been counted may."""
    sent, write = [], binary.write
    monkeypatch.setattr("etl.warehouse.postgres.bulk_copy.FEWEST_BINARY_ROWS", 1)
    monkeypatch.setattr(
        binary, "write", lambda rows, *rest: (sent.append(rows), write(rows, *rest))
    )
    return sent


def load_counted(table, columns, scratch, mode="replace"):
    arrow = pyarrow.table(columns)
    rows = Rows(Rows.arrow(arrow, scratch).sql, count=len(arrow))
    change = Load(mode, table.name, rows, scratch, table.values)
    receipt = Receipt(Recipe(mode), datetime.now(UTC))
    return table.warehouse.commit([change.prepared(receipt, table.warehouse)])


def as_text(table):
    return sorted(tuples(table.warehouse.query(f"SELECT t::text FROM {table.name} t")))


def invented(count):
    """Each type's extremes, and decimals of every precision, in several chunks."""
    dice = random.Random(1)
    choices = {name: values for name, values in VALUES.items() if name != "money"}
    choices |= {
        "text": pyarrow.array(text and text[:300] for text in TEXTS),
        "tiny": pyarrow.array([-0.0, 5e-324]),
        "first_day": pyarrow.array([date.min, date(2000, 1, 1)]),
        "ends_of_time": pyarrow.array([datetime.min, datetime.max]),
        "nothing": pyarrow.array([None], pyarrow.string()),
    }
    for digits in range(1, 19):
        for scale in {0, digits, dice.randint(0, digits), dice.randint(0, digits)}:
            numbers = [0, 1, 10**digits - 1, 10 ** (digits - 1)]
            numbers += [dice.randrange(10 ** dice.randint(1, digits)) for _ in range(20)]
            values = [Decimal(sign * n).scaleb(-scale) for n in numbers for sign in (1, -1)]
            kind = pyarrow.decimal128(digits, scale)
            choices[f"decimal_{digits}_{scale}"] = pyarrow.array([*values, None], kind)
    return {
        name: values.take(dice.choices(range(len(values)), k=count))
        for name, values in choices.items()
    }


@pytest.mark.parametrize("url", ["postgres_url", "pgbouncer_url"])
def test_every_value_is_stored_as_its_text_would_be(request, url, sent, tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "_CHUNK_ROWS", 300)
    warehouse, columns = Warehouse.at(request.getfixturevalue(url)), invented(1000)
    in_binary, text = (Table(warehouse, name).partition(p=1) for name in ("as_binary", "as_text"))
    assert load_counted(in_binary, columns, tmp_path) == load(text, columns) == 1000
    assert len(sent) == 1
    assert as_text(in_binary) == as_text(text)


def test_each_chunk_has_the_digits_that_its_own_decimals_need(
    postgres_url, sent, tmp_path, monkeypatch
):
    monkeypatch.setattr(binary, "_CHUNK_ROWS", 1)
    texts = ["0.00", "0.01", "9999.99", "-10000.00", "99999999.99", "100000000.00"]
    values = [*map(Decimal, texts), None]
    table = Table(Warehouse.at(postgres_url), "things")
    load_counted(table, {"n": pyarrow.array(values, pyarrow.decimal128(12, 2))}, tmp_path)
    assert sent and held(table) == sorted(zip(values), key=repr)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pyarrow.array([1]), pyarrow.array([2], pyarrow.int32())),
        (pyarrow.array([1], pyarrow.decimal128(30, 0)), pyarrow.array([Decimal(10**29)])),
    ],
)
def test_a_wider_column_and_a_wide_decimal_get_text(postgres_url, sent, tmp_path, first, second):
    table = Table(Warehouse.at(postgres_url), "things")
    load(table, {"n": first})
    load_counted(table, {"n": second}, tmp_path, "append")
    assert held(table) == [(1,), (second[0].as_py(),)]
    assert not sent


def test_rows_that_break_off_leave_the_old_ones(postgres_url, sent, tmp_path, monkeypatch):
    table = Table(Warehouse.at(postgres_url), "things")
    load(table, {"n": [1]})
    streamed = binary.arrow_results.streamed

    def breaking_off(*arguments):
        yield next(streamed(*arguments))
        raise EtlError("The file is gone.")

    with monkeypatch.context() as patch, pytest.raises(EtlError, match="The file is gone"):
        patch.setattr(binary.arrow_results, "streamed", breaking_off)
        load_counted(table, {"n": range(10_000)}, tmp_path)
    assert held(table) == [(1,)]
