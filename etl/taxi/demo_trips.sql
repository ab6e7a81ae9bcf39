-- $count invented trips in $month, with the names in columns.py. Equal arguments give equal trips.
WITH draws AS (
    SELECT
        n,
        hash(n, $seed) AS a,
        hash($seed, n, 1) AS b,
        (a % 10007 + 0.5) / 10007 AS when_draw,
        (a // 10007 % 10007 + 0.5) / 10007 AS distance_draw,
        (b % 10007) / 10007 AS pickup_draw,
        (b // 10007 % 10007) / 10007 AS dropoff_draw,
        (a >> 32) % 100 AS habit,
        (b >> 32) % 1000 AS fault
    FROM range($count) AS trips (n)
),

-- Each hour of the month, as often as it is busy.
busy AS (
    SELECT flatten(list_transform($demand::INTEGER[], lambda n, i: repeat([i - 1], n))) AS hours
),

rides AS (
    SELECT
        draws.*,
        CASE WHEN fault = 0 THEN $month - INTERVAL 1 HOUR
            ELSE $month + to_hours(hours[1 + floor((n + when_draw) / $count * len(hours))::BIGINT])
        END + to_seconds((a >> 40) % 3600) AS pickup_at,
        round(0.4 - 2.4 * ln(distance_draw), 2) AS miles,
        CASE WHEN fault BETWEEN 1 AND 4 THEN -1 ELSE 1 END AS sign,
        2.5 + 0.5 * round(miles * 6 + habit % 5) AS fare,
        CASE WHEN habit < 70 THEN round(fare * (12 + habit % 14) / 100, 2) ELSE 0 END AS tip,
        CASE WHEN miles > 9 THEN 6.12 ELSE 0 END AS tolls,
        0.5 * (habit % 3) AS extras,
        -- Some meters send no passenger count, rate or flag.
        fault < 950 AS is_complete
    FROM draws, busy
)

SELECT
    1 + (b >> 48) % 2 AS vendor_id,
    pickup_at,
    pickup_at + to_seconds(
        CASE WHEN fault = 5 THEN -600 ELSE (90 + miles * (150 + habit))::BIGINT END
    ) AS dropoff_at,
    CASE WHEN is_complete THEN greatest(1, habit::BIGINT % 12 - 7) END AS passenger_count,
    miles AS distance_miles,
    CASE WHEN is_complete THEN 1 END AS rate_code,
    CASE WHEN is_complete THEN if(fault % 90 = 7, 'Y', 'N') END AS store_and_forward,
    1 + floor(265 * pickup_draw ** 2.5) AS pickup_location_id,
    1 + floor(265 * dropoff_draw ** 2) AS dropoff_location_id,
    round(-74.02 + pickup_draw / 5, 6) AS pickup_longitude,
    round(40.68 + when_draw / 8, 6) AS pickup_latitude,
    round(-74.02 + dropoff_draw / 5, 6) AS dropoff_longitude,
    round(40.68 + distance_draw / 8, 6) AS dropoff_latitude,
    CASE WHEN sign < 0 THEN 4 WHEN habit < 70 THEN 1 ELSE 2 END AS payment_type,
    sign * fare AS fare_amount,
    sign * extras AS extra,
    sign * 0.5 AS mta_tax,
    sign * tip AS tip_amount,
    sign * tolls AS tolls_amount,
    sign * 0.3 AS improvement_surcharge,
    round(sign * (fare + extras + tip + tolls + 3.3), 2) AS total_amount,
    CASE WHEN is_complete THEN sign * 2.5 END AS congestion_surcharge
FROM rides
