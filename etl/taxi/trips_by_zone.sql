-- Runs in the warehouse: keep to SQL that DuckDB, PostgreSQL, MySQL, Hive and Spark share.
SELECT
    pickup_location_id,
    is_outside_month,
    is_negative_fare,
    ends_before_start,
    count(*) AS trips,
    coalesce(sum(total_amount), 0) AS total_amount
FROM taxi_trips
WHERE color = $color AND file_month = $month
GROUP BY pickup_location_id, is_outside_month, is_negative_fare, ends_before_start
