-- A group's first and last error of all, and its latest match, which has a trace if any does.
SELECT
    chosen.which,
    occurred_at,
    "source",
    filename,
    "line",
    "level",
    "error",
    substr(trace, 1, $most_chars) AS trace
FROM (
    (
        SELECT 'first' AS which, event_id FROM log_errors
        WHERE fingerprint = $fingerprint AND "day" IS NOT NULL
        ORDER BY occurred_at, "line", event_id LIMIT 1
    )
    UNION ALL
    (
        SELECT 'last' AS which, event_id FROM log_errors
        WHERE fingerprint = $fingerprint AND "day" IS NOT NULL
        ORDER BY occurred_at DESC, "line" DESC, event_id LIMIT 1
    )
    UNION ALL
    (
        SELECT 'match' AS which, event_id FROM matches
        WHERE fingerprint = $fingerprint
        ORDER BY has_trace DESC, occurred_at DESC, "line" DESC, event_id LIMIT 1
    )
) AS chosen
JOIN log_errors ON log_errors.event_id = chosen.event_id
ORDER BY 1
