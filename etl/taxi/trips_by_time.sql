-- Runs in the warehouse: keep to SQL that DuckDB, PostgreSQL, MySQL, Hive and Spark share.
SELECT
    CAST(pickup_at AS DATE) AS pickup_day,
    EXTRACT(HOUR FROM pickup_at) AS pickup_hour,
    count(*) AS trips,
    coalesce(sum(total_amount), 0) AS total_amount
FROM taxi_trips
WHERE
    color = $color
    AND file_month = $month
    AND NOT (is_outside_month OR is_negative_fare OR ends_before_start)
GROUP BY CAST(pickup_at AS DATE), EXTRACT(HOUR FROM pickup_at)
