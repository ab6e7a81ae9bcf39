-- A month's trips and takings by day, without the flagged trips.
-- It runs in any warehouse, so it uses only standard SQL.
SELECT
    CAST(pickup_at AS DATE) AS "day",
    count(*) AS trips,
    coalesce(sum(total_amount), 0) AS total_amount
FROM taxi_trips
WHERE
    color = $color
    AND file_month = $month
    AND NOT (is_outside_month OR is_negative_fare OR ends_before_start)
GROUP BY CAST(pickup_at AS DATE)
