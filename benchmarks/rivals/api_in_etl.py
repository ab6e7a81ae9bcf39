"""The pipeline that benchmarks/api.py measures."""

import etl
from etl.sources import api


class ShopSettings(etl.PipelineSettings):
    section = "shop"

    url: etl.Url


class FetchOrders(etl.ApiFetch):
    records = "data"
    paging = api.next_link("next")
    primary_key = "id"
    cursor = api.since("updated_at", parameter="since")

    def address(self):
        return f"{ShopSettings.load().url}/orders"


class LoadOrders(etl.LoadTask):
    # dlt types it too.
    columns = {"updated_at": "TIMESTAMP"}

    def requires(self):
        return FetchOrders()

    def output(self):
        return self.table("orders")
