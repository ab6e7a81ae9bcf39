-- The errors of the chosen period that hold the search text. Other queries name this `matches`.
SELECT
    event_id,
    "day",
    occurred_at,
    "line",
    fingerprint,
    "error",
    "exception",
    CASE WHEN trace IS NULL THEN 0 ELSE 1 END AS has_trace
FROM (
    SELECT
        log_errors.*,
        lower("error" || ' ' || coalesce("exception", '') || ' ' || coalesce(trace, '')) AS searched
    FROM log_errors
) AS errors
WHERE
    "day" BETWEEN $first AND $last
    AND (
        $lowered = ''
        OR position($lowered IN searched) > 0
        -- PostgreSQL lowers only ASCII letters in these columns.
        OR position($ascii_lowered IN searched) > 0
    )
