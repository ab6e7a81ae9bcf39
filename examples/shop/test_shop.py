from shop import Sales

from etl import testing


def test_a_sale_counts_where_its_customer_lived_at_the_time():
    given = {
        "orders": [{"id": 7, "customer_id": 1, "status": "paid", "placed_at": "2026-01-15"}],
        "order_items": [{"_parent_id": 7, "_position": 1, "sku": "mug", "quantity": 2, "price": 7}],
        "customers": [
            {"id": 1, "country": "CH", "valid_from": "2026-01-01", "valid_to": "2026-02-01"},
            {"id": 1, "country": "PT", "valid_from": "2026-02-01"},
        ],
        "stock": [{"sku": "mug"}],
    }
    assert testing.run(Sales, given).values("country", "amount") == [("CH", 14)]
