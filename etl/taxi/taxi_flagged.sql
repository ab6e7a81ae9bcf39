-- A month's flagged trips and their takings, for each combination of flags.
-- It runs in any warehouse, so it uses only standard SQL.
SELECT
    is_outside_month,
    is_negative_fare,
    ends_before_start,
    count(*) AS trips,
    coalesce(sum(total_amount), 0) AS total_amount
FROM taxi_trips
WHERE
    color = $color
    AND file_month = $month
    AND (is_outside_month OR is_negative_fare OR ends_before_start)
GROUP BY is_outside_month, is_negative_fare, ends_before_start
