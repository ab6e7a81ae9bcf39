from datetime import date
from decimal import Decimal

import etl
from tests.support.running import build


class Totals(etl.Report):
    credit = "Counts by the shop."

    def compose(self):
        return {"orders": 3}


class Days(etl.Report):
    def compose(self):
        return {"days": {date(2026, 1, 5): (Decimal("3.50"), float("nan"))}}


def test_real_data_is_credited_and_invented_data_is_labelled(monkeypatch):
    files = Totals().output()
    build(Totals())
    assert files["text"].read_text() == "orders: 3\n\nCounts by the shop.\n"

    monkeypatch.setenv("ETL_INVENTED", "true")
    build(Totals())
    assert files["text"].read_text().startswith("INVENTED DATA")
    assert files["json"].read_json() == {"invented": True, "credit": "", "orders": 3}


def test_each_report_has_its_own_files_of_plain_values():
    build(Totals(), Days())
    assert Totals().output()["json"].read_json()["orders"] == 3
    assert Days().output()["json"].read_json()["days"] == {"2026-01-05": ["3.50", None]}
    assert Days().output()["text"].read_text() == "days: {'2026-01-05': ['3.50', None]}\n"
