-- The day on which each group first occurred, whatever the period and the search.
SELECT
    fingerprint,
    min("day") AS first_day
FROM log_errors
GROUP BY 1
ORDER BY 1
