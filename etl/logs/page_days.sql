-- The errors of each day. Those whose time could not be read have no day.
SELECT
    "day",
    count(*) AS occurrence
FROM log_errors
GROUP BY 1
