"""An invented shop: three sources, six models, and a list of what to reorder."""

from pydantic import SecretStr

import etl
from etl.sources import api


class ShopSettings(etl.PipelineSettings):
    section = "shop"

    orders_url: etl.Url
    orders_token: SecretStr
    customers_database: str
    stock_folder: str
    reorder_list: str
    days_of_cover: int = 14


class FetchOrders(etl.ApiFetch):
    records = "data"
    paging = api.next_link("next")
    primary_key = "id"
    cursor = api.since("updated_at", parameter="updated_since")

    def address(self):
        return f"{ShopSettings.load().orders_url}/orders"

    def auth(self):
        return api.bearer(ShopSettings.load().orders_token)


class LoadOrders(etl.LoadTask):
    columns = {"placed_at": "TIMESTAMP", "updated_at": "TIMESTAMP"}
    checks = [etl.accepted("status", ["paid", "cancelled"]), etl.fresh("placed_at", hours=72)]
    children = {"items": etl.Child("order_items", {"price": "DECIMAL(8,2)"})}

    def requires(self):
        return FetchOrders()

    def output(self):
        return self.table("orders")


class FetchCustomers(etl.DatabaseFetch):
    source_table = "customers"
    source_columns = ["id", "country", "updated_at"]  # not their email addresses

    def address(self):
        return ShopSettings.load().customers_database


class LoadCustomers(etl.LoadTask):
    newest_by = "updated_at"
    keep_history = True

    def requires(self):
        return FetchCustomers()

    def output(self):
        return self.table("customers")


class FetchStock(etl.FolderFetch):
    pattern = "stock_*.csv"

    def address(self):
        return ShopSettings.load().stock_folder


class LoadStock(etl.LoadTask):
    columns = {"counted_on": "DATE", "sku": "VARCHAR", "quantity": "INTEGER"}
    checks = [etl.between("quantity", 0)]

    def requires(self):
        return FetchStock()

    def output(self):
        return self.table("stock_counts")


# Each model's query is in the .sql file of its name. It requires the tasks that build its tables.
class Stock(etl.Model):
    checks = [etl.unique("sku")]


class Sales(etl.Model):
    checks = [etl.unique("order_id", "line"), etl.references("sku", "stock.sku").quarantine()]


class DailySales(etl.Model):
    checks = [etl.unique("day"), etl.between("revenue", 0)]


class CountrySales(etl.Model):
    checks = [etl.not_null("country")]


class CustomerValue(etl.Model):
    checks = [etl.unique("customer_id")]


class Reorders(etl.Model):
    settings = ShopSettings
    checks = [etl.between("to_order", 1, 1_000)]


class SendReorders(etl.Export):
    def requires(self):
        return Reorders()

    def address(self):
        return ShopSettings.load().reorder_list


class Shop(etl.Task):
    def requires(self):
        return DailySales(), CountrySales(), CustomerValue(), SendReorders()
