"""The examples on checks and on a file a day in the manual of release 0.1.0."""

from datetime import timedelta

import luigi

import etl
from etl.sources import tables

COLUMNS = {
    "amount": "DECIMAL(10,2)",
    "ordered_on": etl.Column("DATE", aliases=["date", "order date"]),
    "coupon": etl.Column("VARCHAR", required=False),
    "month": etl.Column("DATE", usually="day(value) = 1"),
    "latitude": etl.Column("DOUBLE", aliases=["point"], sql="value ->> 'lat'"),
}


class FetchOrders(etl.Download):
    day = luigi.DateParameter()

    def address(self):
        return "daily/orders.csv"

    def output(self):
        return self.raw("orders.csv")


class StageOrders(etl.SqlTask):
    day = luigi.DateParameter()
    columns = {"order_id": "BIGINT", "amount": "DECIMAL(10,2)", "ordered_on": "DATE"}
    checks = [etl.unique("order_id"), etl.between("amount", 0, 10_000).quarantine()]

    def requires(self):
        return FetchOrders(self.day)


class LoadOrders(etl.LoadTask):
    day = luigi.DateParameter()

    def requires(self):
        return StageOrders(self.day)

    def output(self):
        return self.table("orders_by_day").partition(file_day=self.day)


class RecentOrders(etl.Task):
    def requires(self):
        return [LoadOrders(etl.started().date() - timedelta(days)) for days in range(1, 8)]


class LoadDirectly(etl.StageTask, etl.LoadTask):
    day = luigi.DateParameter()
    checks = [etl.not_null("order_id")]

    def requires(self):
        return FetchOrders(self.day)

    def output(self):
        return self.table("direct")

    def build(self):
        table = tables.read(self.input().path, self.scratch, expect=tables.names(COLUMNS))
        self.replace(self.stage(table.typed(COLUMNS)))
