"""The columns of `taxi_trips` and `taxi_zones`, with each name that TLC has used since 2009."""

import etl

MONEY = "DECIMAL(12,2)"
TRIMMED = "nullif(trim(value::VARCHAR), '')"


def optional(kind: str, *aliases: str, sql: str | None = None) -> etl.Column:
    """A column that a file may lack. TLC publishes amounts as floats, so they are rounded."""
    return etl.Column(kind, aliases, required=False, sql=sql, round=True)


def _time(event: str) -> etl.Column:
    aliases = [f"{prefix}{event}_datetime" for prefix in ("tpep_", "lpep_", "trip_", "")]
    return etl.Column("TIMESTAMP", aliases, round=True)


TRIPS = {
    "vendor_id": optional("INTEGER", "vendor_name"),
    "pickup_at": _time("pickup"),
    "dropoff_at": _time("dropoff"),
    "passenger_count": optional("INTEGER"),
    "distance_miles": optional("DOUBLE", "trip_distance"),
    "rate_code": optional("INTEGER", "rate_code_id"),
    "store_and_forward": optional("VARCHAR", "store_and_fwd_flag"),
    "pickup_location_id": optional("INTEGER", "PULocationID"),
    "dropoff_location_id": optional("INTEGER", "DOLocationID"),
    "payment_type": optional("INTEGER"),
    "fare_amount": etl.Column(MONEY, ["Fare_Amt"], round=True),
    "extra": optional(MONEY, "surcharge"),
    "mta_tax": optional(MONEY),
    "tip_amount": optional(MONEY, "Tip_Amt"),
    "tolls_amount": optional(MONEY, "Tolls_Amt"),
    "improvement_surcharge": optional(MONEY),
    "congestion_surcharge": optional(MONEY),
    "total_amount": etl.Column(MONEY, ["Total_Amt"], round=True),
}

# These are added to the table by the first month that has them.
OCCASIONAL = {
    "trip_type": optional("INTEGER"),
    "pickup_longitude": optional("DOUBLE", "Start_Lon"),
    "pickup_latitude": optional("DOUBLE", "Start_Lat"),
    "dropoff_longitude": optional("DOUBLE", "End_Lon"),
    "dropoff_latitude": optional("DOUBLE", "End_Lat"),
}

# The oldest files spell codes as words. For each such column: the column that keeps the word, and
# the words for each of today's numbers.
CODE_WORDS = {
    "vendor_id": ("vendor_text", {1: ["CMT"], 2: ["VTS"]}),
    "rate_code": ("rate_text", {}),
    "payment_type": (
        "payment_text",
        {
            1: ["CREDIT", "CRE", "CRD"],
            2: ["CASH", "CAS", "CSH"],
            3: ["NO CHARGE", "NO", "NOC"],
            4: ["DISPUTE", "DIS"],
            5: ["UNK"],
        },
    ),
}

ZONES = {
    "location_id": etl.Column("INTEGER"),
    "borough": etl.Column("VARCHAR", sql=TRIMMED),
    "zone": etl.Column("VARCHAR", sql=TRIMMED),
    "service_zone": optional("VARCHAR", sql=TRIMMED),
}
ZONE_CHECKS = [etl.not_null("location_id"), etl.unique("location_id"), etl.row_count(at_least=1)]
