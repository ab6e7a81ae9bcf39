-- Dirty trips are normal, so they are loaded and flagged. No flag is ever NULL.
SELECT
    *,
    coalesce(pickup_at < $month OR pickup_at >= $month + INTERVAL 1 MONTH, true) AS is_outside_month,
    coalesce(fare_amount < 0, false) AS is_negative_fare,
    coalesce(dropoff_at < pickup_at, false) AS ends_before_start
FROM source
