import random
from pathlib import Path

import duckdb
import pyarrow
import pyarrow.parquet
import pytest

from etl import EtlError
from etl.core import parquet_pages
from tests.support.running import attempt, build

PIPELINE = """
class Import(etl.Fetch):
    source = etl.SourceParameter()

    def output(self):
        return self.raw("rows.parquet")

    def verify(self, path):
        pass

class Add(etl.Fetch):
    def output(self):
        return self.batches("rows.parquet")

    def request(self):
        return "rows"

    def fetch(self):
        self.output().draft.write_bytes(Path("damaged").read_bytes())
        self.output().add({})
"""


def write(**options):
    """The file `sound`. Returns its bytes, and where its pages end."""
    rows = {"n": range(3000), "word": [f"w{n % 70}" for n in range(3000)]}
    pyarrow.parquet.write_table(pyarrow.table(rows), "sound", row_group_size=1000, **options)
    content = Path("sound").read_bytes()
    return content, len(content) - 8 - int.from_bytes(content[-8:-4], "little")


def damage(content, at, length=16):
    Path("damaged").write_bytes(content[:at] + b"\xff" * length + content[at + length :])
    return Path("damaged")


def test_a_damaged_page_never_enters_the_raw_layer(shop):
    module = shop(PIPELINE)
    content, _ = write(compression="zstd")
    damage(content, pyarrow.parquet.read_metadata("sound").row_group(1).column(1).data_page_offset)
    build(module.Import(source="sound"))
    for task in (module.Import(source="damaged"), module.Add()):
        assert "damaged or incomplete Parquet" in attempt(task).error
    assert [path.read_bytes() for path in module.Import().output().editions()] == [content]
    assert module.Add().output().count() == 0


def test_whatever_cannot_be_loaded_is_found():
    (content, end), dice, unreadable = write(), random.Random(1), 0
    for _ in range(25):
        path = damage(content, dice.randrange(8, end - 16))
        try:
            duckdb.sql(f"FROM read_parquet('{path}')").fetchall()
        except (duckdb.Error, UnicodeDecodeError):
            unreadable += 1
            with pytest.raises(EtlError, match="damaged"):
                parquet_pages.require_sound(path)
    assert unreadable > 5


def test_a_page_that_only_its_checksum_betrays_is_found():
    content, _ = write(compression="none", use_dictionary=False, write_page_checksum=True)
    parquet_pages.require_sound(Path("sound"))
    with pytest.raises(EtlError, match="checksum"):
        parquet_pages.require_sound(damage(content, 1000, 1))
