import etl
from tests.support.running import build


class Totals(etl.Report):
    credits = ["Counts by the shop."]

    def compose(self):
        return {"orders": 3}


def test_real_data_is_credited_and_invented_data_is_labelled(monkeypatch):
    files = Totals().output()
    build(Totals())
    assert files["text"].read_text() == "orders: 3\n\nCounts by the shop.\n"

    monkeypatch.setenv("ETL_INVENTED", "true")
    build(Totals())
    assert files["text"].read_text().startswith("INVENTED DATA")
    assert files["json"].read_json() == {"invented": True, "orders": 3, "credits": []}
